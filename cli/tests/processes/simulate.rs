//! `baton simulate`. Its clock is virtual, so its times do not depend on this machine.

use baton_e2e::{baton, run};

use super::*;

/// Conversations that share a system prompt, and grow by a turn at a time.
pub fn conversations() -> Vec<Value> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut histories = vec![vec![0]; 40];
    let request = |number: u64| {
        let history = &mut histories[random.usize(..40)];
        history.extend((0..random.u64(1..4)).map(|part| number * 4 + part + 1));
        json!({
            "timestamp": number * 25,
            "input_length": history.len() * 512,
            "output_length": 20,
            "hash_ids": history,
        })
    };
    (0..240).map(request).collect()
}

async fn simulate(trace: &[Value], flags: &str) -> Result<String, String> {
    replay("simulate", trace, flags).await
}

pub async fn replay(command: &str, trace: &[Value], flags: &str) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        trace
            .iter()
            .map(|line| format!("{line}\n"))
            .collect::<String>(),
    )
    .unwrap();
    run(baton()
        .args([command, "--trace"])
        .arg(file.path())
        .args(flags.split_whitespace()))
    .await
}

/// One policy's line of `--json`.
#[derive(Debug, PartialEq, serde::Deserialize)]
pub struct Figures {
    requests: usize,
    hit_rate: f64,
    pulled_rate: f64,
    lower_tier_rate: f64,
    pooled_hit_rate: f64,
    pub ttft_mean_ms: f64,
    ttft_p99_ms: f64,
    pub itl_mean_ms: f64,
    itl_p99_ms: f64,
    pub attainment: f64,
    pub worker_hours: f64,
    pub peak_workers: usize,
}

