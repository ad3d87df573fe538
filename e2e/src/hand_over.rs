//! Plays the router for one prefill and one decode worker, with a relay between them that can alter the blocks.

use std::path::Path;

use baton_blocks::transfer::{Receiver, Sender};
use baton_protocol::Identity;
use baton_protocol::wire::command::Action;
use baton_protocol::wire::start::Work;
use baton_protocol::wire::state_update::Update;
use baton_protocol::wire::{self, Command, Decode, Finish, Prefill, Source, Start, WatchRequest};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use crate::{Fleet, Worker, merged, pool};

/// A prefill worker and a decode worker.
pub struct Pair {
    pub prefill: Worker,
    pub decode: Worker,
    pub identity: Identity,
    pub lease_millis: u32,
    pub fleet: Fleet,
    transfer_port: u16,
}

impl Pair {
    pub async fn start(model: &Path) -> Self {
        Self::with(model, json!({})).await
    }

    pub async fn with(model: &Path, changes: Value) -> Self {
        let fleet = Fleet::default();
        let with_role = |role| pool("w", model, merged(json!({"role": role}), changes.clone()));
        let (prefill, decode) = (
            fleet.worker(&with_role("Prefill"), 0).await,
            fleet.worker(&with_role("Decode"), 0).await,
        );
        let mut updates = prefill
            .client(Fleet::token())
            .await
            .watch(WatchRequest {})
            .await
            .unwrap()
            .into_inner();
        let Some(Update::Hello(hello)) = updates.message().await.unwrap().unwrap().update else {
            panic!("no hello")
        };
        let identity = Identity::new(
            &hello.model.unwrap().weights_digest,
            &hello.cache_identity.unwrap(),
        );
        Self {
            prefill,
            decode,
            identity,
            transfer_port: hello.transfer_port as u16,
            lease_millis: 60_000,
            fleet,
        }
    }

    /// Returns when the prefill worker has computed a prompt that nobody pulls.
    pub async fn prefill_alone(&self, prompt: &[u32]) {
        let work = Some(Work::Prefill(Prefill {
            lease_millis: self.lease_millis,
        }));
        let mut batches = open(
            &self.prefill,
            fastrand::u64(1..),
            Start {
                prompt: prompt.to_vec(),
                work,
                ..Start::default()
            },
        )
        .await;
        assert_eq!(
            batches.message().await.unwrap().unwrap().outputs[0].finish(),
            Finish::Prefilled
        );
    }

    /// The greedy answer, when the decode worker pulls through `relay`, which gets its connection and one
    /// to the prefill worker. Each call has its own salt, so no cache is involved.
    pub async fn answer(
        &self,
        prompt: &[u32],
        max_tokens: u32,
        relay: impl AsyncFnOnce(TcpStream, TcpStream),
    ) -> Vec<u32> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let lease = fastrand::u64(1..);
        let scope = Some(wire::CacheScope {
            salt: lease.to_string(),
            ..Default::default()
        });
        let start = |work| Start {
            prompt: prompt.to_vec(),
            scope: scope.clone(),
            work: Some(work),
            ..Start::default()
        };
        let _lease = open(
            &self.prefill,
            lease,
            start(Work::Prefill(Prefill {
                lease_millis: self.lease_millis,
            })),
        )
        .await;
        let source = Source {
            address: listener.local_addr().unwrap().to_string(),
            lease,
            blocks: 0,
        };
        let decode = Decode {
            max_tokens,
            prefill: Some(source),
            ..Decode::default()
        };
        let mut batches = open(&self.decode, lease, start(Work::Decode(decode))).await;
        relay(
            listener.accept().await.unwrap().0,
            TcpStream::connect(("127.0.0.1", self.transfer_port))
                .await
                .unwrap(),
        )
        .await;

        let mut answer = wire::Output::default();
        while answer.finish() == Finish::None {
            batches
                .message()
                .await
                .unwrap()
                .unwrap()
                .outputs
                .into_iter()
                .for_each(|output| answer.absorb(output));
        }
        assert_eq!(answer.finish(), Finish::Length, "{}", answer.error);
        answer.tokens
    }

    /// As [`Self::answer`], with each block edited and then given a sound checksum.
    pub async fn answer_with_forged_blocks(
        &self,
        prompt: &[u32],
        max_tokens: u32,
        block_bytes: usize,
        edit: fn(&mut [u8]),
    ) -> Vec<u32> {
        let relay = async |decode, prefill| {
            let (mut sender, pull) = Sender::accept(decode, &Fleet::token(), self.identity)
                .await
                .unwrap();
            let mut receiver = Receiver::request(prefill, &Fleet::token(), self.identity, &pull)
                .await
                .unwrap();
            let mut bytes = vec![0; block_bytes];
            for hash in pull.hashes {
                let origin = receiver.receive(hash, &mut bytes).await.unwrap();
                edit(&mut bytes);
                sender.send(origin, hash, &bytes).await.unwrap();
            }
        };
        self.answer(prompt, max_tokens, relay).await
    }
}

async fn open(worker: &Worker, ticket: u64, start: Start) -> tonic::Streaming<wire::OutputBatch> {
    let commands = stream::iter([Command {
        ticket,
        action: Some(Action::Start(start)),
    }])
    .chain(stream::pending());
    worker
        .client(Fleet::token())
        .await
        .generate(commands)
        .await
        .unwrap()
        .into_inner()
}
