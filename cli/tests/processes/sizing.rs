//! Latency targets, and the commands that size a fleet for them.

use baton_e2e::{baton, eventually, run};

use super::simulate::{conversations, figures, replay};
use super::*;

const TARGETS: &str = "--first-token 500ms --token-gap 30ms";

#[tokio::test]
async fn a_plan_meets_its_targets_with_no_worker_to_spare_and_its_manifests_run() {
    let trace = &conversations()[..100];
    let printed = replay("plan", trace, &format!("{TARGETS} --json"))
        .await
        .unwrap();
    let plan: Value = serde_json::from_str(&printed).unwrap();
    let workers = plan["workers"].as_u64().unwrap();
    let attainment = async |workers: u64, prefill: u64, disaggregation: &str| {
        let fleet = format!(
            "--workers {workers} --prefill-workers {prefill} --disaggregation {disaggregation}"
        );
        figures(trace, &format!("{TARGETS} {fleet}")).await[0].attainment
    };
    let planned = attainment(
        workers,
        plan["prefill_workers"].as_u64().unwrap(),
        plan["disaggregation"].as_str().unwrap(),
    );
    assert_eq!(plan["attainment"], planned.await);
    assert!(plan["attainment"].as_f64() >= Some(0.99));
    for prefill in 0..workers - 1 {
        assert!(
            attainment(workers - 1, prefill, "Always").await < 0.99,
            "{plan}"
        );
    }

    let model = TinyModel::new(1);
    let yaml = replay("plan", trace, TARGETS).await.unwrap();
    let manifests = yaml.split("---\n").skip(1).map(|document| {
        let manifest: Value = serde_yaml::from_str(document).unwrap();
        match manifest["kind"].as_str() {
            Some("WorkerPool") => merged(
                manifest,
                json!({"spec": {"model": {"path": model.as_ref()}}}),
            ),
            _ => manifest,
        }
    });
    let stack = Up::start(&Vec::from_iter(manifests)).await;
    assert_eq!(stack.workers().await.len() as u64, workers);
}

#[tokio::test]
async fn a_plan_says_which_target_cannot_be_met_and_why() {
    for (flags, cause) in [
        (
            "--first-token 10ms --token-gap 1s",
            "--first-token 10ms: alone on a worker",
        ),
        (
            "--first-token 1m --token-gap 5ms",
            "--token-gap 5ms: alone on a worker",
        ),
        (
            "--first-token 200ms --token-gap 1s --max-workers 1",
            "--first-token: at best, with 1",
        ),
        ("--first-token 2 --token-gap 1s", "such as 2s or 50ms"),
    ] {
        let error = replay("plan", &conversations(), flags).await.unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn an_autoscaled_fleet_follows_a_swing_and_a_pause() {
    let request = |number: u64, seconds: f64| json!({"timestamp": seconds * 1e3, "input_length": 8192, "output_length": 4, "hash_ids": Vec::from_iter((0..16).map(|id| number * 16 + id))});
    let trace = Vec::from_iter((0..3000).map(|number| request(number, number as f64 * 0.8)));
    let common = "--engine-speedup 0.1 --block-size 512 --first-token 5s";
    let swinging = format!("{common} --swing 4");
    let scaled = &figures(&trace, &format!("{swinging} --workers 2 --max-workers 20")).await[0];
    let fixed = &figures(
        &trace,
        &format!("{swinging} --workers {}", scaled.peak_workers),
    )
    .await[0];
    assert!(
        scaled.attainment >= 0.95 && scaled.worker_hours < 0.75 * fixed.worker_hours,
        "{scaled:?} against {fixed:?}"
    );

    let sparse = [request(0, 0.0), request(1, 3600.0)];
    let found = &figures(
        &sparse,
        &format!("{common} --workers 1 --min-workers 0 --max-workers 2"),
    )
    .await[0];
    assert!(
        found.worker_hours < 0.1 && found.ttft_mean_ms > 30_000.0,
        "{found:?}"
    );
}

/// How near it comes is measured by a benchmark.
#[tokio::test]
async fn a_calibrated_pool_gives_a_file_that_the_simulator_takes() {
    let model = TinyModel::new(1);
    let cache = json!({"blockSize": 32, "device": 1024 * TinyModel::BLOCK_BYTES});
    let stack = one_worker(
        &model,
        json!({"engine": {"kind": "Simulated"}, "kvCache": cache}),
    )
    .await;
    let calibrate = async |pool| {
        run(baton().args(["calibrate", "--url", &stack.admin_url, "--pool", pool])).await
    };
    assert!(calibrate("other").await.unwrap_err().contains("[\"w\"]"));
    let mut written: Value = serde_json::from_str(&calibrate("w").await.unwrap()).unwrap();
    assert_eq!(
        [&written["block_size"], &written["cache_tokens"]],
        [32, 16_384]
    );

    let trace = [json!({"timestamp": 0, "input_length": 1, "output_length": 2, "hash_ids": []})];
    let file = tempfile::NamedTempFile::new().unwrap();
    let flags = format!("--timing {}", file.path().display());
    std::fs::write(&file, written.to_string()).unwrap();
    let seconds = |name: &str| written["timing"][name].as_f64().unwrap();
    let gap = seconds("step_seconds")
        + seconds("decode_token_seconds")
        + seconds("context_token_seconds");
    assert!((figures(&trace, &flags).await[0].itl_mean_ms - gap * 1e3).abs() < 1e-3);

    written["timing"]["step_seconds"] = (-1).into();
    std::fs::write(&file, written.to_string()).unwrap();
    let error = replay("simulate", &trace, &flags).await.unwrap_err();
    assert!(
        error.contains("cannot use the timing file") && error.contains("-1"),
        "{error}"
    );
}

#[tokio::test]
async fn a_router_counts_the_requests_that_miss_each_target() {
    let model = TinyModel::new(1);
    for (first_token, token_gap, misses) in [
        ("0.001ms", "99m", [2.0, 0.0]),
        ("99m", "0.001ms", [0.0, 1.0]),
    ] {
        let targets = json!({"firstToken": first_token, "tokenGap": token_gap});
        let changes = json!({"engine": {"kind": "Simulated"}, "autoscaling": {"minReplicas": 0, "maxReplicas": 3}});
        let stack = Up::start(&[
            router(json!({"targets": targets})),
            pool("w", &model, changes),
        ])
        .await;
        for output_tokens in [1, 50] {
            stack.ask(TinyModel::request(1, 10, output_tokens)).await;
        }
        let count = async |target| {
            stack
                .metric(&format!(
                    "baton_target_misses_total{{model=\"m\",pool=\"w\",target=\"{target}\""
                ))
                .await
        };
        eventually("both are counted", async || {
            ([count("first_token").await, count("token_gap").await] == misses).then_some(())
        })
        .await;
        assert_eq!(stack.metric("baton_target_requests_total").await, 2.0);
    }
}
