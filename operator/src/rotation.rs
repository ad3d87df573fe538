//! Keeps the entry `previous` of each fleet token's Secret.
//!
//! It is usually the token itself. So when somebody changes the token, the old one is already there
//! for pods that start while others still have it. It catches up once every kubelet has had time.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use baton_crds::names::{FLEET_TOKEN_KEY, FLEET_TOKEN_SECRET};
use baton_protocol::PREVIOUS_TOKEN_KEY;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams};
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::children::{MANAGED_BY_LABEL, MANAGER};

/// Kubelets may differ by two minutes.
const OVERLAP: Duration = Duration::from_secs(300);
/// A Secret that was deleted for longer than this has no pods left that know its token.
const MEMORY: Duration = Duration::from_secs(60);
const INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq)]
pub struct Entries {
    pub token: String,
    pub previous: Option<String>,
}

impl Entries {
    pub fn of(secret: &Secret) -> Option<Self> {
        let entry = |key| {
            Some(
                str::from_utf8(&secret.data.as_ref()?.get(key)?.0)
                    .ok()?
                    .trim()
                    .to_owned(),
            )
        };
        Some(Self {
            token: entry(FLEET_TOKEN_KEY)?,
            previous: entry(PREVIOUS_TOKEN_KEY),
        })
    }
}

/// What was last seen of one namespace's Secret.
struct Seen {
    token: String,
    since: Instant,
    last: Instant,
}

/// What to write as `previous`, if anything.
fn next_previous(entries: &Entries, seen: &mut Seen, now: Instant) -> Option<String> {
    let known = std::mem::replace(&mut seen.token, entries.token.clone());
    let is_recent = now - std::mem::replace(&mut seen.last, now) < MEMORY;
    if known != entries.token {
        seen.since = now;
    }
    match &entries.previous {
        // The Secret has been replaced as a whole.
        None if is_recent => Some(known),
        None => Some(entries.token.clone()),
        Some(previous) => (*previous != entries.token && now - seen.since >= OVERLAP)
            .then(|| entries.token.clone()),
    }
}

/// `secrets` covers the operator's scope. It runs until it is dropped.
pub async fn run(client: Client, secrets: Api<Secret>) {
    let by_name = watcher::Config::default().fields(&format!("metadata.name={FLEET_TOKEN_SECRET}"));
    let (store, writer) = reflector::store();
    let mut events = watcher(secrets, by_name)
        .default_backoff()
        .reflect(writer)
        .boxed();
    let mut namespaces = HashMap::<String, Seen>::new();
    loop {
        let _ = tokio::time::timeout(INTERVAL, events.next()).await;
        let now = Instant::now();
        namespaces.retain(|_, seen| now - seen.last < OVERLAP);
        for secret in store.state() {
            // Whatever made any other Secret might undo the write, again and again.
            let is_the_operators = secret
                .labels()
                .get(MANAGED_BY_LABEL)
                .is_some_and(|manager| manager == MANAGER);
            let Some(entries) = Entries::of(&secret).filter(|_| is_the_operators) else {
                continue;
            };
            let namespace = secret.namespace().unwrap_or_default();
            let first_sight = || Seen {
                token: entries.token.clone(),
                since: now,
                last: now,
            };
            let seen = namespaces
                .entry(namespace.clone())
                .or_insert_with(first_sight);
            if let Some(previous) = next_previous(&entries, seen, now) {
                let patch = json!({
                    "metadata": {"resourceVersion": secret.resource_version()},
                    "stringData": {PREVIOUS_TOKEN_KEY: previous},
                });
                let api = Api::<Secret>::namespaced(client.clone(), &namespace);
                if let Err(error) = api
                    .patch(
                        FLEET_TOKEN_SECRET,
                        &PatchParams::default(),
                        &Patch::Merge(patch),
                    )
                    .await
                {
                    tracing::debug!(namespace, %error, "cannot note the previous fleet token");
                    // The next try must write the same.
                    seen.token = previous;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_token_is_kept_for_five_minutes_even_if_the_secret_is_replaced() {
        let start = Instant::now();
        let mut seen = Seen {
            token: "a".into(),
            since: start,
            last: start,
        };
        let mut at = |seconds, token: &str, previous: Option<&str>| {
            let entries = Entries {
                token: token.into(),
                previous: previous.map(String::from),
            };
            next_previous(&entries, &mut seen, start + Duration::from_secs(seconds))
        };
        assert_eq!(at(0, "a", None).unwrap(), "a");
        assert_eq!(at(1000, "a", Some("a")), None);
        assert_eq!(at(1010, "b", Some("a")), None);
        assert_eq!(at(1300, "b", Some("a")), None);
        assert_eq!(at(1310, "b", Some("a")).unwrap(), "b");
        assert_eq!(at(1320, "c", None).unwrap(), "b");
        assert_eq!(at(2000, "d", None).unwrap(), "d");
    }
}
