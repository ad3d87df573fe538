//! Opens the tiers that a pool's spec asks for, and reports them to routers.

use anyhow::{Context, Result, ensure};
use baton_blocks::tiers::{self, Config, Event, Level, Server, Tiers};
use baton_crds::{ByteSize, KvCache};
use baton_protocol::Identity;
use baton_protocol::wire::{Load, Tier, TierStatus};

use crate::engine::Commands;
use crate::publisher::Publisher;

#[derive(Clone, Copy)]
pub struct BlockBytes {
    /// What a block counts for against a tier's size.
    pub counted: usize,
    /// 0 for the Simulated engine.
    pub stored: usize,
}

impl BlockBytes {
    /// How many blocks the setting `field` holds.
    pub fn capacity(self, field: &str, size: ByteSize) -> Result<usize> {
        self.require_one(field, size, size.0 as usize / self.counted)
    }

    fn require_one(self, field: &str, size: ByteSize, blocks: usize) -> Result<usize> {
        ensure!(
            blocks > 0,
            "{field} is {size}, but one block of this model takes {}",
            ByteSize(self.counted as u64)
        );
        Ok(blocks)
    }
}

pub fn config(
    cache: &KvCache,
    pool_password: Option<&str>,
    identity: Identity,
    bytes: BlockBytes,
) -> Result<Config> {
    let disk = cache.disk.as_ref().map(|disk| {
        let capacity = tiers::disk_capacity(disk.size.0, bytes.counted);
        let folder = disk
            .path
            .clone()
            .context("kvCache.disk needs a path, unless the operator or `baton up` gives it one")?;
        anyhow::Ok((
            folder,
            bytes.require_one("kvCache.disk.size", disk.size, capacity)?,
        ))
    });
    Ok(Config {
        identity,
        block_bytes: bytes.stored,
        gpu: None,
        host_blocks: cache
            .host
            .map(|size| bytes.capacity("kvCache.host", size))
            .transpose()?,
        disk: disk.transpose()?,
        pool: cache
            .pool
            .as_ref()
            .map(|pool| Server::new(&pool.url, pool_password))
            .transpose()?,
    })
}

pub fn start(
    config: Config,
    block_size: usize,
    publisher: &Publisher,
    engine: &Commands,
) -> Result<Tiers> {
    let (heard, engine) = (publisher.clone(), engine.clone());
    let tiers = Tiers::start(config, move |event| match event {
        Event::Changed(Level::Host, change) => heard.record(Tier::Host, change),
        Event::Changed(_, change) => heard.record(Tier::Disk, change),
        Event::Offloaded => heard.count(|totals| totals.offloaded_blocks += 1),
        Event::Rejected => heard.count(|totals| totals.rejected_blocks += 1),
        Event::Released => engine.wake(),
    })?;
    let reported = tiers.clone();
    publisher.before_publishing(move |load| report(&reported, block_size, load));
    Ok(tiers)
}

fn report(tiers: &Tiers, block_size: usize, load: &mut Load) {
    load.tiers.clear();
    for status in tiers.statuses() {
        let token_seconds = status.block_seconds / block_size as f64;
        load.tiers.push(TierStatus {
            name: status.level.name().into(),
            capacity_blocks: status.capacity as u64,
            problem: status.problem.unwrap_or_default(),
        });
        let rates = load.rates.get_or_insert_default();
        match status.level {
            Level::Host => rates.host_token_seconds = token_seconds,
            Level::Disk => rates.disk_token_seconds = token_seconds,
            Level::SharedPool => {}
        }
    }
}
