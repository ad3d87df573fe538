//! The pulling side of a connection.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_cuda::Memory;
use baton_protocol::{BlockHash, FleetToken, Identity};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::connection::{TransferError, in_time};
use super::format::{BlockHeader, HEADER_BYTES, Header, Origin, Pull, encode_request};
use crate::cache::{BlockCache, OpenBlock};

const MAX_NOTE_BYTES: u64 = 16 << 20;
/// Tells the sender that a slot has been copied.
const COPIED: u8 = 1;

pub struct Receiver<S> {
    stream: S,
    identity: Identity,
    /// Time spent on blocks' bytes, without the time spent waiting for the sender to have them.
    pub busy: Duration,
    /// The sender's GPU memory, if it could be mapped.
    neighbour: Option<Arc<Memory>>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Receiver<S> {
    pub(super) fn new(stream: S, identity: Identity) -> Self {
        Self {
            stream,
            identity,
            busy: Duration::ZERO,
            neighbour: None,
        }
    }

    pub async fn request(
        mut stream: S,
        token: &FleetToken,
        identity: Identity,
        pull: &Pull,
    ) -> Result<Self, TransferError> {
        let request = encode_request(token.digest(), identity, pull);
        in_time(stream.write_all(&request)).await?;
        Ok(Self::new(stream, identity))
    }

    /// It must follow the request. Returns whether blocks will go from GPU to GPU.
    pub async fn consider_offer(
        &mut self,
        pull: &Pull,
        cache: &BlockCache,
    ) -> Result<bool, TransferError> {
        if !pull.can_map {
            return Ok(false);
        }
        let offer = self.receive_note().await?;
        self.neighbour = cache.gpu().and_then(|gpu| gpu.map(&offer));
        let is_mapped = self.neighbour.is_some();
        in_time(self.stream.write_u8(if is_mapped { 1 } else { 0 })).await?;
        Ok(is_mapped)
    }

    /// Reads the next block straight into `bytes`, which hold nothing usable unless this succeeds.
    pub async fn receive(
        &mut self,
        hash: BlockHash,
        bytes: &mut [u8],
    ) -> Result<Origin, TransferError> {
        let header = self.next_block_header().await?;
        self.read_bytes(header, hash, bytes).await?;
        Ok(header.origin)
    }

    /// As [`Self::receive`], for a block in any memory.
    pub async fn receive_block(
        &mut self,
        hash: BlockHash,
        block: &mut OpenBlock,
    ) -> Result<Origin, TransferError> {
        let header = self.next_block_header().await?;
        if let Some(slot) = header.slot {
            if header != BlockHeader::for_slot(header.origin, self.identity.key(hash), slot) {
                return Err(TransferError::Corrupt);
            }
            self.copy_slot(slot, block).await?;
        } else {
            self.read_bytes(header, hash, block.bytes_mut()).await?;
            block.commit()?;
        }
        Ok(header.origin)
    }

    async fn copy_slot(&mut self, slot: usize, block: &mut OpenBlock) -> Result<(), TransferError> {
        let neighbour = self.neighbour.as_ref().ok_or(TransferError::Corrupt)?;
        let started = Instant::now();
        block.fill_from(neighbour, slot)?;
        in_time(self.stream.write_u8(COPIED)).await?;
        // A sender that gave up meanwhile may have let the slot be written over.
        let confirmation = self.next_header().await?;
        self.busy += started.elapsed();
        if confirmation != Header::Held {
            return Err(TransferError::Corrupt);
        }
        Ok(())
    }

    async fn read_bytes(
        &mut self,
        header: BlockHeader,
        hash: BlockHash,
        bytes: &mut [u8],
    ) -> Result<(), TransferError> {
        let started = Instant::now();
        match in_time(self.stream.read_exact(bytes)).await {
            Ok(_) => {}
            // A block that is cut short is a damaged block, not a missing one.
            Err(TransferError::Io(_)) => return Err(TransferError::Corrupt),
            Err(error) => return Err(error),
        }
        let expected = BlockHeader::for_bytes(header.origin, self.identity.key(hash), bytes);
        self.busy += started.elapsed();
        if header != expected {
            return Err(TransferError::Corrupt);
        }
        Ok(())
    }

    pub async fn receive_note(&mut self) -> Result<Vec<u8>, TransferError> {
        let mut note = match self.next_header().await? {
            Header::Note { length } if length <= MAX_NOTE_BYTES => vec![0; length as usize],
            _ => return Err(TransferError::Corrupt),
        };
        in_time(self.stream.read_exact(&mut note)).await?;
        Ok(note)
    }

    async fn next_block_header(&mut self) -> Result<BlockHeader, TransferError> {
        match self.next_header().await? {
            Header::Block(header) => Ok(header),
            _ => Err(TransferError::Corrupt),
        }
    }

    /// Waits for as long as the sender says that it is working.
    async fn next_header(&mut self) -> Result<Header, TransferError> {
        let mut bytes = [0; HEADER_BYTES];
        loop {
            in_time(self.stream.read_exact(&mut bytes)).await?;
            match Header::decode(&bytes).ok_or(TransferError::Corrupt)? {
                Header::Working => {}
                Header::End => return Err(TransferError::Missing),
                Header::Refused => return Err(TransferError::Refused),
                header => return Ok(header),
            }
        }
    }
}
