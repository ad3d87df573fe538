//! Random operations on the device and two tiers, against lists that are too simple to be wrong.

use super::*;

/// Least recently released first, with each block's holders.
#[derive(Clone)]
struct NaiveCache {
    capacity: usize,
    blocks: Vec<(BlockHash, u32)>,
    /// Slots that are held and have no name: open blocks, and those of requests that outlived a clear.
    nameless: usize,
}

impl NaiveCache {
    fn new(capacity: usize) -> Self {
        Self {
            capacity,
            blocks: Vec::new(),
            nameless: 0,
        }
    }

    fn prefix(&self, prompt: &[BlockHash]) -> usize {
        prompt
            .iter()
            .take_while(|hash| self.blocks.iter().any(|(known, _)| known == *hash))
            .count()
    }

    fn held(&self) -> usize {
        self.nameless
            + self
                .blocks
                .iter()
                .filter(|(_, holders)| *holders > 0)
                .count()
    }

    fn hold(&mut self, hashes: &[BlockHash]) {
        self.blocks
            .iter_mut()
            .filter(|(hash, _)| hashes.contains(hash))
            .for_each(|(_, holders)| *holders += 1);
    }

    fn release(&mut self, hashes: &[BlockHash]) {
        for hash in hashes.iter().rev() {
            let (_, holders) = self.blocks.remove(
                self.blocks
                    .iter()
                    .position(|(known, _)| known == hash)
                    .unwrap(),
            );
            self.blocks.push((*hash, holders - 1));
        }
    }

    fn make_room(&mut self, count: usize) -> bool {
        let fits = self.held() + count <= self.capacity;
        while fits && self.blocks.len() + self.nameless + count > self.capacity {
            self.blocks.remove(
                self.blocks
                    .iter()
                    .position(|(_, holders)| *holders == 0)
                    .unwrap(),
            );
        }
        fits
    }

    /// Holds the whole prompt, or nothing.
    fn compute(&mut self, prompt: &[BlockHash]) -> bool {
        let (cached, missing) = prompt.split_at(self.prefix(prompt));
        self.hold(cached);
        let fits = self.make_room(missing.len());
        if fits {
            self.blocks.extend(missing.iter().map(|hash| (*hash, 1)));
        } else {
            self.release(cached);
        }
        fits
    }

    fn store(&mut self, prompt: &[BlockHash]) {
        let fitting = &prompt[..prompt.len().min(self.capacity)];
        assert!(self.compute(fitting));
        self.release(fitting);
    }
}

#[tokio::test]
async fn random_operations_match_the_model_and_leak_nothing() {
    run(None, 20).await;
}

#[tokio::test]
#[ignore = "it needs a GPU, or the emulator that `e2e/run cuda` provides"]
async fn random_operations_on_a_gpu_do_too() {
    run(Some(&Gpu::open(0).unwrap()), 3).await;
}

async fn run(gpu: Option<&Arc<Gpu>>, seeds: u64) {
    for seed in 0..seeds {
        let (mut random, folder) = (fastrand::Rng::with_seed(seed), tempfile::tempdir().unwrap());
        let rig = Rig::on(gpu, Some(5), Some((folder.path(), 17)));
        let (mut device, mut lower) = (
            NaiveCache::new(24),
            [NaiveCache::new(5), NaiveCache::new(17)],
        );
        let (mut requests, mut open, mut outlived) = (Vec::new(), Vec::new(), Vec::new());
        let mut offloaded = 0;
        // Prompts of up to seven blocks that branch at every block.
        let draw = |random: &mut fastrand::Rng| {
            BlockHash([0; 16]).chain(
                &Vec::from_iter((0..random.usize(1..8)).map(|_| random.u32(..5) / 3)),
                1,
            )
        };
        for _ in 0..300 {
            let prompt = draw(&mut random);
            match random.u8(..40) {
                0..12 => {
                    let chain = rig.compute(&prompt);
                    assert_eq!(chain.is_some(), device.compute(&prompt));
                    requests.extend(chain.map(|chain| (prompt, chain)));
                }
                12..24 if !requests.is_empty() => {
                    let (prompt, _) = requests.swap_remove(random.usize(..requests.len()));
                    device.release(&prompt);
                }
                24..31 if !requests.is_empty() => {
                    let (prompt, chain) = &requests[random.usize(..requests.len())];
                    rig.tiers.offload(
                        prompt,
                        Arc::new(chain.clone()),
                        0,
                        std::time::Instant::now(),
                    );
                    // The writers run only while this task waits, so a cancellation comes before any copy.
                    if random.u8(..4) == 0 {
                        assert!(rig.tiers.release_device_blocks());
                    } else {
                        offloaded +=
                            prompt.len() - lower[0].prefix(prompt).max(lower[1].prefix(prompt));
                        lower.iter_mut().for_each(|tier| tier.store(prompt));
                    }
                    rig.settle().await;
                }
                31..34 => {
                    let (on_host, on_disk) = (lower[0].prefix(&prompt), lower[1].prefix(&prompt));
                    let expected = [
                        vec![Level::Host; on_host],
                        vec![Level::Disk; on_disk.saturating_sub(on_host)],
                    ];
                    assert_eq!(rig.load(&prompt).await, expected.concat());
                    for (tier, used) in lower.iter_mut().zip(expected) {
                        if !used.is_empty() {
                            tier.store(&prompt[..tier.prefix(&prompt)]);
                        }
                    }
                }
                34..36 => {
                    let blocks = rig.device.allocate(prompt.len());
                    assert_eq!(blocks.is_some(), device.make_room(prompt.len()));
                    device.nameless += blocks.as_ref().map_or(0, Vec::len);
                    open.extend(blocks);
                }
                36..39 => {
                    (open, outlived, device.nameless) = (Vec::new(), Vec::new(), 0);
                }
                39 => {
                    rig.device.clear();
                    device = NaiveCache {
                        nameless: device.held(),
                        ..NaiveCache::new(device.capacity)
                    };
                    outlived.append(&mut requests);
                    let level = random.usize(..2);
                    rig.tiers
                        .begin_clear()
                        .clear(&[Level::ALL[level]])
                        .await
                        .unwrap();
                    lower[level].blocks.clear();
                }
                _ => {}
            }
            let probe = draw(&mut random);
            assert_eq!(
                (rig.device.held(), rig.device.count_prefix(&probe)),
                (device.held(), device.prefix(&probe))
            );
            assert_eq!(
                rig.tiers.count_prefix(&probe),
                lower[0].prefix(&probe).max(lower[1].prefix(&probe))
            );
            for (prompt, chain) in requests.iter().chain(&outlived) {
                assert!(
                    chain
                        .iter()
                        .zip(prompt)
                        .all(|(block, hash)| block.read(&mut Vec::new()).unwrap() == hash.0),
                    "a held block was reused"
                );
            }
        }
        assert_eq!(
            (rig.count(Event::Offloaded), rig.count(Event::Rejected)),
            (offloaded, 0)
        );
        drop((requests, open, outlived));
        let mut slots: Vec<_> = rig
            .device
            .allocate(24)
            .unwrap()
            .iter()
            .map(OpenBlock::slot)
            .collect();
        slots.sort_unstable();
        assert_eq!(
            slots,
            Vec::from_iter(0..24),
            "a slot was lost, or freed twice"
        );
    }
}
