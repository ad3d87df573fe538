//! `baton simulate`. Its clock is virtual, so its times are results, not measurements of this machine.

use baton_e2e::{baton, run};

use super::*;

/// Conversations that share a system prompt, and grow by a turn at a time.
fn conversations() -> Vec<Value> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut histories = vec![vec![0]; 40];
    let request = |number: u64| {
        let history = &mut histories[random.usize(..40)];
        history.extend((0..random.u64(1..4)).map(|part| number * 4 + part + 1));
        json!({"timestamp": number * 25, "input_length": history.len() * 512, "output_length": 20, "hash_ids": history})
    };
    (0..240).map(request).collect()
}

async fn simulate(trace: &[Value], flags: &str) -> Result<String, String> {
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
        .args(["simulate", "--trace"])
        .arg(file.path())
        .args(flags.split_whitespace()))
    .await
}

async fn figures<const N: usize>(trace: &[Value], flags: &str, names: [&str; N]) -> Vec<[f64; N]> {
    let printed = simulate(trace, &format!("--json {flags}")).await.unwrap();
    let lines = printed
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines
        .map(|line| names.map(|name| line[name].as_f64().unwrap()))
        .collect()
}

#[tokio::test]
async fn two_requests_give_the_figures_of_the_timing_model() {
    let request =
        |at| json!({"timestamp": at, "input_length": 1000, "output_length": 2, "hash_ids": [1, 2]});
    let names = [
        "requests",
        "hit_rate",
        "ttft_mean_ms",
        "ttft_p99_ms",
        "itl_mean_ms",
    ];
    let found = figures(&[request(0), request(1000)], "--workers 1", names).await[0];
    let step_ms = |tokens: f64, context: f64| 9.0 + tokens / 46.0 + context * 20e-6;
    let (cold, warm) = (step_ms(1000.0, 0.0), step_ms(40.0, 0.0));
    let expected = [
        2.0,
        960.0 / 2000.0,
        (cold + warm) / 2.0,
        cold,
        step_ms(1.0, 1000.0),
    ];
    assert!(
        found
            .iter()
            .zip(expected)
            .all(|(found, expected)| (found - expected).abs() < 1e-4),
        "{found:?}"
    );
}

#[tokio::test]
async fn cost_nears_the_pooled_cache_and_a_replay_repeats_exactly() {
    let (trace, names) = (
        conversations(),
        ["hit_rate", "pulled_rate", "pooled_hit_rate", "ttft_mean_ms"],
    );
    let flags = "--workers 4 --cache-tokens 131072 --policy cost,round-robin,dynamo,llm-d,lmetric";
    let all = figures(&trace, flags, names).await;
    assert_eq!(figures(&trace, flags, names).await, all);
    let ([hits, pulled, pooled, ttft], [blind_hits, blind_pulled, _, blind_ttft]) =
        (all[0], all[1]);
    assert!(
        hits > 0.9 * pooled && blind_hits < 0.7 * pooled && ttft < blind_ttft,
        "{all:?}"
    );
    assert!(pulled > 0.0 && blind_pulled == 0.0);
    assert_eq!(
        figures(&trace, "--workers 4 --no-pulls", ["pulled_rate"]).await,
        [[0.0]]
    );
}

#[tokio::test]
async fn a_split_keeps_prompts_from_stalling_decodes() {
    let trace = conversations();
    let itl = async |flags| {
        figures(&trace, &format!("--workers 4 {flags}"), ["itl_mean_ms"])
            .await
            .concat()
    };
    let together = itl("").await[0];
    let split =
        itl("--prefill-workers 3 --disaggregation always --policy cost,round-robin,dynamo").await;
    assert!(
        split.iter().all(|itl| *itl < together),
        "{split:?} against {together}"
    );
    let cramped = "--workers 4 --prefill-workers 2 --cache-tokens 16384 --arrival-speedup 100 --policy cost,llm-d";
    assert_eq!(figures(&trace, cramped, ["requests"]).await, [[240.0]; 2]);
}

#[tokio::test]
async fn a_chart_compares_every_policy_and_bad_settings_are_named() {
    let (trace, folder) = (&conversations()[..20], tempfile::tempdir().unwrap());
    let path = folder.path().join("chart.svg");
    let table = simulate(trace, &format!("--chart {}", path.display()))
        .await
        .unwrap();
    let chart = std::fs::read_to_string(path).unwrap();
    for policy in ["cost", "round-robin", "dynamo", "llm-d", "lmetric"] {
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
