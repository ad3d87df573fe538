mod into_a_sink;
mod model;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use parking_lot::Mutex;

use super::medium::{BlockInfo, Medium};
use super::*;
use crate::{BlockCache, Chain, OpenBlock};

const IDENTITY: Identity = Identity([1; 32]);
/// A block holds its own name.
const BLOCK_BYTES: usize = 16;
const RECOMPUTE: Duration = Duration::from_secs(1);

fn prompt(family: u32, blocks: u32) -> Vec<BlockHash> {
    BlockHash([0; 16])
        .child(&[family])
        .chain(&Vec::from_iter(0..blocks), 1)
}

struct Rig {
    device: BlockCache,
    /// What loads fill, so that they leave `device` as it is.
    scratch: BlockCache,
    tiers: Tiers,
    events: Arc<Mutex<Vec<Event>>>,
}

impl Rig {
    fn new(place: Place, start: impl FnOnce(Listener) -> Tiers) -> Self {
        let events = Arc::<Mutex<Vec<Event>>>::default();
        let heard = events.clone();
        let tiers = start(Arc::new(move |event| heard.lock().push(event)));
        Self {
            device: BlockCache::at(place, 24, BLOCK_BYTES, |_| {}).unwrap(),
            scratch: BlockCache::at(place, 8, BLOCK_BYTES, |_| {}).unwrap(),
            tiers,
            events,
        }
    }

    fn with(host_blocks: Option<usize>, disk: Option<(&Path, usize)>) -> Self {
        Self::on(None, host_blocks, disk)
    }

    fn on(
        gpu: Option<&Arc<Gpu>>,
        host_blocks: Option<usize>,
        disk: Option<(&Path, usize)>,
    ) -> Self {
        let disk = disk.map(|(folder, blocks)| DiskConfig {
            folder: folder.to_owned(),
            capacity: blocks,
        });
        let config = Config {
            identity: IDENTITY,
            block_bytes: BLOCK_BYTES,
            gpu: gpu.cloned(),
            host_blocks,
            disk,
            shared_pool: None,
        };
        Self::new(gpu.map_or(Place::Host, Place::Gpu), |listener| {
            Tiers::start(config, move |event| listener(event)).unwrap()
        })
    }

    fn compute(&self, prompt: &[BlockHash]) -> Option<Chain> {
        let mut chain = self.device.lookup(prompt);
        for mut block in self.device.allocate(prompt.len() - chain.len())? {
            let hash = prompt[chain.len()];
            block.write(&hash.0).unwrap();
            chain.push(block.seal(hash));
        }
        Some(chain)
    }

    async fn settle(&self) {
        while !self.tiers.tiers.iter().all(|tier| tier.queue.is_empty()) {
            tokio::task::yield_now().await;
        }
    }

    /// Computes a prompt, and starts to offload it.
    fn offload(&self, prompt: &[BlockHash]) {
        let blocks = Arc::new(self.compute(prompt).unwrap());
        self.tiers
            .offload(prompt, blocks, 0, &Default::default(), Instant::now());
    }

    async fn store(&self, prompt: &[BlockHash]) {
        self.offload(prompt);
        self.settle().await;
    }

    /// Where each block came from. It checks their bytes.
    async fn load(&self, prompt: &[BlockHash]) -> Vec<Level> {
        let mut empty = self.scratch.allocate(prompt.len()).unwrap().into();
        let loading = self.tiers.load(
            prompt,
            0,
            Destination::Blocks(&mut empty),
            Level::SharedPool,
            RECOMPUTE,
        );
        let levels = loading.await;
        for (block, hash) in empty.into_iter().zip(&prompt[..levels.len()]) {
            assert_eq!(block.seal_private().read(&mut Vec::new()).unwrap(), hash.0);
        }
        levels
    }

    fn count(&self, wanted: Event) -> usize {
        self.events
            .lock()
            .iter()
            .filter(|event| **event == wanted)
            .count()
    }
}

/// Runs `test` on a disk tier, and then ends its runtime, which lets go of the files as a process's
/// exit would.
fn on_disk<T>(folder: &Path, blocks: usize, test: impl AsyncFnOnce(Rig) -> T) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    runtime.block_on(async { test(Rig::with(None, Some((folder, blocks)))).await })
}

