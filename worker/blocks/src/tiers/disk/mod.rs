//! The disk tier: a file of equal slots, and an index beside it. A worker locks the first pair in
//! the folder that suits it and is free, so workers can share a folder and a restarted one finds
//! its blocks again.
//!
//! Nothing is synced. A killed process loses no completed write, and what a power cut tears fails
//! its checksum.

mod format;

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use baton_protocol::{BlockHash, Identity};

use self::format::{EMPTY, Entry, RECORD_BYTES, Record, entry_offset};
use super::level::{Event, Level, Listener};
use super::local::LocalTier;
use super::medium::{BlockInfo, Medium};
use crate::arena::Place;

/// Everything of Baton's in the folder that the user names is under this one.
pub const SUBFOLDER: &str = "baton-kv";
/// Files that no worker has opened or written for this long belong to an old revision or replica.
const ABANDONED_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct DiskConfig {
    pub folder: PathBuf,
    /// How many blocks this worker may keep in it.
    pub capacity: usize,
}

struct Files {
    folder: PathBuf,
    identity: Identity,
    header: Record,
    block_bytes: usize,
    /// Locked for as long as the process lives.
    index: File,
    blocks: File,
    next_stamp: AtomicU64,
}

/// How many blocks a disk tier of `bytes` holds, with its index.
pub fn capacity(bytes: u64, block_bytes: usize) -> usize {
    (bytes as usize).saturating_sub(RECORD_BYTES) / (block_bytes + RECORD_BYTES)
}

pub(super) fn open(
    config: &DiskConfig,
    identity: Identity,
    block_bytes: usize,
    listener: &Listener,
) -> io::Result<LocalTier> {
    let capacity = config.capacity;
    let folder = config.folder.join(SUBFOLDER);
    let header = format::header(identity, block_bytes);
    fs::create_dir_all(&folder)?;
    let index = claim_index(&folder, identity, &header)?;
    let blocks = open_file(&index.path.with_extension("blocks"))?;
    // The quota may have shrunk.
    shorten_to(&index.file, entry_offset(capacity))?;
    shorten_to(&blocks, (capacity * block_bytes) as u64)?;
    index.file.write_all_at(&header, 0)?;
    let files = Files {
        folder,
        identity,
        header,
        block_bytes,
        index: index.file,
        blocks,
        next_stamp: AtomicU64::new(0),
    };
    // Its bytes are in the files, so its slots take no memory.
    let mut tier = LocalTier::new(Level::Disk, identity, Place::Host, capacity, 0, listener)?;
    let entries = index.content.get(RECORD_BYTES..).unwrap_or_default();
    files.restore(entries.as_chunks().0, &tier, listener);
    if let Err(error) = files.remove_unclaimed(|index, _| is_abandoned(index)) {
        tracing::warn!(%error, "cannot remove the disk tier's abandoned files");
    }
    tier.medium = Some(Box::new(files));
    Ok(tier)
}

fn shorten_to(file: &File, limit: u64) -> io::Result<()> {
    file.set_len(file.metadata()?.len().min(limit))
}

fn is_abandoned(index: &File) -> bool {
    let modified = index.metadata().and_then(|metadata| metadata.modified());
    modified.is_ok_and(|modified| modified + ABANDONED_AFTER < SystemTime::now())
}

/// KV blocks reveal prompts, so they are private to this user.
fn open_file(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path)
}

