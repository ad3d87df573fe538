//! A connection to Valkey or Redis: one primary, or a cluster if the server says that it is part of
//! one. Opening it finds the way there after a failover.

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::try_join_all;
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, InfoDict,
    IntoConnectionInfo, RedisResult, Value, cmd,
};

/// Where the shared pool is. It may hold a password, so it is never printed.
#[derive(Clone)]
pub struct Server(ConnectionInfo);

/// Another server, as one server names it.
#[derive(Clone, PartialEq)]
struct Address {
    /// `None` means the host of the server that names it.
    host: Option<String>,
    port: u16,
}

impl Server {
    pub fn new(url: &str, password: Option<&str>) -> Result<Self> {
        let info = url.into_connection_info().map_err(|_| {
            anyhow!("kvCache.pool.url must be redis://HOST:PORT, or rediss://HOST:PORT for TLS")
        })?;
        let mut settings = info.redis_settings().clone();
        if let Some(password) = password {
            settings = settings.set_password(password);
        }
        Ok(Self(info.set_redis_settings(settings)))
    }

    /// The server at `address`, with this one's password and TLS settings.
    fn at(&self, address: &Address) -> Self {
        let mut changed = self.0.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut changed
        {
            *port = address.port;
            if let Some(other_host) = &address.host {
                host.clone_from(other_host);
            }
        }
        Self(self.0.clone().set_addr(changed))
    }

    async fn connect(&self) -> RedisResult<Connection> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        let client = redis::Client::open(self.0.clone())?;
        let connecting = client.get_multiplexed_async_connection_with_config(&config);
        let connection = Connection::Single(connecting.await?);
        connection.ping().await?;
        Ok(connection)
    }
}

/// It has no deadlines and does not retry. Callers do both.
#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

pub(super) struct Opened {
    pub connection: Connection,
    /// A cluster's primaries and replicas, any of which can lead to it again.
    pub nodes: Vec<Server>,
}

/// One range of a cluster's slots.
struct SlotRange {
    first_slot: u16,
    primary: Address,
    replicas: Vec<Address>,
}

impl Connection {
    /// Succeeds only if blocks could be stored now.
    pub async fn open(server: &Server) -> Result<Opened> {
        let mut single = server.connect().await?;
        let cluster = single.info("cluster").await?;
        if cluster.get("cluster_enabled") == Some(true) {
            return Self::open_cluster(server, &single).await;
        }
        if let Some(primary) = single.primary_if_demoted().await? {
            single = server.at(&primary).connect().await.map_err(|error| {
                anyhow!("the server is a read-only replica of one that is out of reach ({error})")
            })?;
            single.check().await?;
        }
        Ok(Opened {
            connection: single,
            nodes: Vec::new(),
        })
    }

    async fn open_cluster(server: &Server, seed: &Self) -> Result<Opened> {
        // A user whose ACL denies this command finds out from the first write.
        let state = seed.query::<String>(cmd("CLUSTER").arg("INFO")).await;
        if state.is_ok_and(|state| state.contains("cluster_state:fail")) {
            bail!("the cluster is down");
        }
        let shards = seed.one_range_per_primary().await?;
        // The cluster client would connect without a primary that has died and is yet to be
        // replaced.
        let primaries: Vec<_> = shards
            .iter()
            .map(|shard| server.at(&shard.primary))
            .collect();
        try_join_all(primaries.iter().map(Server::connect)).await?;

        // Following a moved slot takes a retry.
        let client = ClusterClient::builder([server.0.clone()])
            .retries(2)
            .min_retry_wait(1)
            .max_retry_wait(20)
            .build()?;
        let replicas = shards.iter().flat_map(|shard| &shard.replicas);
        let mut nodes = primaries;
        nodes.extend(replicas.map(|replica| server.at(replica)));
        Ok(Opened {
            connection: Self::Cluster(client.get_async_connection().await?),
            nodes,
        })
    }

    /// Fails if the connection no longer leads to a primary, or to all of a cluster's.
    pub async fn check(&self) -> Result<()> {
        match self {
            Self::Single(_) => {
                let primary = self.primary_if_demoted().await?;
                ensure!(primary.is_none(), "the server is a read-only replica");
            }
            Self::Cluster(_) => self.ping().await?,
        }
        Ok(())
    }

    async fn ping(&self) -> RedisResult<()> {
        self.query(&cmd("PING")).await
    }

    /// Empty for a user whose ACL denies `INFO`, who can still use a single server.
    async fn info(&self, section: &str) -> RedisResult<InfoDict> {
        match self.query(cmd("INFO").arg(section)).await {
            Err(error) if error.code().is_some() => Ok(InfoDict::new("")),
            other => other,
        }
    }

    /// Where writes must go, if this server is a read-only replica.
    async fn primary_if_demoted(&self) -> Result<Option<Address>> {
        let info = self.info("replication").await?;
        if info.get("slave_read_only") != Some(true) {
            return Ok(None);
        }
        let port = info.get("master_port").context("INFO is cut short")?;
        Ok(Some(Address {
            host: info.get("master_host"),
            port,
        }))
    }

    /// Concurrent queries share one round trip.
    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self.clone() {
            Self::Single(mut connection) => command.query_async(&mut connection).await,
            Self::Cluster(mut connection) => command.query_async(&mut connection).await,
        }
    }

    /// A slot of each primary, for [`Self::query_at`].
    pub async fn primaries(&self) -> Result<Vec<u16>> {
        let Self::Cluster(_) = self else {
            return Ok(vec![0]);
        };
        let ranges = self.one_range_per_primary().await?;
        Ok(ranges.iter().map(|range| range.first_slot).collect())
    }

    async fn one_range_per_primary(&self) -> Result<Vec<SlotRange>> {
        let reply: Vec<Vec<Value>> = self.query(cmd("CLUSTER").arg("SLOTS")).await?;
        let mut ranges = Vec::<SlotRange>::new();
        for fields in reply {
            let range = SlotRange::parse(&fields)?;
            if ranges.iter().all(|seen| seen.primary != range.primary) {
                ranges.push(range);
            }
        }
        Ok(ranges)
    }

    pub async fn query_at<T: FromRedisValue>(&self, slot: u16, command: &Cmd) -> RedisResult<T> {
        let Self::Cluster(mut connection) = self.clone() else {
            return self.query(command).await;
        };
        let route = Route::new(slot, SlotAddr::Master);
        let node = RoutingInfo::SingleNode(SingleNodeRoutingInfo::SpecificNode(route));
        let reply = connection.route_command(command.clone(), node).await?;
        Ok(T::from_redis_value(reply.extract_error()?)?)
    }
}

impl SlotRange {
    fn parse(fields: &[Value]) -> Result<Self> {
        let [first_slot, _last_slot, primary, replicas @ ..] = fields else {
            bail!("CLUSTER SLOTS is cut short");
        };
        Ok(Self {
            first_slot: u16::from_redis_value_ref(first_slot)?,
            primary: Address::parse(primary)?,
            replicas: replicas.iter().map(Address::parse).collect::<Result<_>>()?,
        })
    }
}

impl Address {
    fn parse(node: &Value) -> Result<Self> {
        let Some([host, port, ..]) = node.as_sequence() else {
            bail!("CLUSTER SLOTS is cut short");
        };
        let host = Option::<String>::from_redis_value_ref(host)?;
        Ok(Self {
            host: host.filter(|host| !host.is_empty()),
            port: u16::from_redis_value_ref(port)?,
        })
    }
}
