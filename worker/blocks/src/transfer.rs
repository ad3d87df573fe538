//! Block bytes between workers, over one plain TCP connection a pull. gRPC would copy them twice more.
//!
//! ```text
//! request  "BTN1" | token digest 32 | cache identity 32 | lease u64 | count u32 | skip u32 | count × block hash 16
//! reply    frames of: kind u8 | 7 zero bytes | storage key 16 | checksum u64 | the block, if kind is 1 or 2
//! kinds    1 fresh block, 2 reused block, 3 still working, 4 no more blocks, 5 refused, 6 note
//! ```
//!
//! A pull of no blocks asks for the lease's note, whose length is in the header's last eight bytes. An engine that
//! hands over by its own means says in it where the blocks are.
//!
//! With bit 30 of `skip` set, a pull of no blocks instead asks for an empty note once the lease's prefill has
//! started. Older senders refuse it.
//!
//! The top bit of `skip` says that the receiver is on a GPU. The sender then opens with a note that offers its own
//! GPU's memory, if any, and the receiver answers with one byte: whether it has mapped that. From then on a frame may
//! have 1 and a slot's number in place of its zero bytes, a checksum of those, and no block. The receiver copies the
//! slot and sends a byte, and the sender confirms with kind 7 that it has held the block all along.
//!
//! Integers are little-endian. Blocks come in the order asked for, and the identity fixes their size.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_cuda::Memory;
use baton_protocol::{BlockHash, FleetToken, Identity};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::checksum::checksum;
use crate::{BlockCache, OpenBlock, SealedBlock};

type Header = [u8; HEADER_BYTES];

const MAGIC: &[u8; 4] = b"BTN1";
const REQUEST_BYTES: usize = 84;
const HEADER_BYTES: usize = 32;
/// Sixteen MiB of hashes, and more blocks than any context has.
const MAX_BLOCKS: usize = 1 << 20;

/// A sender that is waiting for a block says so this often.
pub const KEEP_ALIVE: Duration = Duration::from_millis(500);
/// Either side gives up on a peer that makes no progress for this long.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(3);

const FRESH: u8 = 1;
const REUSED: u8 = 2;
const WORKING: u8 = 3;
const END: u8 = 4;
const REFUSED: u8 = 5;
const NOTE: u8 = 6;
const HELD: u8 = 7;
const CAN_MAP: usize = 1 << 31;
const AWAITS_START: usize = 1 << 30;
const MAX_NOTE_BYTES: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error("a block failed verification")]
    Corrupt,
    #[error("the fleet tokens or cache identities differ")]
    Refused,
    #[error("the sender does not have the block")]
    Missing,
    #[error("the other worker went silent")]
    Silent(#[from] tokio::time::error::Elapsed),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pull {
    /// The prefill to wait for, or 0 to take only what is there.
    pub lease: u64,
    /// From the start of the prompt, so that the sender can treat the whole prefix as recently used.
    pub hashes: Vec<BlockHash>,
    /// Leading blocks that the receiver has already.
    pub skip: usize,
    /// Whether the receiver might be able to map the sender's GPU memory.
    pub can_map: bool,
    /// It asks for no blocks, only to be told when the prefill has started.
    pub awaits_start: bool,
}

/// Whether the sender computed a block for this request or had it already.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Fresh,
    Reused,
}

