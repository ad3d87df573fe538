//! Opens the tiers that a pool's spec asks for, and passes their events on.

use anyhow::{Context, Result, ensure};
use baton_blocks::tiers::{self, Config, DiskConfig, Event, Level, Server, Tiers};
use baton_crds::{ByteSize, KvCache};
use baton_protocol::wire::{ClearRequest, Tier};
use baton_protocol::{Blocks, Identity};

use crate::command::Commands;
use crate::reporter::Reporter;

#[derive(Clone, Copy)]
pub struct BlockBytes {
    /// What a block counts for against a tier's size.
    pub counted: usize,
    /// What it really takes, which is 0 for the Simulated engine.
    pub stored: usize,
}

impl BlockBytes {
    /// For an engine whose blocks are real.
    pub fn real(bytes: usize) -> Self {
        Self {
            counted: bytes,
            stored: bytes,
        }
    }

    /// How many blocks the setting `field` holds. It is an error if that is none.
    pub fn capacity(self, field: &str, size: ByteSize) -> Result<Blocks> {
        let blocks = Blocks(size.0 as usize / self.counted);
        self.require_one(field, size, blocks)?;
        Ok(blocks)
    }

    fn require_one(self, field: &str, size: ByteSize, blocks: Blocks) -> Result<()> {
        ensure!(
            blocks.0 > 0,
            "{field} is {size}, but one block of this model takes {}",
            ByteSize(self.counted as u64)
        );
        Ok(())
    }
}

pub fn config(
    cache: &KvCache,
    shared_pool_password: Option<&str>,
    identity: Identity,
    bytes: BlockBytes,
) -> Result<Config> {
    let mut config = Config {
        identity,
        block_bytes: bytes.stored,
        gpu: None,
        host_blocks: None,
        disk: None,
        shared_pool: None,
    };
    if let Some(size) = cache.host {
        config.host_blocks = Some(bytes.capacity("kvCache.host", size)?.0);
    }
    if let Some(disk) = &cache.disk {
        let folder = disk
            .path
            .clone()
            .context("kvCache.disk needs a path, unless the operator or `baton up` gives it one")?;
        let capacity = tiers::disk_capacity(disk.size.0, bytes.counted);
        bytes.require_one("kvCache.disk.size", disk.size, Blocks(capacity))?;
        config.disk = Some(DiskConfig { folder, capacity });
    }
    if let Some(shared_pool) = &cache.pool {
        config.shared_pool = Some(Server::new(&shared_pool.url, shared_pool_password)?);
    }
    Ok(config)
}

pub fn start(config: Config, reporter: Reporter, engine: Commands) -> Result<Tiers> {
    Tiers::start(config, move |event| match event {
        Event::Changed(Level::Host, change) => reporter.record(Tier::Host, change),
        Event::Changed(_, change) => reporter.record(Tier::Disk, change),
        Event::Offloaded => reporter.count_offloaded_block(),
        Event::Rejected => reporter.count_rejected_block(),
        Event::Released => engine.wake(),
    })
}

pub fn levels_of(request: ClearRequest) -> Vec<Level> {
    let mut levels = Vec::from(Level::ALL);
    levels.retain(|level| match level {
        Level::Host => request.host,
        Level::Disk => request.disk,
        Level::SharedPool => request.pool,
    });
    levels
}
