//! Random operations on the device and two tiers, against lists that are too simple to be wrong.

use super::*;

struct NaiveBlock {
    hash: BlockHash,
    holders: u32,
}

struct NaiveCache {
    capacity: usize,
    /// Least recently released first.
    blocks: Vec<NaiveBlock>,
    /// Slots that are held and have no name: open blocks, and those of requests that outlived a
    /// clear.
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

    fn position(&self, hash: BlockHash) -> Option<usize> {
        self.blocks.iter().position(|block| block.hash == hash)
    }

    fn prefix(&self, prompt: &[BlockHash]) -> usize {
        prompt.iter().map_while(|hash| self.position(*hash)).count()
    }

    fn held(&self) -> usize {
        self.nameless + self.blocks.iter().filter(|block| block.holders > 0).count()
    }

    fn hold(&mut self, hashes: &[BlockHash]) {
        for hash in hashes {
            let position = self.position(*hash).unwrap();
            self.blocks[position].holders += 1;
        }
    }

    fn release(&mut self, hashes: &[BlockHash]) {
        for hash in hashes.iter().rev() {
            let mut block = self.blocks.remove(self.position(*hash).unwrap());
            block.holders -= 1;
            self.blocks.push(block);
        }
    }

    fn make_room(&mut self, count: usize) -> bool {
        if self.held() + count > self.capacity {
            return false;
        }
        while self.blocks.len() + self.nameless + count > self.capacity {
            let oldest = self.blocks.iter().position(|block| block.holders == 0);
            self.blocks.remove(oldest.unwrap());
        }
        true
    }