fn lock_if_free(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

struct ClaimedIndex {
    path: PathBuf,
    /// It is locked.
    file: File,
    content: Vec<u8>,
}

/// Takes the first index that is free, and is empty or has our header. Any other is left untouched.
fn claim_index(folder: &Path, identity: Identity, header: &Record) -> io::Result<ClaimedIndex> {
    let mut number = 0;
    loop {
        let path = folder.join(format!("{}-{number}.index", identity.name()));
        let mut file = open_file(&path)?;
        if lock_if_free(&file)? {
            let mut content = Vec::new();
            file.read_to_end(&mut content)?;
            if content.is_empty() || content.starts_with(header) {
                return Ok(ClaimedIndex {
                    path,
                    file,
                    content,
                });
            }
            tracing::warn!(
                path = %path.display(),
                "leaving a file alone, since its format version is unknown"
            );
        }
        number += 1;
    }
}

impl Files {
    /// Puts the blocks that the index lists into a new tier.
    fn restore(&self, records: &[Record], tier: &LocalTier, listener: &Listener) {
        let slots = tier
            .slots
            .allocate(tier.slots.capacity())
            .expect("the cache is new");
        let mut stored = Vec::new();
        let mut empty = Vec::new();
        for slot in slots {
            let record = records.get(slot.slot()).unwrap_or(&EMPTY);
            if *record == EMPTY {
                empty.push(slot);
            } else if let Some(entry) = Entry::decode(record, self.identity) {
                stored.push((entry, slot));
            } else {
                listener(Event::Rejected);
                self.erase(slot.slot());
                empty.push(slot);
            }
        }
        // The last to be freed is the first to be used, and the files should grow from their start.
        while let Some(slot) = empty.pop() {
            drop(slot);
        }
        format::sort_for_eviction(&mut stored);
        for (entry, slot) in stored {
            self.next_stamp
                .fetch_max(entry.stamp.saturating_add(1), Relaxed);
            tier.seal(slot, entry.hash, entry.checksum);
        }
    }

    fn write_entry(&self, slot: usize, record: &Record) -> io::Result<()> {
        self.index.write_all_at(record, entry_offset(slot))
    }

    fn block_offset(&self, slot: usize) -> u64 {
        (slot * self.block_bytes) as u64
    }

    /// Removes the pairs of this version that no worker has locked and that `should_go`, given the
    /// index and its header.
    fn remove_unclaimed(&self, should_go: impl Fn(&File, &[u8]) -> bool) -> io::Result<()> {
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            let mut header = EMPTY;
            // Locking only what should go keeps us out of the way of a worker that is starting.
            if path.extension().is_some_and(|ending| ending == "index")
                && let Ok(index) = File::options().read(true).write(true).open(&path)
                && index.read_exact_at(&mut header, 0).is_ok()
                && format::is_this_version(&header)
                && should_go(&index, &header)
                && lock_if_free(&index)?
            {
                // The empty index stays, since a worker may have opened it and be about to lock it.
                index.set_len(0)?;
                if let Err(error) = fs::remove_file(path.with_extension("blocks"))
                    && error.kind() != io::ErrorKind::NotFound
                {
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}

impl Medium for Files {
    /// The entry is erased first and written last, so that it is there only while its block is
    /// complete.
    fn write(&self, slot: usize, info: &BlockInfo, bytes: &[u8]) -> io::Result<()> {
        self.write_entry(slot, &EMPTY)?;
        self.blocks.write_all_at(bytes, self.block_offset(slot))?;
        let entry = Entry {
            hash: info.hash,
            parent: info.parent.map(BlockHash::short),
            depth: info.depth as u64,
            stamp: self.next_stamp.fetch_add(1, Relaxed),
            checksum: info.checksum,
        };
        self.write_entry(slot, &entry.encode(self.identity))
    }

    fn read(&self, slot: usize, bytes: &mut [u8]) -> io::Result<()> {
        self.blocks.read_exact_at(bytes, self.block_offset(slot))
    }

    #[cfg(target_os = "linux")]
    fn read_if_cached(&self, slot: usize, bytes: &mut [u8]) -> bool {
        use rustix::io::{ReadWriteFlags, preadv2};

        let length = bytes.len();
        let offset = self.block_offset(slot);
        let buffers = &mut [io::IoSliceMut::new(bytes)];
        preadv2(&self.blocks, buffers, offset, ReadWriteFlags::NOWAIT) == Ok(length)
    }

    #[cfg(not(target_os = "linux"))]
    fn read_if_cached(&self, _: usize, _: &mut [u8]) -> bool {
        false
    }

    fn erase(&self, slot: usize) {
        // If this fails, the block is rejected once more after a restart.
        let _ = self.write_entry(slot, &EMPTY);
    }

    /// A restarted worker could claim a spare pair, so those are emptied too.
    fn erase_all(&self) -> io::Result<()> {
        self.index.set_len(RECORD_BYTES as u64)?;
        self.index.sync_all()?;
        self.blocks.set_len(0)?;
        self.remove_unclaimed(|_, header| header == self.header)
    }
}
