//! Block bytes between workers, over one plain TCP connection a pull. gRPC would copy them twice more.
//!
//! ```text
//! request  "BTN1" | token digest 32 | cache identity 32 | lease u64 | count u32 | skip u32 | count × block hash 16
//! reply    frames of: kind u8 | 7 zero bytes | storage key 16 | checksum u64 | the block, if kind is 1 or 2
//! kinds    1 fresh block, 2 reused block, 3 still working, 4 no more blocks, 5 refused
//! ```
//!
//! Integers are little-endian. Blocks come in the order asked for, and the identity fixes their size.

use std::io::{self, IoSlice};
use std::time::{Duration, Instant};

use baton_protocol::{BlockHash, FleetToken, Identity};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::checksum::checksum;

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

#[derive(Debug, Clone, PartialEq)]
pub struct Pull {
    /// The prefill to wait for, or 0 to take only what is there.
    pub lease: u64,
    /// From the start of the prompt, so that the sender can treat the whole prefix as recently used.
    pub hashes: Vec<BlockHash>,
    /// Leading blocks that the receiver has already.
    pub skip: usize,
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
}

impl<S: AsyncRead + AsyncWrite + Unpin> Receiver<S> {
    pub async fn request(
        mut stream: S,
        token: &FleetToken,
        identity: Identity,
        pull: &Pull,
    ) -> Result<Self, TransferError> {
        let [count, skip] = [pull.hashes.len(), pull.skip].map(|number| (number as u32).to_le_bytes());
        let mut request = [MAGIC, &token.digest()[..], &identity.0, &pull.lease.to_le_bytes(), &count, &skip].concat();
        request.extend(pull.hashes.iter().flat_map(|hash| hash.0));
        timeout(SILENCE_LIMIT, stream.write_all(&request)).await??;
        Ok(Self { stream, identity, busy: Duration::ZERO })
    }

    /// Reads the next block straight into `bytes`, which hold nothing usable unless this succeeds.
    pub async fn receive(&mut self, hash: BlockHash, bytes: &mut [u8]) -> Result<Origin, TransferError> {
        let mut header = [0; HEADER_BYTES];
        let origin = loop {
            timeout(SILENCE_LIMIT, self.stream.read_exact(&mut header)).await??;
            match header[0] {
                FRESH => break Origin::Fresh,
                REUSED => break Origin::Reused,
                WORKING => {}
                END => return Err(TransferError::Missing),
                REFUSED => return Err(TransferError::Refused),
                _ => return Err(TransferError::Corrupt),
            }
        };
        let started = Instant::now();
        // A block that is cut short is a damaged block, not a missing one.
        timeout(SILENCE_LIMIT, self.stream.read_exact(bytes)).await?.map_err(|_| TransferError::Corrupt)?;
        let sound = header == block_header(origin, self.identity, hash, bytes);
        self.busy += started.elapsed();
        if sound { Ok(origin) } else { Err(TransferError::Corrupt) }
    }
}

/// The serving side of a connection.
pub struct Sender<S> {
    stream: S,
    identity: Identity,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Sender<S> {
    /// Reads a request. Nothing is allocated for one that lacks the fleet token.
    pub async fn accept(stream: S, token: &FleetToken, identity: Identity) -> Result<(Self, Pull), TransferError> {
        let mut sender = Self { stream, identity };
        let mut request = [0; REQUEST_BYTES];
        timeout(SILENCE_LIMIT, sender.stream.read_exact(&mut request)).await??;
        let [count, skip] = [76, 80].map(|offset| u32::from_le_bytes(field(&request, offset)) as usize);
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
            Pull { lease: u64::from_le_bytes(field(&request, 68)), hashes: BlockHash::unpack(&hashes).collect(), skip },
        ))
    }

    pub async fn send(&mut self, origin: Origin, hash: BlockHash, bytes: &[u8]) -> Result<(), TransferError> {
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

fn field<const N: usize>(request: &[u8; REQUEST_BYTES], offset: usize) -> [u8; N] {
    *request[offset..].first_chunk().expect("fields lie inside the request")
}

fn block_header(origin: Origin, identity: Identity, hash: BlockHash, bytes: &[u8]) -> [u8; HEADER_BYTES] {
    let key = identity.key(hash);
    let mut header = [0; HEADER_BYTES];
    header[0] = if origin == Origin::Fresh { FRESH } else { REUSED };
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
        let mut sender = Sender { stream: io::Cursor::new(Vec::new()), identity: IDENTITY };
        sender.keep_alive().await.unwrap();
        sender.send(Origin::Fresh, hash, &[7; 40]).await.unwrap();
        sender.stream.into_inner()
    }

    async fn receive(wire: Vec<u8>) -> Result<[u8; 40], TransferError> {
        let mut bytes = [0; 40];
        Receiver { stream: io::Cursor::new(wire), identity: IDENTITY, busy: Duration::ZERO }
            .receive(HASH, &mut bytes)
            .await?;
        Ok(bytes)
    }

    #[tokio::test]
    async fn any_flipped_bit_cut_or_swap_is_rejected() {
        let sound = frame(HASH).await;
        assert_eq!(receive(sound.clone()).await.unwrap(), [7; 40]);
        for index in HEADER_BYTES..sound.len() {
            assert!(receive(sound[..index].to_vec()).await.is_err(), "cut at {index}");
            for bit in 0..8 {
                let mut damaged = sound.clone();
                damaged[index] ^= 1 << bit;
                assert!(receive(damaged).await.is_err(), "byte {index}, bit {bit}");
            }
        }
        assert!(matches!(receive(frame(BlockHash([3; 16])).await).await, Err(TransferError::Corrupt)));
    }

    #[tokio::test]
    async fn a_pull_needs_the_token_and_the_identity() {
        let pull = Pull { lease: 9, hashes: vec![HASH; 3], skip: 1 };
        for (shown, identity, accepted) in [
            (token(), IDENTITY, true),
            (FleetToken::fixed("other"), IDENTITY, false),
            (token(), Identity([9; 32]), false),
        ] {
            let (near, far) = tokio::io::duplex(1024);
            let mut receiver = Receiver::request(near, &shown, identity, &pull).await.unwrap();
            let request = Sender::accept(far, &token(), IDENTITY).await.ok().map(|(_, request)| request);
            assert_eq!(request, accepted.then(|| pull.clone()));
            assert_eq!(matches!(receiver.receive(HASH, &mut []).await, Err(TransferError::Refused)), !accepted);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_sender_is_given_up_on() {
        let (near, _far) = tokio::io::duplex(1024);
        let mut receiver = Receiver { stream: near, identity: IDENTITY, busy: Duration::ZERO };
        assert!(matches!(receiver.receive(HASH, &mut []).await, Err(TransferError::Silent(_))));
    }
}
