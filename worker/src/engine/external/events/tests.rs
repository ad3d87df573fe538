//! The frames in `captures/` are from vLLM 0.35.0, serving SmolLM2-135M-Instruct on a CPU.

use std::sync::Arc;
use std::time::Duration;

use baton_blocks::Change;
use baton_protocol::BlockHash;
use hashbrown::HashSet;
use parking_lot::Mutex;
use rmpv::Value;
use zeromq::{PubSocket, RouterSocket, Socket, SocketRecv, SocketSend, ZmqMessage};

use super::decode::{self, Event, Stored};
use super::follower::{END_OF_REPLAY, Endpoints, follow};
use super::mirror::Mirror;

const ROOT: BlockHash = BlockHash([1; 16]);

/// One request, and the batches of events that followed it.
struct Step {
    prompt: Vec<u32>,
    payloads: Vec<Vec<u8>>,
}

fn read_capture(text: &str) -> Vec<Step> {
    #[derive(serde::Deserialize)]
    struct Line {
        prompt: Vec<u32>,
        payloads: Vec<String>,
    }
    let read_step = |line| {
        let line: Line = serde_json::from_str(line).unwrap();
        let payloads = line.payloads.iter().map(|hex| from_hex(hex)).collect();
        Step {
            prompt: line.prompt,
            payloads,
        }
    };
    text.lines().map(read_step).collect()
}

fn from_hex(hex: &str) -> Vec<u8> {
    let starts = (0..hex.len()).step_by(2);
    starts
        .map(|start| u8::from_str_radix(&hex[start..start + 2], 16).unwrap())
        .collect()
}

fn plain_capture() -> Vec<Step> {
    read_capture(include_str!("captures/events.jsonl"))
}

/// A mirror, and the blocks that it has announced. No change may be announced twice.
struct Observed {
    mirror: Mirror,
    announced: Arc<Mutex<HashSet<BlockHash>>>,
}

impl Observed {
    fn new() -> Self {
        let announced = Arc::<Mutex<HashSet<_>>>::default();
        let shared = announced.clone();
        let listener = move |change| match change {
            Change::Stored(hash) => assert!(shared.lock().insert(hash)),
            Change::Removed(hash) => assert!(shared.lock().remove(&hash)),
        };
        Self {
            mirror: Mirror::new(Vec::new(), ROOT, listener),
            announced,
        }
    }

    fn play(&mut self, steps: &[Step]) {
        for payload in steps.iter().flat_map(|step| &step.payloads) {
            self.play_batch(payload).unwrap();
        }
    }

    fn play_batch(&mut self, payload: &[u8]) -> anyhow::Result<()> {
        for event in decode::batch(payload)? {
            self.mirror.apply(event);
        }
        Ok(())
    }

    fn announced(&self) -> Vec<BlockHash> {
        self.announced.lock().iter().copied().collect()
    }
}

fn cached_blocks(mirror: &Mirror, step: &Step) -> usize {
    mirror.count_prefix(&ROOT.chain(&step.prompt, 16)).0
}

fn first_stored(step: &Step) -> Stored {
    match decode::batch(&step.payloads[0]).unwrap().remove(0) {
        Event::Stored(stored) => stored,
        other => panic!("{other:?} stores nothing"),
    }
}

#[test]
fn real_events_give_the_names_that_a_router_computes() {
    let steps = plain_capture();
    let mut observed = Observed::new();
    let mut cached = Vec::new();
    let mut announced = Vec::new();
    // A cold prompt, its repeat, a fork, a second copy of a block, and a salt that is not ours.
    for step in &steps[..5] {
        observed.play(std::slice::from_ref(step));
        cached.push(cached_blocks(&observed.mirror, step));
        announced.push(observed.announced().len());
    }
    assert_eq!(cached, [3, 3, 4, 3, 3]);
    assert_eq!(announced, [3, 3, 5, 5, 5]);

    // After a reset, only the last request's prompt and its nine generated blocks are left.
    observed.play(&steps[5..]);
    assert_eq!(cached_blocks(&observed.mirror, steps.last().unwrap()), 2);
    assert_eq!(observed.announced().len(), 11);
}

#[test]
fn a_block_stored_twice_stays_until_it_is_removed_twice() {
    let steps = plain_capture();
    let mut observed = Observed::new();
    observed.play(&steps[..4]);
    let removal = Event::Removed {
        hashes: first_stored(&steps[3]).hashes,
        group: Some(0),
    };
    for expected in [3, 2] {
        observed.mirror.apply(removal.clone());
        assert_eq!(cached_blocks(&observed.mirror, &steps[0]), expected);
    }
}

