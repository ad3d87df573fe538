//! Publishes KV events over ZeroMQ, and replays them on request.

use rmpv::Value;
use tokio::sync::mpsc;
use zeromq::{PubSocket, RouterSocket, Socket, SocketRecv, SocketSend, ZmqMessage};

use super::settings::Settings;

const END_OF_REPLAY: u64 = u64::MAX;

pub struct Events(mpsc::UnboundedSender<Value>);

impl Events {
    pub fn stored(&self, hash: u64, parent: Option<u64>, tokens: &[u32], salt: Option<&str>) {
        // Only a prompt's first block names the salt.
        let extra_keys = match salt {
            Some(salt) if parent.is_none() => Value::Array(vec![salt.into()]),
            _ => Value::Nil,
        };
        self.send(vec![
            ("type", "BlockStored".into()),
            ("block_hashes", Value::Array(vec![hash.into()])),
            ("parent_block_hash", parent.map_or(Value::Nil, Value::from)),
            ("token_ids", tokens.iter().copied().collect()),
            ("block_size", tokens.len().into()),
            ("extra_keys", Value::Array(vec![extra_keys])),
        ]);
    }

    pub fn removed(&self, hash: u64) {
        self.send(vec![
            ("type", "BlockRemoved".into()),
            ("block_hashes", Value::Array(vec![hash.into()])),
        ]);
    }

    pub fn cleared(&self) {
        self.send(vec![("type", "AllBlocksCleared".into())]);
    }

    fn send(&self, fields: Vec<(&str, Value)>) {
        let fields = fields.into_iter().map(|(name, value)| (name.into(), value));
        self.0.send(Value::Map(fields.collect())).unwrap();
    }
}

pub async fn start(settings: &Settings) -> Events {
    let mut publisher = PubSocket::new();
    publisher.bind(&settings.events_endpoint).await.unwrap();
    let mut replayer = RouterSocket::new();
    replayer.bind(&settings.replay_endpoint).await.unwrap();
    let (sender, mut unsent) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let mut history = Vec::new();
        loop {
            tokio::select! {
                Some(event) = unsent.recv() => {
                    let payload = encode_batch(event);
                    let topic = ZmqMessage::from(Vec::new());
                    let _ = publisher.send(append(topic, history.len() as u64, &payload)).await;
                    history.push(payload);
                }
                Ok(request) = replayer.recv() => replay(&mut replayer, request, &history).await,
            }
        }
    });
    Events(sender)
}

fn encode_batch(event: Value) -> Vec<u8> {
    let timestamp = Value::from(0.0);
    let batch = Value::Array(vec![timestamp, Value::Array(vec![event])]);
    let mut payload = Vec::new();
    rmpv::encode::write_value(&mut payload, &batch).unwrap();
    payload
}

async fn replay(socket: &mut RouterSocket, request: ZmqMessage, history: &[Vec<u8>]) {
    let [identity, delimiter, first] = request.into_vec().try_into().unwrap();
    let first = u64::from_be_bytes(first[..].try_into().unwrap());
    let mut envelope = ZmqMessage::from(identity);
    envelope.push_back(delimiter);
    for (sequence, payload) in history.iter().enumerate().skip(first as usize) {
        let message = append(envelope.clone(), sequence as u64, payload);
        let _ = socket.send(message).await;
    }
    let _ = socket.send(append(envelope, END_OF_REPLAY, &[])).await;
}

fn append(mut message: ZmqMessage, sequence: u64, payload: &[u8]) -> ZmqMessage {
    message.push_back(sequence.to_be_bytes().to_vec().into());
    message.push_back(payload.to_vec().into());
    message
}
