//! Asks routers what only they know: whether their keys are valid, whether a pool's caches are
//! working, and how its replies are read. Serving never depends on it.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context as _, Result};
use baton_crds::names::{ADMIN_PORT, FLEET_TOKEN_SECRET, ROUTER_LABEL};
use baton_protocol::PREVIOUS_TOKEN_HEADER;
use baton_protocol::topology::Topology;
use futures::channel::mpsc::UnboundedSender;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;

use crate::report::{PoolReport, RouterReport, report_of_router, reports_by_pool};
use crate::rotation::Entries;

const INTERVAL: Duration = Duration::from_secs(10);
const CALL_LIMIT: Duration = Duration::from_secs(3);
const CONCURRENCY: usize = 8;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct NamespacedName {
    namespace: String,
    name: String,
}

pub struct Observer {
    client: Client,
    http: reqwest::Client,
    latest: Mutex<Reports>,
}

#[derive(Default)]
struct Reports {
    /// False until the operator has asked once.
    has_asked: bool,
    /// A pool is absent if no router has described a worker of it.
    pools: HashMap<NamespacedName, PoolReport>,
    /// A Router is absent if none of its pods has answered.
    routers: HashMap<NamespacedName, RouterReport>,
}

impl NamespacedName {
    fn of(resource: &impl ResourceExt) -> Self {
        Self {
            namespace: resource.namespace().unwrap_or_default(),
            name: resource.name_any(),
        }
    }
}

impl Observer {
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

    pub fn of_pool(&self, pool: &impl ResourceExt) -> Option<PoolReport> {
        self.latest
            .lock()
            .pools
            .get(&NamespacedName::of(pool))
            .cloned()
    }

    pub fn of_router(&self, router: &impl ResourceExt) -> Option<RouterReport> {
        self.latest
            .lock()
            .routers
            .get(&NamespacedName::of(router))
            .cloned()
    }

    pub fn has_no_answer_from(&self, namespace: &str, router: &str) -> bool {
        let name = NamespacedName {
            namespace: namespace.into(),
            name: router.into(),
        };
        let latest = self.latest.lock();
        latest.has_asked && !latest.routers.contains_key(&name)
    }

    /// Asks every Router from time to time, and wakes the controller of a kind whose reports differ.
    pub async fn follow(
        &self,
        pods: Api<Pod>,
        wake_pools: UnboundedSender<()>,
        wake_routers: UnboundedSender<()>,
    ) {
        let router_pods = ListParams::default().match_any().labels(ROUTER_LABEL);
        loop {
            tokio::time::sleep(INTERVAL).await;
            let Ok(pods) = pods.list(&router_pods).await else {
                continue;
            };
            let found = self.ask_each_router(pods.items).await;
            let mut latest = self.latest.lock();
            let routers_differ = latest.routers != found.routers || !latest.has_asked;
            if routers_differ || latest.pools != found.pools {
                let _ = wake_pools.unbounded_send(());
            }
            if routers_differ {
                let _ = wake_routers.unbounded_send(());
            }
            *latest = found;
        }
    }

    async fn ask_each_router(&self, pods: Vec<Pod>) -> Reports {
        let mut routers = HashMap::<NamespacedName, Vec<Pod>>::new();
        for pod in pods {
            let router = NamespacedName {
                namespace: pod.namespace().unwrap_or_default(),
                name: pod.labels()[ROUTER_LABEL].clone(),
            };
            routers.entry(router).or_default().push(pod);
        }
        let mut answers = stream::iter(routers)
            .map(|(router, replicas)| async move { (router, self.topology(&replicas).await) })
            .buffer_unordered(CONCURRENCY);
        let mut found = Reports {
            has_asked: true,
            ..Reports::default()
        };
        while let Some((router, answer)) = answers.next().await {
            match answer {
                Ok(topology) => {
                    for (name, report) in reports_by_pool(&topology) {
                        let namespace = router.namespace.clone();
                        found
                            .pools
                            .insert(NamespacedName { namespace, name }, report);
                    }
                    found.routers.insert(router, report_of_router(&topology));
                }
                Err(error) => tracing::debug!(router = router.name, %error, "cannot ask a router"),
            }
        }
        found
    }

    /// From any ready one of a Router's `replicas`.
    pub async fn topology(&self, replicas: &[Pod]) -> Result<Topology> {
        let ready = replicas
            .iter()
            .find_map(|pod| Some((pod, ip_if_ready(pod)?)));
        let (pod, ip) = ready.context("it has no ready pod")?;
        let token = self
            .fleet_token(&pod.namespace().unwrap_or_default())
            .await?;
        self.ask(ip, &token).await
    }

    /// From those that are ready.
    pub async fn topology_from_each_replica(
        &self,
        namespace: &str,
        router: &str,
    ) -> Result<Vec<Topology>> {
        let of_router = ListParams::default()
            .match_any()
            .labels(&format!("{ROUTER_LABEL}={router}"));
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace)
            .list(&of_router)
            .await?;
        let token = self.fleet_token(namespace).await?;
        let asking = pods
            .iter()
            .filter_map(ip_if_ready)
            .map(|ip| self.ask(ip, &token));
        futures::future::try_join_all(asking).await
    }

    async fn ask(&self, ip: IpAddr, tokens: &Entries) -> Result<Topology> {
        let url = format!("http://{}/topology", SocketAddr::new(ip, ADMIN_PORT));
        let mut request = self.http.get(url).bearer_auth(&tokens.token);
        if let Some(previous) = &tokens.previous {
            request = request.header(PREVIOUS_TOKEN_HEADER, format!("Bearer {previous}"));
        }
        let response = request.send().await?;
        Ok(response.error_for_status()?.json().await?)
    }

    async fn fleet_token(&self, namespace: &str) -> Result<Entries> {
        let secrets = Api::<Secret>::namespaced(self.client.clone(), namespace);
        let secret = secrets.get(FLEET_TOKEN_SECRET).await?;
        Entries::of(&secret).context("the Secret has no token")
    }
}

fn ip_if_ready(pod: &Pod) -> Option<IpAddr> {
    let status = pod.status.as_ref()?;
    let is_ready = status
        .conditions
        .iter()
        .flatten()
        .any(|condition| condition.type_ == "Ready" && condition.status == "True");
    if !is_ready || pod.metadata.deletion_timestamp.is_some() {
        return None;
    }
    status.pod_ip.as_ref()?.parse().ok()
}