#[test]
fn a_hybrid_model_with_byte_hashes_is_indexed_by_its_attention_group() {
    let steps = read_capture(include_str!("captures/hybrid.jsonl"));
    let mut observed = Observed::new();
    observed.play(&steps[..1]);
    let group = |kind: &str, window| baton_protocol::wire::CacheGroup {
        kind: kind.into(),
        block_size: 16,
        window,
    };
    let expected = [
        group("sliding_window", Some(32)),
        group("full_attention", None),
    ];
    assert_eq!(observed.mirror.groups(), expected);

    let window = first_stored(&steps[0]);
    observed.mirror.apply(Event::Removed {
        hashes: window.hashes,
        group: window.group,
    });
    assert_eq!(cached_blocks(&observed.mirror, &steps[0]), 9);
    assert_eq!(observed.announced().len(), 9);
}

/// One block of sevens.
fn stored(hash: u128, block_size: usize, kind: &str, salt: Option<String>) -> Event {
    Event::Stored(Stored {
        hashes: vec![hash],
        tokens: vec![7; block_size],
        block_size,
        salt,
        group: Some(if kind == "mamba" { 0 } else { 1 }),
        kind: Some(kind.to_owned()),
        ..Stored::default()
    })
}

#[test]
fn mla_beside_mamba_is_indexed_by_its_whole_blocks() {
    let mut observed = Observed::new();
    observed.mirror.apply(stored(1, 16, "mamba", None));
    observed.mirror.apply(stored(2, 16, "mla_attention", None));
    observed.mirror.apply(stored(3, 64, "mla_attention", None));
    observed.mirror.apply(stored(4, 16, "mla_attention", None));
    assert_eq!(observed.announced(), [ROOT.child(&[7; 64])]);
}

#[test]
fn a_salt_names_its_scope_and_starting_over_disowns_earlier_requests() {
    let mut observed = Observed::new();
    let scoped_root = BlockHash([2; 16]);
    let plain_salt = observed.mirror.salt(ROOT);
    let scoped_salt = observed.mirror.salt(scoped_root);
    observed
        .mirror
        .apply(stored(1, 4, "full_attention", scoped_salt.clone()));
    assert_eq!(observed.announced(), [scoped_root.child(&[7; 4])]);

    observed.mirror.start_over();
    observed
        .mirror
        .apply(stored(2, 4, "full_attention", plain_salt));
    observed
        .mirror
        .apply(stored(3, 4, "full_attention", scoped_salt));
    assert_eq!(observed.announced(), []);

    let new_salt = observed.mirror.salt(ROOT);
    observed
        .mirror
        .apply(stored(4, 4, "full_attention", new_salt));
    assert_eq!(observed.announced(), [ROOT.child(&[7; 4])]);
}

fn encode(events: Vec<Value>) -> Vec<u8> {
    let timestamp = Value::from(0.5);
    let mut payload = Vec::new();
    rmpv::encode::write_value(&mut payload, &Value::Array(vec![timestamp, events.into()])).unwrap();
    payload
}

fn to_array_form(event: &Value) -> Value {
    let fields = if event["type"].as_str() == Some("BlockStored") {
        "type block_hashes parent_block_hash token_ids block_size lora_id medium lora_name \
         extra_keys group_idx kv_cache_spec_kind kv_cache_spec_sliding_window a_later_field"
    } else {
        "type block_hashes medium group_idx"
    };
    fields
        .split_whitespace()
        .map(|field| event[field].clone())
        .collect()
}

#[test]
fn the_array_form_reads_as_the_map_form_does() {
    let unknown = Value::Array(vec!["ALaterType".into()]);
    let hashes = Value::Array(vec![1.into()]);
    let off_the_device = Value::Array(vec!["BlockRemoved".into(), hashes, "CPU".into()]);
    for payload in plain_capture().iter().flat_map(|step| &step.payloads) {
        let batch = rmpv::decode::read_value(&mut payload.as_slice()).unwrap();
        let mut events: Vec<_> = batch[1]
            .as_array()
            .unwrap()
            .iter()
            .map(to_array_form)
            .collect();
        events.extend([unknown.clone(), off_the_device.clone()]);
        assert_eq!(
            decode::batch(&encode(events)).unwrap(),
            decode::batch(payload).unwrap()
        );
    }
}