fn file(folder: &Path, name: &str) -> PathBuf {
    folder
        .join(DISK_SUBFOLDER)
        .join(format!("{}-{name}", IDENTITY.name()))
}

#[tokio::test]
async fn a_load_takes_each_block_from_the_nearest_tier_and_a_block_counts_once() {
    let folder = tempfile::tempdir().unwrap();
    let rig = Rig::with(Some(2), Some((folder.path(), 4)));
    rig.store(&prompt(1, 5)).await;
    rig.store(&prompt(1, 5)).await;
    assert_eq!(
        rig.load(&prompt(1, 6)).await,
        [Level::Host, Level::Host, Level::Disk, Level::Disk]
    );
    assert_eq!(rig.count(Event::Offloaded), 4);
    assert_eq!(rig.device.held(), 0);
}

#[test]
fn after_a_restart_leaves_still_go_first_and_the_quota_still_holds() {
    let folder = tempfile::tempdir().unwrap();
    on_disk(folder.path(), 8, async |rig| {
        for (family, blocks) in [(1, 2), (2, 4), (1, 4)] {
            rig.store(&prompt(family, blocks)).await;
        }
    });
    let kept = async |rig: Rig| [1, 2, 3].map(|family| rig.tiers.count_prefix(&prompt(family, 4)));
    let after_one_more = async |rig: Rig| {
        rig.store(&prompt(3, 3)).await;
        kept(rig).await
    };
    assert_eq!(on_disk(folder.path(), 8, after_one_more), [4, 1, 3]);
    assert_eq!(
        on_disk(folder.path(), 3, kept),
        [2, 1, 0],
        "the quota has shrunk"
    );
    let size = |name| fs::metadata(file(folder.path(), name)).unwrap().len();
    assert_eq!(
        disk_capacity(size("0.index") + size("0.blocks"), BLOCK_BYTES),
        3
    );
}

#[test]
fn any_damage_to_the_files_costs_blocks_and_never_gives_a_wrong_one() {
    let folder = tempfile::tempdir().unwrap();
    on_disk(folder.path(), 4, async |rig| rig.store(&prompt(1, 4)).await);
    let paths = ["0.index", "0.blocks"].map(|name| file(folder.path(), name));
    let sound = paths.each_ref().map(|path| fs::read(path).unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let mut damaged = sound.clone();
        let bytes = &mut damaged[random.usize(..2)];
        let place = random.usize(..bytes.len());
        match random.u8(..4) {
            0 => bytes[place] ^= 1 << random.u8(..8),
            1 => bytes.truncate(place),
            2 => random.fill(&mut bytes[place..]),
            _ => bytes.rotate_left(place),
        }
        for (path, bytes) in paths.iter().zip(&damaged) {
            fs::write(path, bytes).unwrap();
        }
        let loaded = on_disk(folder.path(), 4, async |rig| {
            rig.load(&prompt(1, 4)).await.len()
        });
        assert_eq!(loaded == 4, damaged == sound);
    }
}

#[tokio::test]
async fn one_load_and_one_offload_mend_a_prompt_however_many_of_its_blocks_are_damaged() {
    let folder = tempfile::tempdir().unwrap();
    let on_host = Rig::with(Some(8), None);
    let on_disk = Rig::with(None, Some((folder.path(), 8)));
    for rig in [on_host, on_disk] {
        rig.store(&prompt(1, 8)).await;
        let Backend::Local(local) = &rig.tiers.tiers[0].backend else {
            unreachable!("the rig has no shared pool");
        };
        for checksum in &local.checksums[2..] {
            checksum.fetch_xor(1, SeqCst);
        }
        assert_eq!(rig.load(&prompt(1, 8)).await.len(), 2);
        rig.store(&prompt(1, 8)).await;
        assert_eq!(rig.load(&prompt(1, 8)).await.len(), 8);
        assert_eq!(rig.count(Event::Rejected), 1);
    }
}

