//! Decides whether an engine is making progress. It has no clock and does no I/O.
//!
//! An engine has a scheduler and an HTTP server, and either can hang while the other goes on. Once
//! there is work, each must give a sign of life. Nothing else ends its silence: not even the loss
//! of its requests, which routers take elsewhere.
//!
//! Nothing shows progress within a step, so CPU time excuses a silence. A hung GPU also keeps a CPU
//! spinning, so it does so only for as long as a step could take.

use std::time::{Duration, Instant};

/// With the time that the worker then takes to exit, a spinning engine is replaced within 90 s.
const MIN_STEP_ALLOWANCE: Duration = Duration::from_secs(45);
/// A step may take this many times as long as its tokens are expected to.
const STEP_MARGIN: u32 = 4;
/// An engine compiles some kernels when a request first needs them, which can take minutes.
const COMPILE_ALLOWANCE: Duration = Duration::from_secs(600);
/// Signs of life and checks do not keep in time, so a silence this short is normal.
const NORMAL_SILENCE: Duration = Duration::from_secs(1);
/// After this long with neither a sign of life nor CPU time, CPU time is no excuse any more.
const MAX_PAUSE: Duration = Duration::from_secs(3);

/// What has been seen since the last check.
#[derive(Clone, Copy, Default)]
pub struct Observation {
    /// The engine has a request now.
    pub has_work: bool,
    /// It has been sent a request, which may be gone again.
    pub was_given_work: bool,
    /// One of its processes has been stopped by a signal.
    pub is_frozen: bool,
    /// It has started a process, as it does to compile a kernel. A hung engine starts none.
    pub has_started_process: bool,
    /// How long the largest step that it could be in should take.
    pub expected_step: Duration,
    pub scheduler: Signs,
    pub server: Signs,
}

#[derive(Clone, Copy, Default)]
pub struct Signs {
    pub has_responded: bool,
    pub has_used_cpu: bool,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Idle,
    Progressing,
    NotProgressing,
}

#[derive(Default)]
pub struct Liveness {
    scheduler: Option<Silence>,
    server: Option<Silence>,
}

/// A time for which a sign of life has been due.
#[derive(Clone, Copy)]
struct Silence {
    since: Instant,
    excused_until: Instant,
    allowance: Duration,
}

impl Liveness {
    pub fn check(&mut self, seen: &Observation, now: Instant) -> Verdict {
        self.scheduler = next_silence(self.scheduler, seen.scheduler, seen, now);
        self.server = next_silence(self.server, seen.server, seen, now);
        let least_excused = self.silences().map(|silence| silence.excused_until).min();
        match least_excused {
            None => Verdict::Idle,
            Some(excused) if now - excused <= NORMAL_SILENCE => Verdict::Progressing,
            Some(_) => Verdict::NotProgressing,
        }
    }

    /// If so, an engine without work needs a request to show that it is alive.
    pub fn is_in_doubt(&self, now: Instant) -> bool {
        self.silences()
            .any(|silence| now - silence.since > NORMAL_SILENCE)
    }

    fn silences(&self) -> impl Iterator<Item = &Silence> {
        self.scheduler.iter().chain(&self.server)
    }
}

