//! Observes the engine twice a second, and tells the stall detector when it makes progress.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use baton_protocol::Tokens;
use tokio::task::JoinSet;

use super::engine::ExternalEngine;
use super::liveness::{Liveness, Observation, Signs, Verdict};
use crate::process_tree::ProcessTree;
use crate::stall_detector::StallDetector;

const INTERVAL: Duration = Duration::from_millis(500);
/// Hundredths of a second per interval. Timers alone take less.
const BUSY_TICKS: u64 = 2;
/// Serving metrics takes less. A server that is this busy is preparing requests, such as by
/// compiling their schemas, and its scheduler may not have them yet.
const PREPARING_TICKS: u64 = 8;

/// Counts that only grow, so that two readings show what happened between them.
struct Reading {
    sent_requests: u64,
    scheduler_messages: u64,
    server_answers: u64,
    token_chunks: u64,
    scheduler: ProcessTree,
    /// On all nodes. The scheduler's processes are among these.
    engine: ProcessTree,
}

pub async fn watch(engine: Arc<ExternalEngine>, stall_detector: StallDetector) -> Infallible {
    let mut liveness = Liveness::default();
    let mut probes = JoinSet::new();
    let mut last = Reading::take(&engine);
    loop {
        tokio::time::sleep(INTERVAL).await;
        let reading = Reading::take(&engine);
        let observation = observe(&engine, &last, &reading);
        last = reading;

        let now = Instant::now();
        match liveness.check(&observation, now) {
            Verdict::Idle => stall_detector.mark_idle_unless(|| false),
            Verdict::Progressing => stall_detector.record_progress(),
            Verdict::NotProgressing => {}
        }

        // One at a time, since a hung engine never answers it.
        probes.try_join_next();
        if probes.is_empty() && !observation.has_work && liveness.is_in_doubt(now) {
            let engine = engine.clone();
            probes.spawn(async move { engine.probe(Tokens(1), 1).await });
        }
    }
}

impl Reading {
    fn take(engine: &ExternalEngine) -> Self {
        Self {
            sent_requests: engine.traffic.sent_requests.load(Relaxed),
            scheduler_messages: engine.connector.message_count(),
            server_answers: engine.traffic.server_answers.load(Relaxed),
            token_chunks: engine.traffic.token_chunks.load(Relaxed),
            scheduler: ProcessTree::read(scheduler_pid(engine)),
            engine: ProcessTree::read(engine.pid).with_other_node(engine.group.other_processes()),
        }
    }
}

fn scheduler_pid(engine: &ExternalEngine) -> u32 {
    engine
        .scheduler
        .as_ref()
        .map_or(engine.pid, |facts| facts.pid)
}

fn observe(engine: &ExternalEngine, last: &Reading, now: &Reading) -> Observation {
    let scheduler_ticks = now
        .scheduler
        .cpu_ticks
        .saturating_sub(last.scheduler.cpu_ticks);
    let engine_ticks = now.engine.cpu_ticks.saturating_sub(last.engine.cpu_ticks);
    let server_ticks = engine_ticks.saturating_sub(scheduler_ticks);
    let is_one_process = scheduler_pid(engine) == engine.pid;
    let has_generated = now.token_chunks > last.token_chunks;

    let sent_tokens = engine.load.sent_prompt_tokens();
    let step_tokens = match &engine.scheduler {
        Some(facts) => sent_tokens.min(Tokens(facts.tokens_per_step)),
        None => sent_tokens,
    };
    Observation {
        has_work: sent_tokens > Tokens(0),
        was_given_work: now.sent_requests > last.sent_requests,
        is_frozen: now.engine.is_stopped || now.scheduler.is_stopped,
        has_started_process: now.engine.latest_start > last.engine.latest_start,
        expected_step: engine.load.time_to_compute(step_tokens),
        scheduler: Signs {
            has_responded: has_generated || now.scheduler_messages > last.scheduler_messages,
            has_used_cpu: scheduler_ticks >= BUSY_TICKS || server_ticks >= PREPARING_TICKS,
        },
        server: Signs {
            has_responded: has_generated || now.server_answers > last.server_answers,
            has_used_cpu: server_ticks >= BUSY_TICKS
                || (is_one_process && engine_ticks >= BUSY_TICKS),
        },
    }
}
