//! Asks routers what only they know of a pool: whether its workers' caches are working. Serving never depends on it.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context as _, Result};
use baton_crds::names::{ADMIN_PORT, FLEET_TOKEN_KEY, FLEET_TOKEN_SECRET, ROUTER_LABEL};
use futures::channel::mpsc::UnboundedSender;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::Value;

use crate::status::Problem;

const INTERVAL: Duration = Duration::from_secs(10);
const CALL_LIMIT: Duration = Duration::from_secs(3);
const CONCURRENCY: usize = 8;

/// A namespace and a name.
type Key = (String, String);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Findings {
    pub routing: Option<Problem>,
    pub blocks: Option<Problem>,
}

pub struct Observations {
    client: Client,
    http: reqwest::Client,
    /// By pool. One that is absent has no worker that a router has described.
    latest: Mutex<HashMap<Key, Findings>>,
}

impl Observations {
    pub fn new(client: Client) -> Self {
        let http = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .timeout(CALL_LIMIT)
            .build();
        Self {
            client,
            http: http.expect("a client without certificates can be built"),
            latest: Mutex::default(),
        }
    }

    pub fn of(&self, namespace: &str, pool: &str) -> Option<Findings> {
        self.latest
            .lock()
            .get(&(namespace.to_owned(), pool.to_owned()))
            .cloned()
    }

    /// Says when any findings have changed.
    pub async fn follow(&self, pods: Api<Pod>, changed: UnboundedSender<()>) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let Ok(pods) = pods
                .list(&ListParams::default().match_any().labels(ROUTER_LABEL))
                .await
            else {
                continue;
            };
            let mut routers = BTreeMap::<Key, Vec<Pod>>::new();
            for pod in pods {
                routers
                    .entry((
                        pod.namespace().unwrap_or_default(),
                        pod.labels()[ROUTER_LABEL].clone(),
                    ))
                    .or_default()
                    .push(pod);
            }
            let asks = routers
                .into_iter()
                .map(async |((namespace, router), replicas)| {
                    let topology = self.topology(&replicas).await;
                    let topology = topology.inspect_err(
                        |error| tracing::debug!(router, %error, "cannot ask a router"),
                    );
                    let found = findings(&topology.unwrap_or_default()).into_iter();
                    stream::iter(
                        found.map(move |(pool, findings)| ((namespace.clone(), pool), findings)),
                    )
                });
            let latest: HashMap<Key, Findings> = stream::iter(asks)
                .buffer_unordered(CONCURRENCY)
                .flatten()
                .collect()
                .await;
            let earlier = std::mem::replace(&mut *self.latest.lock(), latest.clone());
            if latest
                .iter()
                .any(|(pool, findings)| earlier.get(pool) != Some(findings))
            {
                let _ = changed.unbounded_send(());
            }
        }
    }

    /// From any ready one of a Router's `replicas`.
    pub async fn topology(&self, replicas: &[Pod]) -> Result<Value> {
        let (namespace, address) = replicas
            .iter()
            .find_map(|pod| pod.namespace().zip(address(pod)))
            .context("it has no ready pod")?;
        let secret = Api::<Secret>::namespaced(self.client.clone(), &namespace)
            .get(FLEET_TOKEN_SECRET)
            .await?;
        let token = secret
            .data
            .unwrap_or_default()
            .remove(FLEET_TOKEN_KEY)
            .context("the Secret has no token")?;
        let request = self.http.get(format!(
            "http://{}/topology",
            SocketAddr::new(address, ADMIN_PORT)
        ));
        Ok(request
            .bearer_auth(String::from_utf8(token.0)?.trim())
            .send()
            .await?
            .error_for_status()?
            .json()
            .await?)
    }
}

fn address(pod: &Pod) -> Option<IpAddr> {
    let status = pod
        .status
        .as_ref()
        .filter(|_| pod.metadata.deletion_timestamp.is_none())?;
    let is_ready = status
        .conditions
        .iter()
        .flatten()
        .any(|is| is.type_ == "Ready" && is.status == "True");
    status.pod_ip.as_ref().filter(|_| is_ready)?.parse().ok()
}

/// For each pool, the first problem of each kind among its workers.
fn findings(topology: &Value) -> BTreeMap<String, Findings> {
    let mut pools = BTreeMap::<String, Findings>::new();
    for worker in topology["workers"].as_array().into_iter().flatten() {
        let text = |field: &str| worker[field].as_str().unwrap_or_default();
        let problem = |reason, cause: &str| Problem {
            reason,
            message: format!("pod {}: {cause}", text("id")),
        };
        let routing = text("routed_by")
            .strip_prefix("load alone: ")
            .map(|cause| problem("RoutedByLoad", cause));
        let unsupported = worker["block_problem"]
            .as_str()
            .map(|cause| problem("LayoutUnsupported", cause));
        let mut tiers = worker["tiers"].as_object().into_iter().flatten();
        let degraded = tiers.find_map(|(name, tier)| {
            Some(format!(
                "the {name} tier is degraded: {}",
                tier["problem"].as_str()?
            ))
        });
        let pool = pools.entry(text("pool").to_owned()).or_default();
        pool.routing = pool.routing.take().or(routing);
        pool.blocks = pool
            .blocks
            .take()
            .or(unsupported)
            .or(degraded.map(|cause| problem("TierDegraded", &cause)));
    }
    pools
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn one_workers_problem_is_its_pools() {
        let found = findings(&json!({"workers": [
            {"id": "a-0", "pool": "a", "routed_by": "cache and load", "tiers": {"host": {"problem": null}}},
            {"id": "b-0", "pool": "b", "routed_by": "load alone: no events", "block_problem": "two groups"},
            {"id": "b-1", "pool": "b", "routed_by": "cache and load"},
        ]}));
        assert_eq!(found["a"], Findings::default());
        let messages = [&found["b"].routing, &found["b"].blocks]
            .map(|problem| problem.clone().unwrap().message);
        assert_eq!(messages, ["pod b-0: no events", "pod b-0: two groups"]);
    }
}