pub async fn figures(trace: &[Value], flags: &str) -> Vec<Figures> {
    let printed = simulate(trace, &format!("--json {flags}")).await.unwrap();
    let lines = printed.lines();
    lines
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[track_caller]
fn assert_close(found: f64, expected: f64) {
    assert!((found - expected).abs() < 1e-4, "{found} is not {expected}");
}

#[tokio::test]
async fn two_requests_give_the_figures_of_the_timing_model() {
    let request =
        |at| json!({"timestamp": at, "input_length": 1000, "output_length": 2, "hash_ids": [1, 2]});
    let found = &figures(&[request(0), request(1000)], "--workers 1").await[0];
    let step_ms = |tokens: f64, context: f64| 9.0 + tokens / 46.0 + context * 20e-6;
    let cold = step_ms(1000.0, 0.0);
    let warm = step_ms(40.0, 0.0);
    assert_eq!(found.requests, 2);
    assert_close(found.hit_rate, 960.0 / 2000.0);
    assert_close(found.ttft_mean_ms, (cold + warm) / 2.0);
    assert_close(found.ttft_p99_ms, cold);
    assert_close(found.itl_mean_ms, step_ms(1.0, 1000.0));
    assert_close(found.itl_p99_ms, step_ms(1.0, 1000.0));
    for (targets, attainment) in [
        ("--first-token 20ms", 0.5),
        ("--token-gap 9ms", 0.0),
        ("--token-gap 10ms", 1.0),
    ] {
        let found = figures(
            &[request(0), request(1000)],
            &format!("--workers 1 {targets}"),
        )
        .await;
        assert_eq!(found[0].attainment, attainment, "{targets}");
    }
}

#[tokio::test]
async fn cost_nears_the_pooled_cache_and_a_replay_repeats_exactly() {
    let trace = conversations();
    let flags = "--workers 4 --cache-tokens 131072 --policy cost,round-robin,dynamo,llm-d,lmetric";
    let all = figures(&trace, flags).await;
    assert_eq!(figures(&trace, flags).await, all);
    let [cost, round_robin, ..] = &all[..] else {
        panic!("policies are missing from {all:?}");
    };
    assert!(cost.hit_rate > 0.9 * cost.pooled_hit_rate, "{all:?}");
    assert!(round_robin.hit_rate < 0.7 * cost.pooled_hit_rate, "{all:?}");
    assert!(cost.ttft_mean_ms < round_robin.ttft_mean_ms, "{all:?}");
    assert!(cost.pulled_rate > 0.0);
    assert_eq!(round_robin.pulled_rate, 0.0);

    let without_pulls = &figures(&trace, "--workers 4 --no-pulls").await[0];
    assert_eq!(without_pulls.pulled_rate, 0.0);
}

#[tokio::test]
async fn a_split_keeps_prompts_from_stalling_decodes() {
    let trace = conversations();
    let together = &figures(&trace, "--workers 4").await[0];
    let flags = "--workers 4 --prefill-workers 3 --disaggregation always \
                 --policy cost,round-robin,dynamo";
    for split in figures(&trace, flags).await {
        assert!(
            split.itl_mean_ms < together.itl_mean_ms,
            "{split:?} against {together:?}"
        );
    }

    let cramped = "--workers 4 --prefill-workers 2 --cache-tokens 16384 --arrival-speedup 100 \
                   --policy cost,llm-d";
    let found = figures(&trace, cramped).await;
    assert_eq!(found.len(), 2);
    assert!(found.iter().all(|policy| policy.requests == 240));
}

#[tokio::test]
async fn a_chart_compares_every_policy_and_bad_settings_are_named() {
    let trace = &conversations()[..20];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("chart.svg");
    let table = simulate(trace, &format!("--chart {}", path.display()))
        .await
        .unwrap();
    let chart = std::fs::read_to_string(path).unwrap();
    for policy in [
        "cost",
        "round-robin",
        "dynamo",
        "llm-d",
        "lmetric",
        "dynamo-1.8",
    ] {
        assert!(
            table.contains(&format!("\n{policy} ")) && chart.contains(&format!(">{policy}<")),
            "{policy}"
        );
    }
    for (flags, cause) in [
        ("--workers 0", "--workers"),
        ("--arrival-speedup nan", "--arrival-speedup"),
        (
            "--workers 2 --prefill-workers 2",
            "at least one of --workers",
        ),
        ("--cache-tokens 100", "no request of the trace fits"),
        ("--trace-block-size 64", "line 1"),
    ] {
        assert!(
            simulate(trace, flags).await.unwrap_err().contains(cause),
            "{flags}"
        );
    }
}

/// A short prompt and a long one each second. `returns` says which come back after their pause.
fn returning_after(
    pause: impl Fn(u64) -> u64,
    seconds: std::ops::Range<u64>,
    returns: [bool; 2],
) -> Vec<Value> {
    let mut trace = Vec::new();
    for second in seconds {
        for (ids, returns) in [2, 12].into_iter().zip(returns) {
            let ids = Vec::from_iter((0..ids).map(|id| (second * 100 + ids) * 100 + id));
            let at = |second| json!({"timestamp": second * 1000, "input_length": ids.len() * 512, "output_length": 1, "hash_ids": ids});
            trace.push(at(second));
            trace.extend(returns.then(|| at(second + pause(second))));
        }
    }
    trace
}

#[tokio::test]
async fn hints_beat_lru_and_lose_nothing_when_the_workload_turns_round() {
    let pause = |second| 1 + second * 7 % 40;
    let flags = "--workers 1 --block-size 256";
    let gain = async |trace: &[Value], more: &str| {
        let with_hints = figures(trace, &format!("{flags} {more}")).await[0].hit_rate;
        with_hints / figures(trace, &format!("{flags} {more} --no-hints")).await[0].hit_rate
    };
    let mut trace = returning_after(pause, 0..600, [true, false]);
    assert!(gain(&trace, "--cache-tokens 131072").await > 1.5);
    assert!(gain(&trace, "--cache-tokens=8192 --host-tokens 131072").await > 1.5);
    trace.extend(returning_after(pause, 600..1200, [false, true]));
    assert!(gain(&trace, "--cache-tokens 131072").await > 0.98);
}

#[tokio::test]
async fn lower_tiers_give_hits_and_take_their_time() {
    let with = async |tiers| {
        let flags = format!("--workers 4 --cache-tokens 16384 --arrival-speedup 0.1 {tiers}");
        figures(&conversations(), &flags).await.remove(0)
    };
    let none = with("").await;
    let host = with("--host-tokens 262144").await;
    let disk = with("--disk-tokens 262144").await;
    assert_eq!(none.lower_tier_rate, 0.0);
    assert!(
        host.hit_rate > 2.0 * none.hit_rate && host.lower_tier_rate > 0.3,
        "{host:?}"
    );
    assert!(
        disk.lower_tier_rate > 0.0 && host.ttft_mean_ms < disk.ttft_mean_ms,
        "{disk:?}"
    );
}

#[tokio::test]
async fn prefix_migration_keeps_hits_through_a_rollout_and_a_scale_down() {
    for change in ["--rollout-at 4s --startup 1s", "--scale-to 1 --scale-at 4s"] {
        let flags = format!(
            "--workers 3 --arrival-speedup 0.5 --measure-from 4s --measure-until 8s {change}"
        );
        let with = &figures(&conversations(), &flags).await[0];
        let without = &figures(&conversations(), &format!("{flags} --no-migration")).await[0];
        assert!(
            with.hit_rate > 0.99 * with.pooled_hit_rate && without.hit_rate < 0.95 * with.hit_rate,
            "{with:?} against {without:?}"
        );
    }
}