/// Files that users have stored must open in every later release, so these bytes may never change.
#[test]
fn version_1_opens_and_an_unknown_version_is_left_untouched() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join(DISK_SUBFOLDER)).unwrap();
    let index = include_bytes!("tests/version-1.index");
    let blocks = include_bytes!("tests/version-1.blocks");
    let future_index = [b"BATONKV\0\x02", &index[b"BATONKV\0\x01".len()..]].concat();
    let write = |name, bytes: &[u8]| fs::write(file(folder.path(), name), bytes).unwrap();
    write("0.index", &future_index);
    write("0.blocks", b"x");
    write("1.index", index);
    write("1.blocks", blocks);
    on_disk(folder.path(), 4, async |rig| {
        assert_eq!(rig.load(&prompt(1, 3)).await.len(), 3);
        rig.tiers.begin_clear().clear(&Level::ALL).await.unwrap();
    });
    let read = |name| fs::read(file(folder.path(), name)).unwrap();
    assert_eq!(read("0.index"), future_index);
    assert_eq!(read("0.blocks"), b"x");
}

/// An older worker must be able to open what this one has stored, as after a rollback.
#[test]
fn a_prompt_is_stored_as_the_bytes_of_version_1() {
    let folder = tempfile::tempdir().unwrap();
    on_disk(folder.path(), 4, async |rig| rig.store(&prompt(1, 3)).await);
    let read = |name| fs::read(file(folder.path(), name)).unwrap();
    assert_eq!(read("0.index"), include_bytes!("tests/version-1.index"));
    assert_eq!(read("0.blocks"), include_bytes!("tests/version-1.blocks"));
}

#[test]
fn workers_share_a_folder_and_spare_files_are_cleared_or_expire() {
    let folder = tempfile::tempdir().unwrap();
    let fill_two = async |first: Rig| {
        let second = Rig::with(None, Some((folder.path(), 4)));
        first.store(&prompt(1, 4)).await;
        second.store(&prompt(2, 4)).await;
        assert_eq!(first.load(&prompt(1, 4)).await.len(), 4);
        assert_eq!(second.load(&prompt(2, 4)).await.len(), 4);
    };
    on_disk(folder.path(), 4, fill_two);
    on_disk(folder.path(), 4, async |rig| {
        assert!(file(folder.path(), "1.blocks").exists());
        rig.tiers.begin_clear().clear(&[Level::Disk]).await.unwrap();
    });
    assert!(!file(folder.path(), "1.blocks").exists());
    let load = async |rig: Rig| rig.load(&prompt(1, 4)).await;
    assert_eq!(on_disk(folder.path(), 4, load), []);

    on_disk(folder.path(), 4, fill_two);
    fs::File::open(file(folder.path(), "1.index"))
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    on_disk(folder.path(), 4, async |_| ());
    assert!(file(folder.path(), "0.blocks").exists() && !file(folder.path(), "1.blocks").exists());
}

#[tokio::test]
async fn a_disk_tier_that_cannot_be_opened_says_why_and_leaves_the_host_tier_working() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir_all(file(folder.path(), "0.index")).unwrap();
    let rig = Rig::with(Some(2), Some((folder.path(), 4)));
    let problem = rig.tiers.statuses()[1].problem.clone().unwrap();
    assert!(problem.contains("Is a directory"), "{problem}");
    assert!(
        problem.contains(folder.path().to_str().unwrap()),
        "{problem}"
    );
    rig.store(&prompt(1, 4)).await;
    assert_eq!(rig.load(&prompt(1, 4)).await, [Level::Host; 2]);
}

/// Keeps one block, and every read and write waits for a permit.
struct Gated {
    block: Mutex<Vec<u8>>,
    permits: Mutex<mpsc::Receiver<()>>,
}

impl Medium for Gated {
    fn write(&self, _: usize, _: &BlockInfo, bytes: &[u8]) -> std::io::Result<()> {
        let _ = self.permits.lock().recv();
        *self.block.lock() = bytes.to_vec();
        Ok(())
    }

    fn read(&self, _: usize, bytes: &mut [u8]) -> std::io::Result<()> {
        let _ = self.permits.lock().recv();
        bytes.copy_from_slice(&self.block.lock());
        Ok(())
    }

    fn read_if_cached(&self, _: usize, _: &mut [u8]) -> bool {
        false
    }

    fn erase(&self, _: usize) {}

    fn erase_all(&self) -> std::io::Result<()> {
        Ok(())
    }
}

