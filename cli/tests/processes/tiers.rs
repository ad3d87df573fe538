//! The host and disk tiers, and clearing. The shared pool needs a server, and is tested in `e2e/`.

use std::fs;

use baton_e2e::hand_over::Pair;
use baton_e2e::{Damage, Reply, Signal, baton, run, signal};
use baton_protocol::BlockHash;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

/// Holds one request of the usual size, so that the next evicts it.
const SMALL_DEVICE: usize = 16 * TinyModel::BLOCK_BYTES;
/// As worker/blocks/src/transfer/format.rs describes them.
const PULL_REQUEST_BYTES: usize = 84;
const FRAME_HEADER_BYTES: usize = 32;
const KEEP_ALIVE_FRAME: u8 = 3;

fn usual(family: u64) -> Value {
    TinyModel::request(family, 196, 50)
}

fn with_disk(folder: &tempfile::TempDir) -> Value {
    json!({"kvCache": {"disk": {"size": "1Mi", "path": folder.path()}}})
}

fn disk_file(folder: &tempfile::TempDir, ending: &str) -> std::path::PathBuf {
    let mut paths = fs::read_dir(folder.path().join("baton-kv"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .find(|path| path.extension().unwrap() == ending)
        .unwrap()
}

#[tokio::test]
async fn each_complete_prompt_block_is_offloaded_once() {
    let model = TinyModel::heavy(1);
    let stack = one_worker(
        &model,
        json!({"kvCache": {"host": "1Mi", "disk": {"size": "1Mi"}}}),
    )
    .await;
    let first = stack.ask(usual(1)).await;
    assert_eq!(stack.total_at_rest(1, "offloaded_blocks").await, 12);
    stack.ask(usual(1)).await;
    assert_eq!(stack.total_at_rest(2, "offloaded_blocks").await, 12);
    assert_eq!(
        stack.workers().await[0]["cached_blocks"],
        json!({"device": 15, "host": 12, "disk": 12})
    );

    let next_turn = [first.prompt_token_ids(), first.token_ids()].concat();
    assert_eq!(
        stack
            .ask(json!({"prompt": next_turn, "max_tokens": 1}))
            .await
            .cached_tokens(),
        240
    );
    assert_eq!(
        stack.total_at_rest(3, "offloaded_blocks").await,
        15,
        "generated blocks, now that a prompt has them"
    );
}

#[tokio::test]
async fn preempted_and_chunked_requests_offload_once_too() {
    let model = TinyModel::heavy(1);
    let stack = one_worker(
        &model,
        json!({"kvCache": {"device": 60 * TinyModel::BLOCK_BYTES, "host": "1Mi"}}),
    )
    .await;
    futures::future::join_all((0..3).map(|family| stack.ask(TinyModel::request(family, 196, 700))))
        .await;
    assert_eq!(stack.total_at_rest(3, "offloaded_blocks").await, 36);
    assert_ne!(stack.total_at_rest(3, "preemptions").await, 0);
}

#[tokio::test]
async fn an_evicted_prompt_comes_back_from_each_tier_with_the_same_answer_and_only_for_its_salt() {
    let model = TinyModel::heavy(1);
    for (tier, outcome) in [
        (json!({"host": "1Mi"}), "reused_host"),
        (json!({"disk": {"size": "1Mi"}}), "reused_disk"),
    ] {
        let stack = one_worker(
            &model,
            json!({"kvCache": merged(json!({"device": SMALL_DEVICE}), tier)}),
        )
        .await;
        let first = stack.ask(usual(1)).await;
        stack.at_rest(1).await;
        assert_eq!(
            stack
                .ask(merged(usual(1), json!({"cache_salt": "other"})))
                .await
                .cached_tokens(),
            0
        );
        let again = stack.ask(usual(1)).await;
        assert_eq!(again.token_ids(), first.token_ids());
        assert_eq!(again.cached_tokens(), 192);
        assert_eq!(stack.explain(&again).await["tokens"][outcome], 192);
        assert_eq!(
            stack.total_at_rest(3, "prefilled_tokens").await,
            2 * 196 + 4
        );
    }
}

#[tokio::test]
async fn a_peer_pulls_what_another_holds_only_below_its_device() {
    let model = TinyModel::heavy(1);
    let fleet = baton_e2e::Fleet::default();
    let workers = fleet
        .workers(&pool("w", &model, json!({"kvCache": {"host": "64Mi"}})), 2)
        .await;
    let holder = &workers[0];
    let idle = &workers[1];
    let (_router, alone) = fleet.router(json!({}), &[holder.address]).await;
    // Before there is a prefix, which the idle worker would otherwise pull as it joins.
    let (_router, api) = fleet
        .router(json!({}), &[holder.address, idle.address])
        .await;
    let first = alone.ask(TinyModel::request(1, 2001, 1)).await;
    alone.at_rest(1).await;
    alone.clear("?tier=device").await;

    let while_busy = async {
        api.worker_when("w0", |worker| worker["waiting"].as_u64() > Some(2))
            .await;
        api.ask(TinyModel::request(1, 2001, 1)).await
    };
    let long_prompts = (2..10).map(|family| alone.ask(TinyModel::request(family, 8000, 1)));
    let pulled = tokio::select! {
        reply = while_busy => reply,
        _ = futures::future::join_all(long_prompts) => panic!("the long prompts ended first"),
    };
    assert_eq!(pulled.worker(), "w1");
    assert_eq!(pulled.token_ids(), first.token_ids());
    let explanation = api.explain(&pulled).await;
    assert_eq!(explanation["tokens"]["reused_peer"], 2000, "{explanation}");
}

#[tokio::test]
async fn disk_blocks_survive_a_kill_and_serve_only_the_same_weights() {
    let model = TinyModel::heavy(1);
    let folder = tempfile::tempdir().unwrap();
    let stack = one_worker(&model, with_disk(&folder)).await;
    let first = stack.ask(usual(1)).await;
    stack.at_rest(1).await;
    assert_eq!(
        stack.kill_and_await("w-0").await["cached_blocks"],
        json!({"device": 0, "host": 0, "disk": 12})
    );
    let again = stack.ask(usual(1)).await;
    assert_eq!(again.token_ids(), first.token_ids());
    assert_eq!(again.cached_tokens(), 192);
    assert_eq!(stack.total_at_rest(1, "offloaded_blocks").await, 0);

    stack.stop().await;
    let other = one_worker(&TinyModel::heavy(2), with_disk(&folder)).await;
    assert_eq!(other.ask(usual(1)).await.cached_tokens(), 0);
    assert_eq!(
        one_worker(&model, with_disk(&folder))
            .await
            .ask(usual(1))
            .await
            .cached_tokens(),
        192
    );
}

#[tokio::test]
async fn a_damaged_disk_block_is_rejected_computed_and_stored_again() {
    for damage in Damage::ALL {
        let model = TinyModel::heavy(1);
        let folder = tempfile::tempdir().unwrap();
        let stack = one_worker(&model, with_disk(&folder)).await;
        let expected = stack.ask(usual(1)).await.token_ids();
        stack.at_rest(1).await;
        let path = disk_file(&folder, "blocks");
        let mut blocks: Vec<_> = fs::read(&path)
            .unwrap()
            .chunks(TinyModel::BLOCK_BYTES)
            .map(Vec::from)
            .collect();
        damage.apply(&mut blocks, 10);
        fs::write(path, blocks.concat()).unwrap();

        for (requests, cached_tokens) in [(2, 160), (3, 192)] {
            stack.clear("?tier=device").await;
            let reply = stack.ask(usual(1)).await;
            assert_eq!(reply.token_ids(), expected, "{damage:?}");
            assert_eq!(reply.cached_tokens(), cached_tokens, "{damage:?}");
            stack.at_rest(requests).await;
        }
        assert_ne!(
            stack.total_at_rest(3, "rejected_blocks").await,
            0,
            "{damage:?}"
        );
    }
}

#[tokio::test]
async fn one_request_mends_a_prefix_that_is_damaged_throughout() {
    let model = TinyModel::heavy(1);
    let folder = tempfile::tempdir().unwrap();
    let stack = one_worker(&model, with_disk(&folder)).await;
    let expected = stack.ask(usual(1)).await.token_ids();
    stack.at_rest(1).await;
    let zeros = vec![0; 12 * TinyModel::BLOCK_BYTES];
    fs::write(disk_file(&folder, "blocks"), zeros).unwrap();

    for (requests, cached_tokens) in [(2, 0), (3, 192)] {
        stack.clear("?tier=device").await;
        let reply = stack.ask(usual(1)).await;
        assert_eq!(reply.token_ids(), expected);
        assert_eq!(reply.cached_tokens(), cached_tokens);
        stack.at_rest(requests).await;
    }
}

#[tokio::test]
async fn a_kill_during_writes_leaves_only_whole_blocks() {
    let model = TinyModel::heavy(1);
    let folder = tempfile::tempdir().unwrap();
    // It is full after one prompt, so that the kills meet slots that are being written over.
    let stack = one_worker(
        &model,
        merged(
            with_disk(&folder),
            json!({"kvCache": {"disk": {"size": "300Ki"}}}),
        ),
    )
    .await;
    let uncached = one_worker(&model, json!({})).await;
    stack.ask(TinyModel::request(99, 1200, 1)).await;
    for family in 0..4 {
        let request = TinyModel::request(family, 1200, 5);
        let index = disk_file(&folder, "index");
        let pid = stack.at_rest(1).await[0]["pid"].as_u64().unwrap();
        let before = fs::read(&index).unwrap();
        let killer = tokio::task::spawn_blocking(move || {
            let started = std::time::Instant::now();
            while fs::read(&index).unwrap() == before && started.elapsed() < baton_e2e::PATIENCE {}
            signal(pid, Signal::KILL);
        });
        stack.try_ask(request.clone()).await;
        killer.await.unwrap();
        stack
            .worker_when("w-0", |worker| {
                worker["pid"] != pid && worker["state"] == "Ready"
            })
            .await;
        assert_eq!(
            stack.ask(request.clone()).await.token_ids(),
            uncached.ask(request).await.token_ids()
        );
        assert_eq!(
            stack.total_at_rest(1, "rejected_blocks").await,
            0,
            "an incomplete block was visible"
        );
    }
}

#[tokio::test]
async fn a_block_damaged_on_the_wire_is_rejected_and_computed() {
    let model = TinyModel::new(1);
    let alone = one_worker(&model, json!({}))
        .await
        .ask(TinyModel::request(1, 64, 20))
        .await;
    let prompt = alone.prompt_token_ids();
    let pair = Pair::start(model.as_ref()).await;
    let (_router, api) = pair.fleet.router(json!({}), &[pair.decode.address]).await;
    for (rejected, damage) in (1..).zip(Damage::ALL) {
        let relay = async |mut decode: tokio::net::TcpStream,
                           mut prefill: tokio::net::TcpStream| {
            let mut request = [0; PULL_REQUEST_BYTES + 4 * size_of::<BlockHash>()];
            decode.read_exact(&mut request).await.unwrap();
            prefill.write_all(&request).await.unwrap();
            let mut headers = Vec::new();
            let mut blocks = Vec::new();
            while blocks.len() < 4 {
                let mut header = [0; FRAME_HEADER_BYTES];
                let mut block = vec![0; TinyModel::BLOCK_BYTES];
                prefill.read_exact(&mut header).await.unwrap();
                if !header.starts_with(&[KEEP_ALIVE_FRAME]) {
                    prefill.read_exact(&mut block).await.unwrap();
                    headers.push(header);
                    blocks.push(block);
                }
            }
            damage.apply(&mut blocks, 2);
            let frames = headers
                .iter()
                .zip(&blocks)
                .flat_map(|(header, block)| [&header[..], block]);
            let _ = decode.write_all(&frames.collect::<Vec<_>>().concat()).await;
        };
        assert_eq!(
            pair.answer(&prompt, 20, relay).await,
            alone.token_ids(),
            "{damage:?}"
        );
        api.worker_when("w0", |worker| {
            worker["totals"]["rejected_blocks"] == rejected
        })
        .await;
    }
}

#[tokio::test]
async fn a_pull_after_its_lease_has_expired_never_gets_another_requests_blocks() {
    let model = TinyModel::new(1);
    let alone = one_worker(&model, json!({}))
        .await
        .ask(TinyModel::request(1, 70, 20))
        .await;
    let mut pair = Pair::with(
        model.as_ref(),
        json!({"kvCache": {"device": 6 * TinyModel::BLOCK_BYTES}}),
    )
    .await;
    // It must outlast the decode worker's question whether the prefill has started.
    pair.lease_millis = 2000;
    let late = async |mut decode, mut prefill| {
        // The prefill worker has room for this one only once the lease has expired, and writes over
        // its blocks.
        pair.prefill_alone(&[7; 80]).await;
        let _ = tokio::io::copy_bidirectional(&mut decode, &mut prefill).await;
    };
    assert_eq!(
        pair.answer(&alone.prompt_token_ids(), 20, late).await,
        alone.token_ids()
    );
}

#[tokio::test]
async fn clearing_follows_its_filters_and_shows_in_the_index_at_once() {
    let model = TinyModel::heavy(1);
    let tiered = |name, model_name| {
        pool(
            name,
            &model,
            json!({
                "model": {"name": model_name},
                "kvCache": {"host": "1Mi", "disk": {"size": "1Mi"}},
            }),
        )
    };
    let stack = Up::start(&[
        router(json!({})),
        tiered("a", "m"),
        tiered("b", "org/other"),
    ])
    .await;
    stack.ask(usual(1)).await;
    stack
        .ask(merged(usual(1), json!({"model": "org/other"})))
        .await;
    stack.at_rest(2).await;
    let cached = async || {
        let counts = |worker: &Value| {
            ["device", "host", "disk"].map(|tier| worker["cached_blocks"][tier].as_u64().unwrap())
        };
        stack.workers().await.iter().map(counts).collect::<Vec<_>>()
    };
    for (query, status, cause) in [
        ("?teir=host", 400, "`teir`"),
        ("?tier=gpu", 400, "\"gpu\""),
        ("?pool=c", 404, "no pool \"c\""),
    ] {
        let reply = stack.clear(query).await;
        assert!(
            reply.status == status && reply.error().contains(cause),
            "{}",
            reply.raw
        );
    }
    assert_eq!(cached().await, [[15, 12, 12]; 2]);

    let reply = stack.clear("?pool=a&tier=device,disk").await;
    assert_eq!(
        reply.parts[0],
        json!({"workers": [{"id": "a-0", "pool": "a", "cleared": true, "error": null}]})
    );
    assert_eq!(cached().await, [[0, 12, 0], [15, 12, 12]]);
    let command = async |words: &str| {
        run(baton()
            .args(words.split(' '))
            .args(["--url", &stack.admin_url]))
        .await
        .unwrap()
    };
    assert_eq!(
        command("clear --model org/other --tier host").await,
        "WORKER   POOL   RESULT\nb-0      b      cleared\n"
    );
    assert_eq!(cached().await, [[0, 12, 0], [15, 0, 12]]);
    let status = command("status").await;
    assert!(
        status.contains("org/other   1/1") && status.contains("12/256 5%"),
        "{status}"
    );
    command("clear").await;
    assert_eq!(cached().await, [[0; 3]; 2]);
    assert_eq!(stack.ask(usual(1)).await.cached_tokens(), 0);
}

#[tokio::test]
async fn requests_under_way_at_a_clear_finish_correctly_and_leave_nothing() {
    let model = TinyModel::heavy(1);
    let stack = split(
        &model,
        json!({"kvCache": {"host": "4Mi", "disk": {"size": "4Mi"}}}),
    )
    .await;
    let decoding = streamed(TinyModel::request(1, 100, 1500));
    let prefilling = TinyModel::request(2, 6000, 5);
    let stream = stack.begin(decoding.clone()).await;
    let clear_midway = async {
        stack
            .worker_when("prefill-0", |worker| {
                worker["cached_blocks"]["device"].as_u64() > Some(6)
            })
            .await;
        assert_eq!(stack.clear("").await.status, 200);
    };
    let (prefilled, ()) = tokio::join!(stack.ask(prefilling.clone()), clear_midway);
    let decoded = Reply::read(stream).await;
    for worker in stack.at_rest(4).await {
        assert_eq!(
            worker["cached_blocks"],
            json!({"device": 0, "host": 0, "disk": 0})
        );
    }
    for (request, disturbed) in [(decoding, decoded), (prefilling, prefilled)] {
        let again = stack.ask(request).await;
        assert_eq!(again.token_ids(), disturbed.token_ids());
        assert_eq!(again.cached_tokens(), 0);
    }
}

#[tokio::test]
async fn a_worker_that_cannot_be_cleared_is_named() {
    let model = TinyModel::new(1);
    let stack = one_worker(&model, json!({"replicas": 2})).await;
    let frozen = stack.workers().await[1]["pid"].as_u64().unwrap();
    signal(frozen, Signal::STOP);
    let reply = stack.clear("").await;
    let error = run(baton().args(["clear", "--url", &stack.admin_url])).await;
    signal(frozen, Signal::CONT);
    assert!(
        reply.status == 502 && reply.error().starts_with("Could not clear w-1 ("),
        "{}",
        reply.raw
    );
    assert_eq!(
        [0, 1].map(|worker| reply.parts[0]["workers"][worker]["cleared"] == true),
        [true, false]
    );
    assert!(error.unwrap_err().contains("w-1"));
}
