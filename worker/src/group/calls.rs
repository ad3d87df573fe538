//! A leader's calls to a follower. What is asked and answered is up to the caller.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, anyhow};
use hashbrown::HashMap;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::link::Sender;
use super::messages::{FromFollower, FromLeader, Outcome, Topic};

/// Keeps blocks in the engine for as long as any clone of it lives.
pub type Hold = Arc<dyn Any + Send + Sync>;

/// The leader's calls that one follower has not answered.
#[derive(Default)]
pub(super) struct OpenCalls {
    next_id: AtomicU64,
    by_id: Mutex<HashMap<u64, OpenCall>>,
}

struct OpenCall {
    answer: oneshot::Sender<Outcome>,
    _hold: Option<Hold>,
}

/// Dropping it asks the follower to stop.
pub struct Call {
    id: u64,
    /// `None` once there is nothing to cancel.
    sender: Option<Sender<FromLeader>>,
    answer: oneshot::Receiver<Outcome>,
}

impl OpenCalls {
    /// The follower may use the blocks of `hold` until it answers, even if the call is cancelled.
    /// So they are held until then, and for good if the follower is lost.
    pub fn begin(
        &self,
        sender: &Sender<FromLeader>,
        topic: Topic,
        request: &impl Serialize,
        hold: Option<Hold>,
    ) -> Call {
        let id = self.next_id.fetch_add(1, Relaxed);
        let (reply, answer) = oneshot::channel();
        let open = OpenCall {
            answer: reply,
            _hold: hold,
        };
        self.by_id.lock().insert(id, open);
        let request = to_raw_value(request).expect("a request is plain data");
        let _ = sender.send(FromLeader::Call { id, topic, request });
        Call {
            id,
            sender: Some(sender.clone()),
            answer,
        }
    }

    pub fn end(&self, id: u64, outcome: Outcome) {
        let open = self.by_id.lock().remove(&id);
        if let Some(open) = open {
            let _ = open.answer.send(outcome);
        }
    }
}

impl Call {
    /// If the follower is lost this never returns, and the worker exits.
    pub async fn answer<T: DeserializeOwned>(mut self) -> Result<T> {
        let outcome = (&mut self.answer).await?;
        self.sender = None;
        Ok(serde_json::from_value(
            outcome.map_err(|cause| anyhow!(cause))?,
        )?)
    }

    /// Lets the follower finish, although nobody waits for it.
    pub fn detach(mut self) {
        self.sender = None;
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if let Some(sender) = &self.sender {
            let _ = sender.send(FromLeader::Cancel { id: self.id });
        }
    }
}

/// The follower's side of a call. It must be answered.
pub struct IncomingCall {
    pub(super) id: u64,
    pub(super) request: Box<RawValue>,
    pub(super) sender: Sender<FromFollower>,
    pub(super) unanswered: Arc<Mutex<HashMap<u64, CancellationToken>>>,
    pub cancelled: CancellationToken,
}

impl IncomingCall {
    pub fn request<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(serde_json::from_str(self.request.get())?)
    }

    pub fn answer(self, outcome: Result<impl Serialize>) {
        self.unanswered.lock().remove(&self.id);
        let outcome = outcome.and_then(|answer| Ok(serde_json::to_value(answer)?));
        let _ = self.sender.send(FromFollower::Answer {
            id: self.id,
            outcome: outcome.map_err(|error| format!("{error:#}")),
        });
    }
}
