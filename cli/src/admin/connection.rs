//! Reaches an admin port: directly, or through the API server's pod proxy.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use baton_crds::names::{ADMIN_PORT, FLEET_TOKEN_KEY, FLEET_TOKEN_SECRET, ROUTER_LABEL};
use baton_protocol::{PREVIOUS_TOKEN_HEADER, PREVIOUS_TOKEN_KEY};
use baton_router::TOKEN_HEADER;
use http::{Method, StatusCode};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::api::ListParams;
use kube::config::{Config, InferConfigError, KubeConfigOptions, Kubeconfig};
use kube::{Api, ResourceExt};
use serde_json::Value;
use tokio::net::TcpStream;

const ANSWER_LIMIT: Duration = Duration::from_secs(60);
const LOCAL_HINT: &str = "for `baton up`, pass --url http://127.0.0.1:9000";

#[derive(clap::Args)]
pub struct Target {
    /// A router's admin port. By default, the kubeconfig's cluster, or without one, that of `baton up`
    #[arg(long, env = "BATON_URL")]
    url: Option<String>,
    /// With --url: the fleet token, which a router in a cluster asks for
    #[arg(long, env = "BATON_FLEET_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The router's namespace
    #[arg(short, long)]
    namespace: Option<String>,
    /// The kubeconfig's context
    #[arg(long)]
    context: Option<String>,
    /// The kubeconfig. By default, the one that kubectl uses
    #[arg(long)]
    kubeconfig: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct NamedTarget {
    /// The Router in the cluster. It may be left out if the namespace has only one
    #[arg(conflicts_with = "url")]
    router: Option<String>,
    #[command(flatten)]
    target: Target,
}

pub struct Connection {
    route: Route,
    headers: Vec<(&'static str, String)>,
}

enum Route {
    Url(String),
    Pod {
        client: kube::Client,
        name: String,
        port: u16,
    },
}

pub struct Reply {
    pub status: StatusCode,
    pub body: Value,
}

impl Target {
    /// Connects to the URL, or else to the pod that `choose_pod` names.
    pub async fn connect(
        self,
        choose_pod: impl AsyncFnOnce(&kube::Client) -> Result<String>,
    ) -> Result<Connection> {
        if let Some(url) = self.url {
            return Ok(Connection::new(Route::to_url(&url), self.token));
        }
        let options = KubeConfigOptions {
            context: self.context,
            ..KubeConfigOptions::default()
        };
        let mut config = match self.kubeconfig {
            Some(path) => {
                Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
            }
            None if options.context.is_some() => Config::from_kubeconfig(&options)
                .await
                .context("cannot use the kubeconfig")?,
            None => match Config::infer().await {
                Ok(config) => config,
                Err(error) => return connect_locally(self.token, error).await,
            },
        };
        if let Some(namespace) = self.namespace {
            config.default_namespace = namespace;
        }
        let client = kube::Client::try_from(config)?;
        let (token, previous) = fleet_tokens(&client).await?;
        let name = choose_pod(&client).await?;
        let mut connection = Connection::new(
            Route::Pod {
                client,
                name,
                port: ADMIN_PORT,
            },
            Some(token),
        );
        if let Some(previous) = previous {
            connection.add_header(PREVIOUS_TOKEN_HEADER, &bearer(&previous));
        }
        Ok(connection)
    }
}

/// To `baton up`, on its default admin port.
async fn connect_locally(token: Option<String>, why: InferConfigError) -> Result<Connection> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, ADMIN_PORT));
    if TcpStream::connect(address).await.is_err() {
        bail!("there is no usable kubeconfig, and no `baton up` at {address}; try --url ({why})");
    }
    Ok(Connection::new(Route::to_url(&address.to_string()), token))
}

impl Route {
    fn to_url(url: &str) -> Self {
        let scheme = if url.contains("://") { "" } else { "http://" };
        Self::Url(format!("{scheme}{}", url.trim_end_matches('/')))
    }
}

impl NamedTarget {
    pub async fn connect(self) -> Result<Connection> {
        self.target
            .connect(async |client| ready_pod(client, self.router.as_deref()).await)
            .await
    }
}

/// Any replica will do, since each follows all workers.
async fn ready_pod(client: &kube::Client, router: Option<&str>) -> Result<String> {
    let namespace = client.default_namespace();
    let pods = Api::<Pod>::default_namespaced(client.clone())
        .list(&ListParams::default().labels(ROUTER_LABEL))
        .await?;
    let routers: BTreeSet<&str> = pods
        .iter()
        .map(|pod| pod.labels()[ROUTER_LABEL].as_str())
        .collect();
    let only_router = if routers.len() == 1 {
        routers.first().copied()
    } else {
        None
    };
    let router = match router.or(only_router) {
        Some(router) if routers.contains(router) => router,
        _ => bail!("name one of the Routers that have pods in {namespace}: {routers:?}"),
    };
    let is_ready = |pod: &&Pod| {
        let mut conditions = pod
            .status
            .iter()
            .flat_map(|status| status.conditions.iter().flatten());
        pod.metadata.deletion_timestamp.is_none()
            && conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
    };
    let pod = pods
        .iter()
        .filter(is_ready)
        .find(|pod| pod.labels()[ROUTER_LABEL] == router);
    pod.map(Pod::name_any)
        .with_context(|| format!("the Router {router} has no ready pod"))
}