fn next_silence(
    last: Option<Silence>,
    signs: Signs,
    seen: &Observation,
    now: Instant,
) -> Option<Silence> {
    let fresh = Silence {
        since: now,
        excused_until: now,
        allowance: MIN_STEP_ALLOWANCE,
    };
    if signs.has_responded && !seen.is_frozen {
        return seen.has_work.then_some(fresh);
    }
    let is_due = seen.has_work || seen.was_given_work || seen.is_frozen;
    let mut silence = last.or(is_due.then_some(fresh))?;
    // It never shrinks, since a step goes on when its requests are cancelled.
    silence.allowance = silence.allowance.max(seen.expected_step * STEP_MARGIN);
    if seen.has_started_process {
        silence.allowance = silence.allowance.max(COMPILE_ALLOWANCE);
    }
    let is_excused = signs.has_used_cpu
        && !seen.is_frozen
        && now - silence.excused_until < MAX_PAUSE
        && now - silence.since < silence.allowance;
    if is_excused {
        silence.excused_until = now;
    }
    Some(silence)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SILENT: Signs = Signs {
        has_responded: false,
        has_used_cpu: false,
    };
    const SPINNING: Signs = Signs {
        has_responded: false,
        has_used_cpu: true,
    };
    const ALIVE: Signs = Signs {
        has_responded: true,
        has_used_cpu: true,
    };

    struct Timeline {
        liveness: Liveness,
        now: Instant,
    }

    impl Timeline {
        fn new() -> Self {
            Self {
                liveness: Liveness::default(),
                now: Instant::now(),
            }
        }

        /// Checks twice a second, and returns for how many seconds it found the `verdict`.
        fn seconds_of(&mut self, verdict: Verdict, seconds: u32, seen: Observation) -> u32 {
            let mut matches = 0;
            for _ in 0..2 * seconds {
                self.now += Duration::from_millis(500);
                if self.liveness.check(&seen, self.now) == verdict {
                    matches += 1;
                }
            }
            matches / 2
        }
    }

    fn busy(scheduler: Signs, server: Signs) -> Observation {
        Observation {
            has_work: true,
            scheduler,
            server,
            ..Observation::default()
        }
    }

    fn without_work(scheduler: Signs) -> Observation {
        Observation {
            has_work: false,
            ..busy(scheduler, ALIVE)
        }
    }

    #[test]
    fn an_engine_without_work_is_idle_and_one_that_steps_is_progressing() {
        let mut timeline = Timeline::new();
        assert_eq!(
            timeline.seconds_of(Verdict::Idle, 100, Observation::default()),
            100
        );
        assert_eq!(
            timeline.seconds_of(Verdict::Progressing, 100, busy(ALIVE, ALIVE)),
            100
        );
        assert_eq!(
            timeline.seconds_of(Verdict::Idle, 1, without_work(ALIVE)),
            1
        );
        assert!(!timeline.liveness.is_in_doubt(timeline.now));
    }

    #[test]
    fn either_half_can_hang_alone() {
        for seen in [busy(SILENT, ALIVE), busy(ALIVE, SILENT)] {
            assert_eq!(
                Timeline::new().seconds_of(Verdict::Progressing, 100, seen),
                1
            );
        }
    }

    #[test]
    fn a_spinning_engine_is_found_even_if_its_clients_keep_giving_up() {
        let mut timeline = Timeline::new();
        let mut progressing = 0;
        for _ in 0..10 {
            progressing += timeline.seconds_of(Verdict::Progressing, 10, busy(SPINNING, ALIVE));
            progressing += timeline.seconds_of(Verdict::Progressing, 10, without_work(SPINNING));
        }
        assert_eq!(progressing, 46);
    }

    #[test]
    fn only_a_sign_of_life_ends_a_stall() {
        let mut timeline = Timeline::new();
        timeline.seconds_of(Verdict::NotProgressing, 5, busy(SILENT, ALIVE));
        for seen in [
            without_work(SILENT),
            without_work(SPINNING),
            busy(SPINNING, ALIVE),
        ] {
            assert_eq!(timeline.seconds_of(Verdict::NotProgressing, 5, seen), 5);
        }
        assert!(timeline.liveness.is_in_doubt(timeline.now));
        assert_eq!(
            timeline.seconds_of(Verdict::Idle, 1, without_work(ALIVE)),
            1
        );
    }

    #[test]
    fn a_request_that_came_and_went_between_checks_must_still_be_answered() {
        let mut timeline = Timeline::new();
        let brief = Observation {
            was_given_work: true,
            ..without_work(SILENT)
        };
        timeline.seconds_of(Verdict::Progressing, 1, brief);
        assert_eq!(
            timeline.seconds_of(Verdict::Idle, 10, without_work(SILENT)),
            0
        );
    }

    #[test]
    fn a_slow_engines_long_step_is_no_stall_even_once_it_is_cancelled() {
        let mut timeline = Timeline::new();
        let long = Observation {
            expected_step: Duration::from_secs(100),
            ..busy(SPINNING, ALIVE)
        };
        assert_eq!(timeline.seconds_of(Verdict::Progressing, 100, long), 100);
        assert_eq!(
            timeline.seconds_of(Verdict::Progressing, 200, without_work(SPINNING)),
            200
        );
    }

    #[test]
    fn compiling_a_kernel_is_no_stall_but_excuses_only_that_step() {
        let mut timeline = Timeline::new();
        let spinning = busy(SPINNING, ALIVE);
        let compiling = Observation {
            has_started_process: true,
            ..spinning
        };
        timeline.seconds_of(Verdict::Progressing, 1, compiling);
        assert_eq!(
            timeline.seconds_of(Verdict::Progressing, 300, spinning),
            300
        );
        timeline.seconds_of(Verdict::Progressing, 1, busy(ALIVE, ALIVE));
        assert_eq!(timeline.seconds_of(Verdict::Progressing, 300, spinning), 45);
    }

    #[test]
    fn a_frozen_process_is_a_stall_whatever_the_others_do() {
        let frozen = Observation {
            is_frozen: true,
            ..without_work(ALIVE)
        };
        assert_eq!(
            Timeline::new().seconds_of(Verdict::NotProgressing, 10, frozen),
            8
        );
    }
}
