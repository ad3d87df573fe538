use std::time::Duration;

use super::*;

const SHORT: usize = 1024;
const LONG: usize = 8192;

/// Two conversations begin each second: one with a short prompt, and one with a long one.
struct Traffic {
    learner: ReuseLearner,
    second: u32,
    capacity_tokens: u64,
}

impl Traffic {
    fn new(capacity_tokens: u64) -> Self {
        Self {
            learner: ReuseLearner::new(Instant::now()),
            second: 0,
            capacity_tokens,
        }
    }

    /// Returns the shift of the prompt's last blocks.
    fn send(&mut self, conversation: u32, length: usize, added: usize) -> f32 {
        let now = self.learner.started + Duration::from_secs(self.second.into());
        if self.learner.is_due(now) {
            let capacity = PerTier {
                device: self.capacity_tokens,
                host: 0,
                disk: 0,
            };
            self.learner.update(capacity, now);
        }
        let block_size = BlockSize::new(256).unwrap();
        let prompt = Tokens(length + added);
        let name = |block: usize| {
            let mut random =
                fastrand::Rng::with_seed(u64::from(conversation) << 32 | (length + block) as u64);
            BlockHash(random.u128(..).to_le_bytes())
        };
        let hashes: Vec<_> = (0..block_size.complete_blocks(prompt).0)
            .map(name)
            .collect();
        let hint = self.learner.observe(&hashes, block_size, prompt, now);
        let last = hint.spans.last().unwrap();
        assert_eq!(last.host_seconds, 0.0, "there is no such tier");
        last.device_seconds
    }

    /// Those of this length go on once, after `pause` seconds. Returns the last shifts of a short
    /// first turn and of a long one.
    fn run(&mut self, seconds: u32, going_on: usize, pause: impl Fn(u32) -> u32) -> [f32; 2] {
        let mut shifts = [0.0; 2];
        for _ in 0..seconds {
            self.second += 1;
            shifts = [SHORT, LONG].map(|length| self.send(self.second, length, 0));
            for began in self.second.saturating_sub(40)..self.second {
                if began + pause(began) == self.second {
                    self.send(began, going_on, 256);
                }
            }
        }
        shifts
    }
}

fn pause(conversation: u32) -> u32 {
    1 + conversation * 7 % 40
}

#[test]
fn what_comes_back_is_kept_longer_and_a_change_is_followed() {
    let mut traffic = Traffic::new(200_000);
    let [short, long] = traffic.run(300, SHORT, pause);
    assert!(short > 10.0 && long < 0.0, "{short}, {long}");
    let [short, long] = traffic.run(3000, LONG, pause);
    assert!(long > 0.0 && short < 0.0, "{short}, {long}");
}

#[test]
fn a_cache_that_holds_all_that_comes_back_stays_lru() {
    assert_eq!(Traffic::new(10_000_000).run(300, SHORT, pause), [0.0; 2]);
}

#[test]
fn prompts_that_never_come_back_get_no_shift_and_are_forgotten() {
    let mut traffic = Traffic::new(200_000);
    for conversation in 0..500 {
        traffic.second += 1;
        assert_eq!(traffic.send(conversation, 256_000, 0), 0.0);
    }
    assert!(traffic.learner.history.start() > 0.0);
}