#[test]
fn the_oldest_form_has_five_fields_and_signed_hashes() {
    let hashes = Value::Array(vec![(-5).into()]);
    let tokens = Value::Array(vec![7.into()]);
    let event = Value::Array(vec![
        "BlockStored".into(),
        hashes,
        Value::Nil,
        tokens,
        1.into(),
    ]);
    let mut observed = Observed::new();
    observed.play_batch(&encode(vec![event])).unwrap();
    assert_eq!(observed.announced(), [ROOT.child(&[7])]);
}

#[test]
fn damaged_payloads_never_panic_or_break_the_accounts() {
    let payloads: Vec<_> = plain_capture()
        .into_iter()
        .flat_map(|step| step.payloads)
        .filter(|payload| payload.len() < 999)
        .collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut observed = Observed::new();
    let mut refused = 0;
    for _ in 0..5000 {
        let mut payload = random.choice(&payloads).unwrap().clone();
        for _ in 0..random.u8(..4) {
            let position = random.usize(..payload.len());
            if random.u8(..9) == 0 {
                payload.truncate(position + 1);
            } else {
                payload[position] = random.u8(..);
            }
        }
        if observed.play_batch(&payload).is_err() {
            refused += 1;
        }
    }
    assert!((500..4500).contains(&refused), "{refused} were refused");

    let deeply_nested = [0x91; 100_000];
    assert!(decode::batch(&deeply_nested).is_err());
    let huge_array = [0xdd, 0xff, 0xff, 0xff, 0xff];
    assert!(decode::batch(&huge_array).is_err());
}

fn message(envelope: &[&[u8]], sequence: u64, payload: &[u8]) -> ZmqMessage {
    let mut message = ZmqMessage::from(payload.to_vec());
    message.push_front(sequence.to_be_bytes().to_vec().into());
    for frame in envelope.iter().rev() {
        message.push_front(frame.to_vec().into());
    }
    message
}

/// Of two batches, publishes only the second, and replays from `oldest_kept` on. From 0.26, vLLM's
/// replays have a `topic`.
async fn mirror_after_a_gap(oldest_kept: usize, topic: Option<&[u8]>) -> Mirror {
    let folder = tempfile::tempdir().unwrap();
    let endpoints = Endpoints::in_folder(folder.path());
    let mut publisher = PubSocket::new();
    publisher.bind(&endpoints.live).await.unwrap();
    let mut replayer = RouterSocket::new();
    replayer.bind(&endpoints.replay).await.unwrap();
    let steps = plain_capture();
    let payloads = [&steps[0].payloads[0], &steps[2].payloads[0]];
    let mirror = Mutex::new(Observed::new().mirror);

    let serve = async {
        // If the subscriber has yet to connect, this is lost, and its idle check brings the replay.
        tokio::time::sleep(Duration::from_millis(100)).await;
        publisher
            .send(message(&[b""], 1, payloads[1]))
            .await
            .unwrap();
        let request = replayer.recv().await.unwrap().into_vec();
        let [identity, delimiter, first_sequence] = request.try_into().unwrap();
        assert_eq!(first_sequence[..], [0; 8]);
        let mut envelope: Vec<&[u8]> = vec![&identity, &delimiter];
        envelope.extend(topic);
        for (sequence, payload) in (0..).zip(payloads).skip(oldest_kept) {
            replayer
                .send(message(&envelope, sequence, payload))
                .await
                .unwrap();
        }
        replayer
            .send(message(&envelope, END_OF_REPLAY, b""))
            .await
            .unwrap();
        while mirror.lock().stored_events() < (payloads.len() - oldest_kept) as u64 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::select! {
        never = follow(&endpoints, &mirror) => match never {},
        served = tokio::time::timeout(Duration::from_secs(60), serve) => served.unwrap(),
    }
    mirror.into_inner()
}

#[tokio::test]
async fn a_gap_is_replayed() {
    for topic in [None, Some(b"topic".as_slice())] {
        let mirror = mirror_after_a_gap(0, topic).await;
        assert_eq!(cached_blocks(&mirror, &plain_capture()[2]), 4);
        assert_eq!(mirror.salt(ROOT), None);
    }
}

#[tokio::test]
async fn after_a_gap_that_is_too_old_the_cache_starts_over() {
    let mirror = mirror_after_a_gap(1, Some(b"topic")).await;
    assert_eq!(cached_blocks(&mirror, &plain_capture()[2]), 0);
    assert!(mirror.salt(ROOT).is_some());
}