    /// Holds the whole prompt, or nothing.
    fn compute(&mut self, prompt: &[BlockHash]) -> bool {
        let (cached, missing) = prompt.split_at(self.prefix(prompt));
        self.hold(cached);
        let fits = self.make_room(missing.len());
        if fits {
            self.blocks
                .extend(missing.iter().map(|&hash| NaiveBlock { hash, holders: 1 }));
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

/// A prompt, and its blocks on the device.
struct Request {
    prompt: Vec<BlockHash>,
    blocks: Chain,
}

/// The real caches beside their models. Each operation is done to both.
struct Comparison {
    rig: Rig,
    random: fastrand::Rng,
    device: NaiveCache,
    host: NaiveCache,
    disk: NaiveCache,
    requests: Vec<Request>,
    /// Requests that were under way when the device was cleared.
    outlived_a_clear: Vec<Request>,
    open: Vec<OpenBlock>,
    offloaded: usize,
}

impl Comparison {
    fn new(gpu: Option<&Arc<Gpu>>, folder: &Path, seed: u64) -> Self {
        let rig = Rig::on(gpu, Some(5), Some((folder, 17)));
        Self {
            random: fastrand::Rng::with_seed(seed),
            device: NaiveCache::new(rig.device.capacity()),
            host: NaiveCache::new(5),
            disk: NaiveCache::new(17),
            rig,
            requests: Vec::new(),
            outlived_a_clear: Vec::new(),
            open: Vec::new(),
            offloaded: 0,
        }
    }

    /// Prompts have up to seven blocks, and branch at every block.
    fn random_prompt(&mut self) -> Vec<BlockHash> {
        let length = self.random.usize(1..8);
        let tokens: Vec<_> = (0..length).map(|_| self.random.u32(..5) / 3).collect();
        BlockHash([0; 16]).chain(&tokens, 1)
    }

    fn prefix_below(&self, prompt: &[BlockHash]) -> usize {
        self.host.prefix(prompt).max(self.disk.prefix(prompt))
    }

    async fn do_random_operation(&mut self) {
        match self.random.u8(..40) {
            0..12 => self.start_request(),
            12..24 if !self.requests.is_empty() => self.end_request(),
            24..31 if !self.requests.is_empty() => self.offload().await,
            31..34 => self.load().await,
            34..36 => self.allocate(),
            36..39 => self.drop_nameless_blocks(),
            39 => self.clear().await,
            _ => {}
        }
    }

    fn start_request(&mut self) {
        let prompt = self.random_prompt();
        let blocks = self.rig.compute(&prompt);
        assert_eq!(blocks.is_some(), self.device.compute(&prompt));
        if let Some(blocks) = blocks {
            self.requests.push(Request { prompt, blocks });
        }
    }

    fn end_request(&mut self) {
        let index = self.random.usize(..self.requests.len());
        self.device
            .release(&self.requests.swap_remove(index).prompt);
    }

    async fn offload(&mut self) {
        let Request { prompt, blocks } = &self.requests[self.random.usize(..self.requests.len())];
        self.rig.tiers.offload(
            prompt,
            Arc::new(blocks.clone()),
            0,
            &Default::default(),
            Instant::now(),
        );
        // The writers run only while this task waits, so a cancellation comes before any copy.
        if self.random.u8(..4) == 0 {
            assert!(self.rig.tiers.release_device_blocks());
        } else {
            self.offloaded += prompt.len() - self.prefix_below(prompt);
            self.host.store(prompt);
            self.disk.store(prompt);
        }
        self.rig.settle().await;
    }

    async fn load(&mut self) {
        let prompt = self.random_prompt();
        let on_host = self.host.prefix(&prompt);
        let on_disk = self.disk.prefix(&prompt);
        let mut expected = vec![Level::Host; on_host];
        expected.resize(on_host.max(on_disk), Level::Disk);
        assert_eq!(self.rig.load(&prompt).await, expected);
    }

    fn allocate(&mut self) {
        let count = self.random.usize(1..8);
        let blocks = self.rig.device.allocate(count);
        assert_eq!(blocks.is_some(), self.device.make_room(count));
        if let Some(blocks) = blocks {
            self.device.nameless += count;
            self.open.extend(blocks);
        }
    }

    fn drop_nameless_blocks(&mut self) {
        self.open.clear();
        self.outlived_a_clear.clear();
        self.device.nameless = 0;
    }

    /// The device, and one of the tiers.
    async fn clear(&mut self) {
        self.rig.device.clear();
        self.device.nameless = self.device.held();
        self.device.blocks.clear();
        self.outlived_a_clear.append(&mut self.requests);
        let level = if self.random.bool() {
            self.host.blocks.clear();
            Level::Host
        } else {
            self.disk.blocks.clear();
            Level::Disk
        };
        self.rig.tiers.begin_clear().clear(&[level]).await.unwrap();
    }

    fn assert_agreement(&mut self) {
        let probe = self.random_prompt();
        assert_eq!(self.rig.device.held(), self.device.held());
        assert_eq!(
            self.rig.device.count_prefix(&probe),
            self.device.prefix(&probe)
        );
        assert_eq!(
            self.rig.tiers.count_prefix(&probe),
            self.prefix_below(&probe)
        );
        let mut buffer = Vec::new();
        for request in self.requests.iter().chain(&self.outlived_a_clear) {
            for (block, hash) in request.blocks.iter().zip(&request.prompt) {
                assert_eq!(
                    block.read(&mut buffer).unwrap(),
                    hash.0,
                    "a held block was reused"
                );
            }
        }
    }

    fn assert_nothing_leaked(mut self) {
        assert_eq!(self.rig.count(Event::Offloaded), self.offloaded);
        assert_eq!(self.rig.count(Event::Rejected), 0);
        self.requests.clear();
        self.drop_nameless_blocks();
        let capacity = self.rig.device.capacity();
        let all = self.rig.device.allocate(capacity).unwrap();
        let mut slots: Vec<_> = all.iter().map(OpenBlock::slot).collect();
        slots.sort_unstable();
        assert_eq!(
            slots,
            Vec::from_iter(0..capacity),
            "a slot was lost, or freed twice"
        );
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
        let folder = tempfile::tempdir().unwrap();
        let mut comparison = Comparison::new(gpu, folder.path(), seed);
        for _ in 0..300 {
            comparison.do_random_operation().await;
            comparison.assert_agreement();
        }
        comparison.assert_nothing_leaked();
    }
}
