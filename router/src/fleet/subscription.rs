//! The stream on which a worker tells of its blocks and its load.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use baton_protocol::HEARTBEAT;
use baton_protocol::wire::state_update::Update;
use baton_protocol::wire::{Hello, StateUpdate, WatchRequest};
use tokio::time::timeout;
use tonic::Streaming;

use super::cursor::Cursor;
use super::session::Client;

/// A worker that misses three heartbeats is frozen or cut off.
pub(super) const SILENCE_LIMIT: Duration =
    Duration::from_millis(HEARTBEAT.as_millis() as u64 * 7 / 2);
/// The end of [`SILENCE_LIMIT`] is timed on its own. A router that was itself paused or throttled
/// then has this long to read what arrived meanwhile.
const GRACE_PERIOD: Duration = Duration::from_millis(500);

pub(super) struct Subscription {
    pub hello: Hello,
    pub cursor: Cursor,
    updates: Streaming<StateUpdate>,
}

impl Subscription {
    pub async fn open(mut client: Client) -> Result<Self> {
        let response = timeout(SILENCE_LIMIT, client.watch(WatchRequest {}))
            .await
            .context("it does not answer")?;
        let mut updates = response.context("cannot subscribe")?.into_inner();
        let first = next_update(&mut updates).await?;
        let Some(Update::Hello(hello)) = first.update else {
            bail!("its stream did not open with a hello");
        };
        Ok(Self {
            hello,
            cursor: Cursor(first.sequence),
            updates,
        })
    }

    pub async fn next(&mut self) -> Result<StateUpdate> {
        next_update(&mut self.updates).await
    }
}

async fn next_update(updates: &mut Streaming<StateUpdate>) -> Result<StateUpdate> {
    let mut message = pin!(updates.message());
    let update = match timeout(SILENCE_LIMIT - GRACE_PERIOD, &mut message).await {
        Ok(update) => update,
        Err(_) => timeout(GRACE_PERIOD, message)
            .await
            .context("it went silent")?,
    };
    update
        .context("the connection broke")?
        .context("it closed its stream")
}