/// The pulling side of a connection.
pub struct Receiver<S> {
    stream: S,
    identity: Identity,
    /// Time spent on blocks' bytes, without the time spent waiting for the sender to have them.
    pub busy: Duration,
    neighbour: Option<Arc<Memory>>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Receiver<S> {
    pub async fn request(
        mut stream: S,
        token: &FleetToken,
        identity: Identity,
        pull: &Pull,
    ) -> Result<Self, TransferError> {
        let mut flags = 0;
        if pull.can_map {
            flags |= CAN_MAP;
        }
        if pull.awaits_start {
            flags |= AWAITS_START;
        }
        let [count, skip] =
            [pull.hashes.len(), pull.skip | flags].map(|number| (number as u32).to_le_bytes());
        let mut request = [
            MAGIC,
            &token.digest()[..],
            &identity.0,
            &pull.lease.to_le_bytes(),
            &count,
            &skip,
        ]
        .concat();
        request.extend(pull.hashes.iter().flat_map(|hash| hash.0));
        timeout(SILENCE_LIMIT, stream.write_all(&request)).await??;
        Ok(Self {
            stream,
            identity,
            busy: Duration::ZERO,
            neighbour: None,
        })
    }

    /// It must follow the request. Returns whether blocks will go from GPU to GPU.
    pub async fn consider_offer(
        &mut self,
        pull: &Pull,
        pool: &BlockCache,
    ) -> Result<bool, TransferError> {
        if pull.can_map {
            let offer = self.receive_note().await?;
            self.neighbour = pool.gpu().and_then(|gpu| gpu.map(&offer));
            timeout(
                SILENCE_LIMIT,
                self.stream.write_u8(self.neighbour.is_some().into()),
            )
            .await??;
        }
        Ok(self.neighbour.is_some())
    }

    /// Reads the next block straight into `bytes`, which hold nothing usable unless this succeeds.
    pub async fn receive(
        &mut self,
        hash: BlockHash,
        bytes: &mut [u8],
    ) -> Result<Origin, TransferError> {
        let header = self.next_header().await?;
        self.read_bytes(header, hash, bytes).await
    }

    /// As [`Self::receive`], for a block in any memory.
    pub async fn receive_block(
        &mut self,
        hash: BlockHash,
        block: &mut OpenBlock,
    ) -> Result<Origin, TransferError> {
        let header = self.next_header().await?;
        let Some(neighbour) = self.neighbour.clone().filter(|_| header[1] == 1) else {
            let origin = self.read_bytes(header, hash, block.bytes_mut()).await?;
            return Ok(block.commit().map(|()| origin)?);
        };
        let (origin, slot, started) = (
            origin_of(header)?,
            u64::from_le_bytes(field(&header, 0)) as usize >> 16,
            Instant::now(),
        );
        if header != slot_header(origin, self.identity, hash, slot) {
            return Err(TransferError::Corrupt);
        }
        block.fill_from(&neighbour, slot)?;
        timeout(SILENCE_LIMIT, self.stream.write_u8(1)).await??;
        let is_held = self.next_header().await?[0] == HELD;
        self.busy += started.elapsed();
        if is_held {
            Ok(origin)
        } else {
            Err(TransferError::Corrupt)
        }
    }

    async fn read_bytes(
        &mut self,
        header: Header,
        hash: BlockHash,
        bytes: &mut [u8],
    ) -> Result<Origin, TransferError> {
        let (origin, started) = (origin_of(header)?, Instant::now());
        // A block that is cut short is a damaged block, not a missing one.
        timeout(SILENCE_LIMIT, self.stream.read_exact(bytes))
            .await?
            .map_err(|_| TransferError::Corrupt)?;
        let sound = header == block_header(origin, self.identity, hash, bytes);
        self.busy += started.elapsed();
        if sound {
            Ok(origin)
        } else {
            Err(TransferError::Corrupt)
        }
    }

    pub async fn receive_note(&mut self) -> Result<Vec<u8>, TransferError> {
        let header = self.next_header().await?;
        let length = u64::from_le_bytes(
            *header
                .last_chunk()
                .expect("a header has more than eight bytes"),
        );
        if header[0] != NOTE || length > MAX_NOTE_BYTES {
            return Err(TransferError::Corrupt);
        }
        let mut note = vec![0; length as usize];
        timeout(SILENCE_LIMIT, self.stream.read_exact(&mut note)).await??;
        Ok(note)
    }

    async fn next_header(&mut self) -> Result<Header, TransferError> {
        let mut header = [0; HEADER_BYTES];
        loop {
            timeout(SILENCE_LIMIT, self.stream.read_exact(&mut header)).await??;
            match header[0] {
                WORKING => {}
                END => return Err(TransferError::Missing),
                REFUSED => return Err(TransferError::Refused),
                _ => return Ok(header),
            }
        }
    }
}

/// The serving side of a connection.
pub struct Sender<S> {
    stream: S,
    identity: Identity,
    is_mapped: bool,
    buffer: Vec<u8>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Sender<S> {
    fn new(stream: S, identity: Identity) -> Self {
        Self {
            stream,
            identity,
            is_mapped: false,
            buffer: Vec::new(),
        }
    }

    /// Reads a request. Nothing is allocated for one that lacks the fleet token.
    pub async fn accept(
        stream: S,
        token: &FleetToken,
        identity: Identity,
    ) -> Result<(Self, Pull), TransferError> {
        let mut sender = Self::new(stream, identity);
        let mut request = [0; REQUEST_BYTES];
        timeout(SILENCE_LIMIT, sender.stream.read_exact(&mut request)).await??;
        let [count, skip] =
            [76, 80].map(|offset| u32::from_le_bytes(field(&request, offset)) as usize);
        let can_map = skip & CAN_MAP != 0;
        let awaits_start = skip & AWAITS_START != 0;
        let skip = skip & !(CAN_MAP | AWAITS_START);
        if field(&request, 0) != *MAGIC
            || !token.accepts_digest(field(&request, 4))
            || field(&request, 36) != identity.0
            || count > MAX_BLOCKS
            || skip > count
        {
            sender.signal(REFUSED).await?;
            return Err(TransferError::Refused);
        }
        let mut hashes = vec![0; count * size_of::<BlockHash>()];
        timeout(SILENCE_LIMIT, sender.stream.read_exact(&mut hashes)).await??;
        Ok((
            sender,
            Pull {
                lease: u64::from_le_bytes(field(&request, 68)),
                hashes: BlockHash::unpack(&hashes).collect(),
                skip,
                can_map,
                awaits_start,
            },
        ))
    }

    /// It must follow the request. Returns whether blocks will go from GPU to GPU.
    pub async fn offer(&mut self, pull: &Pull, pool: &BlockCache) -> Result<bool, TransferError> {
        if pull.can_map {
            let offer = pool
                .gpu()
                .and_then(|gpu| gpu.offer().ok())
                .unwrap_or_default();
            self.send_note(&offer).await?;
            self.is_mapped =
                timeout(SILENCE_LIMIT, self.stream.read_u8()).await?? == 1 && !offer.is_empty();
        }
        Ok(self.is_mapped)
    }

    /// The block must be of the pool that was offered.
    pub async fn send_block(
        &mut self,
        origin: Origin,
        hash: BlockHash,
        block: &SealedBlock,
    ) -> Result<(), TransferError> {
        if self.is_mapped {
            timeout(
                SILENCE_LIMIT,
                self.stream
                    .write_all(&slot_header(origin, self.identity, hash, block.slot())),
            )
            .await??;
            timeout(SILENCE_LIMIT, self.stream.read_u8()).await??;
            return self.signal(HELD).await;
        }
        let mut buffer = std::mem::take(&mut self.buffer);
        self.send(origin, hash, block.read(&mut buffer)?).await?;
        self.buffer = buffer;
        Ok(())
    }

    pub async fn send(
        &mut self,
        origin: Origin,
        hash: BlockHash,
        bytes: &[u8],
    ) -> Result<(), TransferError> {
        let header = block_header(origin, self.identity, hash, bytes);
        let mut parts = &mut [IoSlice::new(&header), IoSlice::new(bytes)][..];
        while !parts.is_empty() {
            match timeout(SILENCE_LIMIT, self.stream.write_vectored(parts)).await?? {
                0 => return Err(io::Error::from(io::ErrorKind::WriteZero).into()),
                written => IoSlice::advance_slices(&mut parts, written),
            }
        }
        Ok(())
    }

    pub async fn send_note(&mut self, note: &[u8]) -> Result<(), TransferError> {
        let frame = [
            &[NOTE][..],
            &[0; HEADER_BYTES - 9],
            &(note.len() as u64).to_le_bytes(),
            note,
        ]
        .concat();
        Ok(timeout(SILENCE_LIMIT, self.stream.write_all(&frame)).await??)
    }

    pub async fn keep_alive(&mut self) -> Result<(), TransferError> {
        self.signal(WORKING).await
    }

    /// Says that the next block will not come.
    pub async fn end(mut self) -> Result<(), TransferError> {
        self.signal(END).await
    }

    async fn signal(&mut self, kind: u8) -> Result<(), TransferError> {
        let mut header = [0; HEADER_BYTES];
        header[0] = kind;
        Ok(timeout(SILENCE_LIMIT, self.stream.write_all(&header)).await??)
    }
}

fn field<const N: usize>(message: &[u8], offset: usize) -> [u8; N] {
    *message[offset..]
        .first_chunk()
        .expect("fields lie inside their message")
}

fn origin_of(header: Header) -> Result<Origin, TransferError> {
    match header[0] {
        FRESH => Ok(Origin::Fresh),
        REUSED => Ok(Origin::Reused),
        _ => Err(TransferError::Corrupt),
    }
}

fn slot_header(origin: Origin, identity: Identity, hash: BlockHash, slot: usize) -> Header {
    let place = ((slot as u64) << 8 | 1).to_le_bytes();
    let mut header = block_header(origin, identity, hash, &place);
    header[1..8].copy_from_slice(&place[..7]);
    header
}

fn block_header(origin: Origin, identity: Identity, hash: BlockHash, bytes: &[u8]) -> Header {
    let key = identity.key(hash);
    let mut header = [0; HEADER_BYTES];
    header[0] = if origin == Origin::Fresh {
        FRESH
    } else {
        REUSED
    };
    header[8..24].copy_from_slice(&key.0);
    header[24..].copy_from_slice(&checksum(key, bytes).to_le_bytes());
    header
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDENTITY: Identity = Identity([1; 32]);
    const HASH: BlockHash = BlockHash([2; 16]);

    fn token() -> FleetToken {
        FleetToken::fixed("token")
    }

    async fn frame(hash: BlockHash) -> Vec<u8> {
        let mut sender = Sender::new(io::Cursor::new(Vec::new()), IDENTITY);
        sender.keep_alive().await.unwrap();
        sender.send(Origin::Fresh, hash, &[7; 40]).await.unwrap();
        sender.stream.into_inner()
    }

    async fn receive(wire: Vec<u8>) -> Result<[u8; 40], TransferError> {
        let mut bytes = [0; 40];
        Receiver {
            stream: io::Cursor::new(wire),
            identity: IDENTITY,
            busy: Duration::ZERO,
            neighbour: None,
        }
        .receive(HASH, &mut bytes)
        .await?;
        Ok(bytes)
    }

    #[tokio::test]
    async fn any_flipped_bit_cut_or_swap_is_rejected() {
        let sound = frame(HASH).await;
        assert_eq!(receive(sound.clone()).await.unwrap(), [7; 40]);
        for index in HEADER_BYTES..sound.len() {
            assert!(
                receive(sound[..index].to_vec()).await.is_err(),
                "cut at {index}"
            );
            for bit in 0..8 {
                let mut damaged = sound.clone();
                damaged[index] ^= 1 << bit;
                assert!(receive(damaged).await.is_err(), "byte {index}, bit {bit}");
            }
        }
        assert!(matches!(
            receive(frame(BlockHash([3; 16])).await).await,
            Err(TransferError::Corrupt)
        ));
    }

    #[tokio::test]
    async fn a_pull_needs_the_token_and_the_identity() {
        let pull = Pull {
            lease: 9,
            hashes: vec![HASH; 3],
            skip: 1,
            can_map: true,
            awaits_start: false,
        };
        for (shown, identity, accepted) in [
            (token(), IDENTITY, true),
            (FleetToken::fixed("other"), IDENTITY, false),
            (token(), Identity([9; 32]), false),
        ] {
            let (near, far) = tokio::io::duplex(1024);
            let mut receiver = Receiver::request(near, &shown, identity, &pull)
                .await
                .unwrap();
            let request = Sender::accept(far, &token(), IDENTITY)
                .await
                .ok()
                .map(|(_, request)| request);
            assert_eq!(request, accepted.then(|| pull.clone()));
            assert_eq!(
                matches!(
                    receiver.receive(HASH, &mut []).await,
                    Err(TransferError::Refused)
                ),
                !accepted
            );
        }
    }

    #[tokio::test]
    async fn mangled_requests_and_frames_never_panic_or_pass_for_a_block() {
        let pull = Pull {
            lease: 9,
            hashes: vec![HASH; 3],
            skip: 1,
            can_map: false,
            awaits_start: false,
        };
        let request = Receiver::request(io::Cursor::new(Vec::new()), &token(), IDENTITY, &pull)
            .await
            .unwrap();
        let (request, reply, mut random) = (
            request.stream.into_inner(),
            frame(HASH).await,
            fastrand::Rng::with_seed(1),
        );
        let mut mangle = |sound: &[u8]| {
            let mut bytes = sound.to_vec();
            for _ in 0..random.usize(1..4) {
                let (start, filler) = (
                    random.usize(..=bytes.len()),
                    [random.u8(..8), random.u8(..), 0xff][random.usize(..3)],
                );
                bytes.splice(
                    start..bytes.len().min(start + random.usize(..5)),
                    vec![filler; random.usize(..5)],
                );
            }
            bytes
        };
        for _ in 0..20_000 {
            if let Ok((_, pull)) =
                Sender::accept(io::Cursor::new(mangle(&request)), &token(), IDENTITY).await
            {
                assert!(pull.skip <= pull.hashes.len() && pull.hashes.len() <= 3);
            }
            assert!(
                receive(mangle(&reply))
                    .await
                    .ok()
                    .is_none_or(|bytes| bytes == [7; 40])
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_sender_is_given_up_on() {
        let (near, _far) = tokio::io::duplex(1024);
        let mut receiver = Receiver {
            stream: near,
            identity: IDENTITY,
            busy: Duration::ZERO,
            neighbour: None,
        };
        assert!(matches!(
            receiver.receive(HASH, &mut []).await,
            Err(TransferError::Silent(_))
        ));
    }
}
