//! The frames in `captures/` were recorded from vLLM 0.35.0, serving SmolLM2-135M-Instruct on a CPU.

use std::sync::Arc;

use baton_blocks::Change;
use baton_protocol::BlockHash;
use hashbrown::HashSet;
use rmpv::Value;
use zeromq::{PubSocket, RouterSocket};

use super::decode::{Event, Stored};
use super::*;

const ROOT: BlockHash = BlockHash([1; 16]);

struct Step {
    prompt: Vec<u32>,
    payloads: Vec<Vec<u8>>,
}

fn capture(text: &str) -> Vec<Step> {
    let bytes = |hex: &str| {
        (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
            .collect()
    };
    let step = |line| {
        let step: serde_json::Value = serde_json::from_str(line).unwrap();
        let payloads = step["payloads"]
            .as_array()
            .unwrap()
            .iter()
            .map(|hex| bytes(hex.as_str().unwrap()))
            .collect();
        Step {
            prompt: serde_json::from_value(step["prompt"].clone()).unwrap(),
            payloads,
        }
    };
    text.lines().map(step).collect()
}

fn plain() -> Vec<Step> {
    capture(include_str!("../captures/events.jsonl"))
}

/// With what its listener has been told, which must never be told twice.
fn mirror() -> (Mirror, Arc<Mutex<HashSet<BlockHash>>>) {
    let told = Arc::<Mutex<HashSet<_>>>::default();
    let heard = told.clone();
    let listener = move |change| match change {
        Change::Stored(hash) => assert!(heard.lock().insert(hash)),
        Change::Removed(hash) => assert!(heard.lock().remove(&hash)),
    };
    (Mirror::new(Vec::new(), ROOT, listener), told)
}

fn play(mirror: &mut Mirror, step: &Step) {
    step.payloads
        .iter()
        .flat_map(|payload| decode::batch(payload).unwrap())
        .for_each(|event| mirror.apply(event));
}

fn held(mirror: &Mirror, step: &Step) -> usize {
    mirror.count_prefix(&ROOT.chain(&step.prompt, 16))
}

#[test]
fn real_events_give_the_names_that_a_router_computes() {
    let (steps, (mut mirror, told)) = (plain(), mirror());
    let mut counts = Vec::new();
    for step in &steps[..5] {
        play(&mut mirror, step);
        counts.push((held(&mirror, step), told.lock().len()));
    }
    // A cold prompt, its repeat, a fork, a second copy of a block, and a salt that is not ours.
    assert_eq!(counts, [(3, 3), (3, 3), (4, 5), (3, 5), (3, 5)]);
    steps[5..].iter().for_each(|step| play(&mut mirror, step));
    let after_the_reset = (held(&mirror, steps.last().unwrap()), told.lock().len());
    assert_eq!(
        after_the_reset,
        (2, 11),
        "only the last request's prompt, and the nine blocks that it generated"
    );
}

#[test]
fn a_block_stored_twice_stays_until_it_is_removed_twice() {
    let (steps, (mut mirror, _)) = (plain(), mirror());
    steps[..4].iter().for_each(|step| play(&mut mirror, step));
    let [Event::Stored(twice)] = &decode::batch(&steps[3].payloads[0]).unwrap()[..] else {
        panic!("not one store")
    };
    for expected in [3, 2] {
        mirror.apply(Event::Removed {
            hashes: twice.hashes.clone(),
            group: Some(0),
        });
        assert_eq!(held(&mirror, &steps[0]), expected);
    }
}

#[test]
fn a_hybrid_model_with_byte_hashes_is_indexed_by_its_attention_group() {
    let (steps, (mut mirror, told)) = (capture(include_str!("../captures/hybrid.jsonl")), mirror());
    play(&mut mirror, &steps[0]);
    let groups: Vec<_> = mirror
        .groups
        .iter()
        .map(|group| (group.kind.as_str(), group.block_size, group.window))
        .collect();
    assert_eq!(
        groups,
        [
            ("sliding_window", 16, Some(32)),
            ("full_attention", 16, None)
        ]
    );
    let Event::Stored(window) = decode::batch(&steps[0].payloads[0]).unwrap().remove(0) else {
        panic!("no store")
    };
    mirror.apply(Event::Removed {
        hashes: window.hashes,
        group: window.group,
    });
    assert_eq!((held(&mirror, &steps[0]), told.lock().len()), (9, 9));
}

fn stored(hash: u128, block_size: usize, kind: &str, salt: Option<String>) -> Event {
    let (group, kind) = (Some(usize::from(kind != "mamba")), Some(kind.to_owned()));
    Event::Stored(Stored {
        hashes: vec![hash],
        tokens: vec![7; block_size],
        block_size,
        salt,
        group,
        kind,
        ..Stored::default()
    })
}

#[test]
fn mla_beside_mamba_is_indexed_by_its_whole_blocks() {
    let (mut mirror, told) = mirror();
    for (hash, size, kind) in [
        (1, 16, "mamba"),
        (2, 16, "mla_attention"),
        (3, 64, "mla_attention"),
        (4, 16, "mla_attention"),
    ] {
        mirror.apply(stored(hash, size, kind, None));
    }
    assert_eq!(*told.lock(), HashSet::from([ROOT.child(&[7; 64])]));
}

#[test]
fn a_salt_names_its_scope_and_starting_over_disowns_earlier_requests() {
    let ((mut mirror, told), scoped) = (mirror(), BlockHash([2; 16]));
    let before = [ROOT, scoped].map(|root| mirror.salt(root));
    mirror.apply(stored(1, 4, "full_attention", before[1].clone()));
    assert_eq!(*told.lock(), HashSet::from([scoped.child(&[7; 4])]));
    mirror.start_over();
    (2..)
        .zip(before)
        .for_each(|(hash, salt)| mirror.apply(stored(hash, 4, "full_attention", salt)));
    assert!(told.lock().is_empty());
    mirror.apply(stored(4, 4, "full_attention", mirror.salt(ROOT)));
    assert_eq!(*told.lock(), HashSet::from([ROOT.child(&[7; 4])]));
}

fn encode(events: Vec<Value>) -> Vec<u8> {
    let mut payload = Vec::new();
    rmpv::encode::write_value(&mut payload, &Value::Array(vec![0.5.into(), events.into()]))
        .unwrap();
    payload
}

#[test]
fn the_array_form_reads_as_the_map_form_does() {
    let stored = "type block_hashes parent_block_hash token_ids block_size lora_id medium lora_name extra_keys group_idx \
                  kv_cache_spec_kind kv_cache_spec_sliding_window a_later_field";
    for payload in plain().iter().flat_map(|step| &step.payloads) {
        let batch = rmpv::decode::read_value(&mut &payload[..]).unwrap();
        let as_array = |event: &Value| {
            let fields = if event["type"].as_str() == Some("BlockStored") {
                stored
            } else {
                "type block_hashes medium group_idx"
            };
            Value::Array(
                fields
                    .split_whitespace()
                    .map(|field| event[field].clone())
                    .collect(),
            )
        };
        let mut events: Vec<_> = batch[1].as_array().unwrap().iter().map(as_array).collect();
        events.push(Value::Array(vec!["ALaterType".into()]));
        events.push(Value::Array(vec![
            "BlockRemoved".into(),
            Value::Array(vec![1.into()]),
            "CPU".into(),
        ]));
        assert_eq!(
            decode::batch(&encode(events)).unwrap(),
            decode::batch(payload).unwrap()
        );
    }
    let oldest = vec![
        "BlockStored".into(),
        Value::Array(vec![(-5).into()]),
        Value::Nil,
        Value::Array(vec![7.into()]),
        1.into(),
    ];
    let (mut mirror, told) = mirror();
    play(
        &mut mirror,
        &Step {
            prompt: Vec::new(),
            payloads: vec![encode(vec![Value::Array(oldest)])],
        },
    );
    assert_eq!(*told.lock(), HashSet::from([ROOT.child(&[7])]));
}

#[test]
fn damaged_payloads_never_panic_or_break_the_accounts() {
    let payloads: Vec<_> = plain()
        .into_iter()
        .flat_map(|step| step.payloads)
        .filter(|payload| payload.len() < 999)
        .collect();
    let (mut random, (mut mirror, _)) = (fastrand::Rng::with_seed(1), mirror());
    let mut refused = 0;
    for _ in 0..5000 {
        let mut payload = random.choice(&payloads).unwrap().clone();
        for _ in 0..random.u8(..4) {
            let place = random.usize(..payload.len());
            if random.u8(..9) == 0 {
                payload.truncate(place + 1)
            } else {
                payload[place] = random.u8(..)
            }
        }
        match decode::batch(&payload) {
            Ok(events) => events.into_iter().for_each(|event| mirror.apply(event)),
            Err(_) => refused += 1,
        }
    }
    assert!((500..4500).contains(&refused), "{refused} were refused");
    assert!(
        decode::batch(&[0x91; 100_000]).is_err()
            && decode::batch(&[0xdd, 0xff, 0xff, 0xff, 0xff]).is_err()
    );
}

/// Publishes only the batch that forks from the first, and replays those from `oldest` on.
async fn after_a_gap(oldest: usize, has_topic: bool) -> (usize, Option<String>) {
    let (folder, steps) = (tempfile::tempdir().unwrap(), plain());
    let [endpoint, replay_endpoint] =
        ["events", "replay"].map(|name| format!("ipc://{}/{name}", folder.path().display()));
    let (mut publisher, mut replayer) = (PubSocket::new(), RouterSocket::new());
    publisher.bind(&endpoint).await.unwrap();
    replayer.bind(&replay_endpoint).await.unwrap();
    let payloads = [&steps[0].payloads[0], &steps[2].payloads[0]];
    let message = |before: &[&[u8]], sequence: u64, payload: &[u8]| {
        let frames = before
            .iter()
            .map(|frame| frame.to_vec())
            .chain([sequence.to_be_bytes().to_vec(), payload.to_vec()]);
        ZmqMessage::try_from(
            frames
                .map(Into::into)
                .collect::<std::collections::VecDeque<_>>(),
        )
        .unwrap()
    };
    let mirror = Mutex::new(mirror().0);
    let serve = async {
        // A message to a subscriber that has yet to connect is lost, and then the quiet spell brings the replay.
        tokio::time::sleep(Duration::from_millis(100)).await;
        publisher
            .send(message(&[b""], 1, payloads[1]))
            .await
            .unwrap();
        let request = replayer.recv().await.unwrap().into_vec();
        assert_eq!(request[2][..], [0; 8]);
        let envelope = &[&request[0][..], b"", b"topic"][..2 + usize::from(has_topic)];
        for (sequence, payload) in (0..).zip(payloads).skip(oldest) {
            replayer
                .send(message(envelope, sequence, payload))
                .await
                .unwrap();
        }
        replayer
            .send(message(envelope, END_OF_REPLAY, b""))
            .await
            .unwrap();
        while mirror.lock().stored_events < (2 - oldest) as u64 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::select! {
        never = Follower { mirror: &mirror, endpoint, replay_endpoint, next: 0 }.run() => match never {},
        served = timeout(Duration::from_secs(60), serve) => served.unwrap(),
    }
    let mirror = mirror.lock();
    (held(&mirror, &steps[2]), mirror.salt(ROOT))
}

#[tokio::test]
async fn a_gap_is_replayed_or_else_the_cache_starts_over() {
    assert_eq!(
        [after_a_gap(0, true).await, after_a_gap(0, false).await],
        [(4, None), (4, None)]
    );
    assert!(matches!(after_a_gap(1, true).await, (0, Some(_))));
}