fn gated() -> (Rig, mpsc::Sender<()>) {
    let (permits, gate) = mpsc::channel();
    let rig = Rig::new(Place::Host, |listener| {
        let mut disk = LocalTier::new(Level::Disk, IDENTITY, Place::Host, 8, 0, &listener).unwrap();
        disk.medium = Some(Box::new(Gated {
            block: Mutex::default(),
            permits: Mutex::new(gate),
        }));
        let backend = Backend::Local(Arc::new(disk));
        Tiers {
            tiers: [Tier::start(
                Level::Disk,
                backend,
                BLOCK_BYTES,
                None,
                &listener,
            )]
            .into(),
            ..Tiers::default()
        }
    });
    (rig, permits)
}

async fn await_problem(rig: &Rig, problem: Option<&str>) {
    let matches = async {
        while rig.tiers.statuses()[0].problem.as_deref() != problem {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), matches)
        .await
        .unwrap();
}

#[tokio::test]
async fn a_stalled_read_is_left_behind_and_the_tier_comes_back() {
    let (rig, permits) = gated();
    permits.send(()).unwrap();
    rig.store(&prompt(1, 1)).await;
    assert_eq!(rig.load(&prompt(1, 1)).await, []);
    await_problem(&rig, Some("it has stalled")).await;
    assert!(!rig.tiers.may_supply(prompt(1, 1)[0]));
    drop(permits);
    await_problem(&rig, None).await;
    assert_eq!(rig.load(&prompt(1, 1)).await, [Level::Disk]);
}

#[tokio::test]
async fn a_stalled_read_keeps_no_device_block_after_its_deadline_or_a_cancellation() {
    for patience in [Duration::from_millis(50), Duration::from_secs(60)] {
        let (rig, permits) = gated();
        let prompt = prompt(1, 1);
        permits.send(()).unwrap();
        rig.store(&prompt).await;

        let mut empty = rig.device.allocate(1).unwrap().into();
        let loading = rig.tiers.load(
            &prompt,
            0,
            Destination::Blocks(&mut empty),
            Level::Disk,
            RECOMPUTE,
        );
        drop(tokio::time::timeout(patience, loading).await);
        assert_eq!(empty.len(), 1);

        // The read that returns late must not write over what the request has computed since.
        empty[0].bytes_mut().fill(7);
        drop(permits);
        await_problem(&rig, None).await;
        assert_eq!(empty[0].bytes_mut(), [7; BLOCK_BYTES]);
        drop(empty);
        assert_eq!(rig.device.held(), 0);
    }
}

#[tokio::test]
async fn a_slow_tier_is_skipped_and_later_tried_again() {
    let (rig, permits) = gated();
    let prompt = prompt(1, 1);
    drop(permits);
    rig.store(&prompt).await;
    // Nothing can be loaded sooner than it is computed in no time.
    while rig.tiers.may_supply(prompt[0]) {
        let mut empty = rig.device.allocate(1).unwrap().into();
        let loading = rig.tiers.load(
            &prompt,
            0,
            Destination::Blocks(&mut empty),
            Level::Disk,
            Duration::ZERO,
        );
        // On this one thread, the sleep delays the load's end.
        tokio::join!(biased; loading, async { std::thread::sleep(Duration::from_millis(20)) });
    }
    await_problem(&rig, Some("loading from it is slower than computing")).await;
    tokio::time::pause();
    await_problem(&rig, None).await;
    assert!(rig.tiers.may_supply(prompt[0]));
}

#[tokio::test]
async fn a_stalled_write_gives_the_device_blocks_back_when_asked_or_at_its_deadline() {
    let (rig, permits) = gated();
    rig.offload(&prompt(1, 4));
    assert!(
        !rig.tiers
            .release_old_device_blocks(Duration::MAX, Instant::now())
    );
    assert_eq!(rig.device.held(), 4);
    assert!(rig.tiers.release_device_blocks());
    assert_eq!(rig.device.held(), 0);
    rig.offload(&prompt(2, 4));
    await_problem(&rig, Some("it has stalled")).await;
    rig.offload(&prompt(3, 4));
    assert_eq!(rig.device.held(), 0);

    let clearing = rig.tiers.begin_clear();
    let (cleared, ()) = tokio::join!(clearing.clear(&Level::ALL), async { drop(permits) });
    cleared.unwrap();
    assert!(
        !rig.tiers.tiers[0].holds(prompt(2, 1)[0]),
        "a copy in flight outlived the clear"
    );
}
