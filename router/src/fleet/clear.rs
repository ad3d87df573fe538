//! Clears workers' caches, and waits until the index shows it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use baton_protocol::wire::ClearRequest;
use futures::future::join_all;
use hashbrown::HashMap;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::session::Session;
use super::shared::Fleet;
use crate::discovery::{Endpoint, Pool};

const CLEAR_LIMIT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(2);
const GONE: &str = "it stopped answering";

/// Workers must match one of the pools and one of the models. An empty list matches all.
#[derive(Default)]
pub struct Selection {
    pub pools: Vec<String>,
    pub models: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Cleared {
    pub id: String,
    pub pool: String,
    pub cleared: bool,
    pub error: Option<String>,
}

/// A worker that discovery names.
struct Target {
    endpoint: Endpoint,
    /// `None` if the router is not connected to it.
    session: Option<Arc<Session>>,
}

impl Selection {
    /// The names of the chosen pools, or what is wrong with the choice.
    fn choose<'a>(&self, pools: &'a [Pool]) -> Result<Vec<&'a str>, String> {
        check_known("pool", &self.pools, pools.iter().map(|pool| &pool.name))?;
        check_known("model", &self.models, pools.iter().map(|pool| &pool.model))?;
        let allows = |wanted: &[String], name: &String| wanted.is_empty() || wanted.contains(name);
        let chosen: Vec<_> = pools
            .iter()
            .filter(|pool| allows(&self.pools, &pool.name) && allows(&self.models, &pool.model))
            .map(|pool| pool.name.as_str())
            .collect();
        if chosen.is_empty() && !pools.is_empty() {
            return Err("None of these pools serves these models.".into());
        }
        Ok(chosen)
    }
}

fn check_known<'a>(
    kind: &str,
    wanted: &[String],
    known: impl Iterator<Item = &'a String>,
) -> Result<(), String> {
    let known: BTreeSet<_> = known.collect();
    match wanted.iter().find(|name| !known.contains(name)) {
        Some(unknown) => Err(format!(
            "This router has no {kind} {unknown:?}. It has {:?}.",
            Vec::from_iter(known)
        )),
        None => Ok(()),
    }
}

impl Fleet {
    /// One result for each worker that discovery names, reachable or not.
    pub async fn clear(
        &self,
        selection: &Selection,
        request: ClearRequest,
    ) -> Result<Vec<Cleared>, String> {
        let mut targets = self.targets_to_clear(selection)?;
        targets.sort_by(|a, b| a.endpoint.id.cmp(&b.endpoint.id));
        let results = targets.into_iter().map(|target| async move {
            let outcome = self.clear_in_time(target.session, request).await;
            Cleared {
                id: target.endpoint.id,
                pool: target.endpoint.pool,
                cleared: outcome.is_ok(),
                error: outcome.err(),
            }
        });
        Ok(join_all(results).await)
    }

    fn targets_to_clear(&self, selection: &Selection) -> Result<Vec<Target>, String> {
        let registry = self.registry.lock();
        let pools = selection.choose(&registry.pools)?;
        let sessions: HashMap<_, _> = registry
            .workers()
            .map(|(_, worker)| (&*worker.endpoint, &worker.session))
            .collect();
        let targets = registry
            .endpoints
            .keys()
            .filter(|endpoint| pools.contains(&endpoint.pool.as_str()))
            .map(|endpoint| Target {
                endpoint: endpoint.clone(),
                session: sessions.get(endpoint).copied().cloned(),
            });
        Ok(targets.collect())
    }

    async fn clear_in_time(
        &self,
        session: Option<Arc<Session>>,
        request: ClearRequest,
    ) -> Result<(), String> {
        let session = session.ok_or("it is starting or out of reach")?;
        match timeout(CLEAR_LIMIT, self.clear_one(&session, request)).await {
            Ok(outcome) => outcome,
            Err(_) => Err(format!(
                "it did not finish within {} s",
                CLEAR_LIMIT.as_secs()
            )),
        }
    }

    async fn clear_one(&self, session: &Arc<Session>, request: ClearRequest) -> Result<(), String> {
        let mut client = session.client.clone();
        let reply = tokio::select! {
            reply = client.clear(request) => reply.map_err(|status| status.message().to_owned())?,
            () = until_ended(session) => return Err(GONE.into()),
        };
        // The index must have the change that completes the news of it.
        let sequence = reply.into_inner().sequence;
        while self.mirrored(session)? < Some(sequence) {
            sleep(POLL).await;
        }
        Ok(())
    }

    fn mirrored(&self, session: &Arc<Session>) -> Result<Option<u64>, &'static str> {
        let registry = self.registry.lock();
        let slot = registry.slot_of(session).ok_or(GONE)?;
        Ok(registry.worker(slot).mirrored)
    }
}

async fn until_ended(session: &Session) {
    while !session.has_ended() {
        sleep(POLL).await;
    }
}