/// With the previous one, which a router may still have.
async fn fleet_tokens(client: &kube::Client) -> Result<(String, Option<String>)> {
    let namespace = client.default_namespace();
    let secret = Api::<Secret>::default_namespaced(client.clone())
        .get_opt(FLEET_TOKEN_SECRET)
        .await;
    let secret = secret
        .with_context(|| format!("cannot read the fleet token from the cluster ({LOCAL_HINT})"))?;
    let mut entries = secret.and_then(|secret| secret.data).unwrap_or_default();
    let mut entry = |key| {
        let text = entries.remove(key).map(|bytes| String::from_utf8(bytes.0));
        text.transpose()
            .with_context(|| format!("{key} in the Secret {FLEET_TOKEN_SECRET} is not text"))
    };
    let token = entry(FLEET_TOKEN_KEY)?.with_context(|| {
        format!("the namespace {namespace} runs no Baton; try --namespace, or {LOCAL_HINT}")
    })?;
    Ok((token, entry(PREVIOUS_TOKEN_KEY)?))
}

fn bearer(token: &str) -> String {
    format!("Bearer {}", token.trim())
}

impl Connection {
    fn new(route: Route, token: Option<String>) -> Self {
        let header = token.map(|token| (TOKEN_HEADER, bearer(&token)));
        Self {
            route,
            headers: Vec::from_iter(header),
        }
    }

    /// The same router's serving port, which is at `url` if there is one.
    pub fn into_serving_port(self, port: u16, url: Option<String>) -> Result<Self> {
        let route = match (self.route, url) {
            (_, Some(url)) => Route::to_url(&url),
            (Route::Pod { client, name, .. }, None) => Route::Pod { client, name, port },
            (Route::Url(admin), None) => {
                let admin: http::Uri = admin.parse()?;
                Route::to_url(&format!("{}:{port}", admin.host().unwrap_or_default()))
            }
        };
        Ok(Self {
            route,
            headers: vec![("content-type", "application/json".into())],
        })
    }

    pub fn add_header(&mut self, name: &'static str, value: &str) {
        self.headers.push((name, value.to_owned()));
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        self.send(Method::GET, path, Vec::new()).await?.success()
    }

    pub async fn post(&self, path: &str, body: &Value) -> Result<Reply> {
        self.send(Method::POST, path, body.to_string().into()).await
    }

    async fn send(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Reply> {
        let mut request = http::Request::builder().method(method);
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        match &self.route {
            Route::Url(url) => {
                let request = request
                    .uri(format!("{url}{path}"))
                    .body(body)
                    .with_context(|| format!("bad URL {url}"))?;
                let client = if request.uri().scheme_str() == Some("https") {
                    // An Ingress may be in front of the router, but not the environment's proxy.
                    baton_worker::remote_http_client().no_proxy()
                } else {
                    baton_worker::local_http_client()
                };
                let client = client.timeout(ANSWER_LIMIT).build()?;
                let response = client.execute(request.try_into()?).await;
                let response = response.with_context(|| format!("cannot reach {url}"))?;
                let status = response.status();
                Reply::read(url, status, &response.bytes().await?)
            }
            Route::Pod { client, name, port } => {
                let namespace = client.default_namespace();
                let pod = format!("/api/v1/namespaces/{namespace}/pods/{name}");
                let request = request.uri(format!("{pod}:{port}/proxy{path}"));
                let response = client.send(request.body(body.into())?).await?;
                let status = response.status();
                Reply::read(name, status, &response.into_body().collect_bytes().await?)
            }
        }
    }
}

impl Reply {
    fn read(sender: &str, status: StatusCode, body: &[u8]) -> Result<Self> {
        // A router's serving port answers in JSON too, but does not know the path.
        match serde_json::from_slice::<Value>(body) {
            Ok(body) if body["error"]["code"] != "unknown_url" => Ok(Self { status, body }),
            _ => bail!(
                "{sender} answered {status}, and is not a router's admin port (usually \
                 {ADMIN_PORT})"
            ),
        }
    }

    /// The body, or the router's or the API server's error.
    pub fn success(self) -> Result<Value> {
        if self.status.is_success() {
            return Ok(self.body);
        }
        let from_router = self.body["error"]["message"].as_str();
        let from_api_server = self.body["message"].as_str();
        match from_router.or(from_api_server) {
            Some(message) => bail!("{message}"),
            None => bail!("the router answered {}", self.status),
        }
    }
}
