//! Clears workers' caches, and waits until the index shows it.

use std::sync::Arc;
use std::time::Duration;

use baton_protocol::wire::ClearRequest;
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::Fleet;
use super::session::Session;
use crate::discovery::{Endpoint, Pool};
use crate::index::Slot;

const CLEAR_LIMIT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(2);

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

impl Selection {
    /// The names of the chosen pools, or what is wrong with the choice.
    fn choose<'a>(&self, pools: &'a [Pool]) -> Result<Vec<&'a str>, String> {
        let (names, models): (Vec<_>, Vec<_>) =
            pools.iter().map(|pool| (&pool.name, &pool.model)).unzip();
        for (what, wanted, known) in [
            ("pool", &self.pools, names),
            ("model", &self.models, models),
        ] {
            if let Some(unknown) = wanted.iter().find(|wanted| !known.contains(wanted)) {
                let known = std::collections::BTreeSet::from_iter(known);
                return Err(format!(
                    "This router has no {what} {unknown:?}. It has {:?}.",
                    Vec::from_iter(known)
                ));
            }
        }
        let allows = |wanted: &[String], name: &String| wanted.is_empty() || wanted.contains(name);
        let chosen = pools
            .iter()
            .filter(|pool| allows(&self.pools, &pool.name) && allows(&self.models, &pool.model));
        match chosen.map(|pool| pool.name.as_str()).collect::<Vec<_>>() {
            none if none.is_empty() && !pools.is_empty() => {
                Err("None of these pools serves these models.".into())
            }
            chosen => Ok(chosen),
        }
    }
}

impl Fleet {
    /// One result for each worker that discovery names, reachable or not.
    pub async fn clear(
        &self,
        selection: &Selection,
        request: ClearRequest,
    ) -> Result<Vec<Cleared>, String> {
        let mut targets: Vec<_> = {
            let state = self.state.lock();
            let pools = selection.choose(&state.pools)?;
            let link = |endpoint: &Endpoint| {
                let found = state
                    .workers()
                    .find(|(_, worker)| worker.endpoint == *endpoint);
                found.map(|(slot, worker)| (slot, worker.session.clone()))
            };
            let endpoints = state
                .endpoints
                .keys()
                .filter(|endpoint| pools.contains(&endpoint.pool.as_str()));
            endpoints
                .map(|endpoint| (endpoint.clone(), link(endpoint)))
                .collect()
        };
        targets.sort_by(|a, b| a.0.id.cmp(&b.0.id));
        let results = targets
            .into_iter()
            .map(|(Endpoint { id, pool, .. }, link)| async move {
                let error = match link {
                    Some((slot, session)) => {
                        match timeout(CLEAR_LIMIT, self.clear_one(slot, &session, request)).await {
                            Ok(outcome) => outcome.err(),
                            Err(_) => Some(format!(
                                "it did not finish within {} s",
                                CLEAR_LIMIT.as_secs()
                            )),
                        }
                    }
                    None => Some("it is starting or out of reach".into()),
                };
                Cleared {
                    id,
                    pool,
                    cleared: error.is_none(),
                    error,
                }
            });
        Ok(join_all(results).await)
    }

    async fn clear_one(
        &self,
        slot: Slot,
        session: &Arc<Session>,
        request: ClearRequest,
    ) -> Result<(), String> {
        let mut client = session.client.clone();
        let sequence = tokio::select! {
            reply = client.clear(request) => reply.map_err(|status| status.message().to_owned())?.into_inner().sequence,
            Err(gone) = self.mirrored(slot, session, u64::MAX) => return Err(gone),
        };
        self.mirrored(slot, session, sequence).await
    }

    /// Returns when the index has the worker's changes up to `sequence`, or the worker has gone.
    async fn mirrored(
        &self,
        slot: Slot,
        session: &Arc<Session>,
        sequence: u64,
    ) -> Result<(), String> {
        loop {
            let mirrored = {
                let state = self.state.lock();
                let worker = state.workers[usize::from(slot)].as_ref();
                worker
                    .filter(|worker| Arc::ptr_eq(&worker.session, session))
                    .map(|worker| worker.mirrored)
            };
            if mirrored.ok_or("it stopped answering")? >= Some(sequence) {
                return Ok(());
            }
            sleep(POLL).await;
        }
    }
}
