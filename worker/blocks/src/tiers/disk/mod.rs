//! The disk tier: a file of equal slots, and an index beside it. A worker locks the first pair in the folder
//! that suits it and is free, so workers can share a folder and a restarted one finds its blocks again.
//!
//! Nothing is synced. A killed process loses no completed write, and what a power cut tears fails its checksum.

mod format;

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use baton_protocol::{BlockHash, Identity};

use self::format::{Entry, RECORD_BYTES, Record};
use super::shelf::{Label, Medium, Shelf};
use super::{Event, Level, Listener};
use crate::Place;

/// Everything of Baton's in the folder that the user names is under this one.
pub const SUBFOLDER: &str = "baton-kv";
/// Files that no worker has opened or written for this long belong to an old revision or replica.
const ABANDONED_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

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

pub(super) fn capacity(bytes: u64, block_bytes: usize) -> usize {
    (bytes as usize).saturating_sub(RECORD_BYTES) / (block_bytes + RECORD_BYTES)
}

pub(super) fn open(
    folder: &Path,
    identity: Identity,
    block_bytes: usize,
    capacity: usize,
    listener: &Listener,
) -> io::Result<Shelf> {
    let (folder, header) = (
        folder.join(SUBFOLDER),
        format::header(identity, block_bytes),
    );
    fs::create_dir_all(&folder)?;
    let (path, index, content) = claim(&folder, identity, &header)?;
    let blocks = open_file(&path.with_extension("blocks"))?;
    // The quota may have shrunk.
    for (file, limit) in [
        (&index, (capacity + 1) * RECORD_BYTES),
        (&blocks, capacity * block_bytes),
    ] {
        file.set_len(file.metadata()?.len().min(limit as u64))?;
    }
    index.write_all_at(&header, 0)?;
    let files = Files {
        folder,
        identity,
        header,
        block_bytes,
        index,
        blocks,
        next_stamp: 0.into(),
    };
    let mut shelf = Shelf::new(Level::Disk, identity, Place::Host, capacity, 0, listener)?;
    files.restore(
        content.get(RECORD_BYTES..).unwrap_or_default(),
        &shelf,
        listener,
    );
    let is_abandoned = |index: &File, _: &[u8]| {
        index
            .metadata()
            .and_then(|about| about.modified())
            .is_ok_and(|at| at + ABANDONED_AFTER < SystemTime::now())
    };
    if let Err(error) = files.remove_unclaimed(is_abandoned) {
        tracing::warn!(%error, "cannot remove the disk tier's abandoned files");
    }
    shelf.medium = Some(Box::new(files));
    Ok(shelf)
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

/// Gives a locked index that is empty or has our header, and its content. Any other is left untouched.
fn claim(
    folder: &Path,
    identity: Identity,
    header: &Record,
) -> io::Result<(PathBuf, File, Vec<u8>)> {
    let mut number = 0;
    loop {
        let path = folder.join(format!("{}-{number}.index", identity.name()));
        let (mut index, mut content) = (open_file(&path)?, Vec::new());
        if lock_if_free(&index)? {
            index.read_to_end(&mut content)?;
            if content.is_empty() || content.starts_with(header) {
                return Ok((path, index, content));
            }
            tracing::warn!(path = %path.display(), "leaving a file alone, since its format version is unknown");
        }
        number += 1;
    }
}

impl Files {
    fn restore(
        &self,
        records: &[u8],
        Shelf {
            slots, checksums, ..
        }: &Shelf,
        listener: &Listener,
    ) {
        let mut records = records.as_chunks::<RECORD_BYTES>().0.iter();
        let (mut entries, mut empty) = (Vec::new(), Vec::new());
        for slot in slots.allocate(slots.capacity()).expect("the pool is new") {
            match records
                .next()
                .filter(|record| **record != [0; RECORD_BYTES])
                .map(|record| Entry::decode(record, self.identity))
            {
                Some(Some(entry)) => entries.push((entry, slot)),
                Some(None) => {
                    listener(Event::Rejected);
                    let _ = self.write_entry(slot.slot(), &[0; RECORD_BYTES]);
                    empty.push(slot);
                }
                None => empty.push(slot),
            }
        }
        // The last to be freed is the first to be used, and the files should grow from their start.
        empty.into_iter().rev().for_each(drop);
        format::sort_for_eviction(&mut entries);
        for (entry, slot) in entries {
            checksums[slot.slot()].store(entry.checksum, Relaxed);
            self.next_stamp
                .fetch_max(entry.stamp.saturating_add(1), Relaxed);
            slot.seal(entry.hash);
        }
    }

    fn write_entry(&self, slot: usize, record: &Record) -> io::Result<()> {
        self.index
            .write_all_at(record, ((slot + 1) * RECORD_BYTES) as u64)
    }

    /// Removes the pairs of this version that no worker has locked and that `should_go`, given the index and its header.
    fn remove_unclaimed(&self, should_go: impl Fn(&File, &[u8]) -> bool) -> io::Result<()> {
        for entry in fs::read_dir(&self.folder)? {
            let (path, mut header) = (entry?.path(), [0; RECORD_BYTES]);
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
                fs::remove_file(path.with_extension("blocks")).or_else(|error| {
                    match error.kind() {
                        io::ErrorKind::NotFound => Ok(()),
                        _ => Err(error),
                    }
                })?;
            }
        }
        Ok(())
    }
}

impl Medium for Files {
    /// The entry goes first and comes back last, so that it is there only while its block is complete.
    fn write(&self, slot: usize, label: &Label, bytes: &[u8]) -> io::Result<()> {
        let &Label {
            hash,
            parent,
            depth,
            checksum,
        } = label;
        self.write_entry(slot, &[0; RECORD_BYTES])?;
        self.blocks
            .write_all_at(bytes, (slot * self.block_bytes) as u64)?;
        let (parent, stamp) = (
            parent.map_or(0, BlockHash::short),
            self.next_stamp.fetch_add(1, Relaxed),
        );
        self.write_entry(
            slot,
            &Entry {
                hash,
                parent,
                depth: depth as u64,
                stamp,
                checksum,
            }
            .encode(self.identity),
        )
    }

    fn read(&self, slot: usize, bytes: &mut [u8]) -> io::Result<()> {
        self.blocks
            .read_exact_at(bytes, (slot * self.block_bytes) as u64)
    }

    #[cfg(target_os = "linux")]
    fn read_if_cached(&self, slot: usize, bytes: &mut [u8]) -> bool {
        use rustix::io::{ReadWriteFlags, preadv2};

        let length = bytes.len();
        let offset = (slot * self.block_bytes) as u64;
        let buffers = &mut [io::IoSliceMut::new(bytes)];
        preadv2(&self.blocks, buffers, offset, ReadWriteFlags::NOWAIT) == Ok(length)
    }

    #[cfg(not(target_os = "linux"))]
    fn read_if_cached(&self, _: usize, _: &mut [u8]) -> bool {
        false
    }

    fn erase(&self, slot: usize) {
        // If this fails, the block is rejected once more after a restart.
        let _ = self.write_entry(slot, &[0; RECORD_BYTES]);
    }

    /// A restarted worker could claim a spare pair, so those are emptied too.
    fn erase_all(&self) -> io::Result<()> {
        self.index.set_len(RECORD_BYTES as u64)?;
        self.index.sync_all()?;
        self.blocks.set_len(0)?;
        self.remove_unclaimed(|_, header| header == self.header)
    }
}
