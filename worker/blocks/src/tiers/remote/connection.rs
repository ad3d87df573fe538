//! A connection to Valkey or Redis: one server, or a cluster if the server says that it is part of one.

use anyhow::{Context, Result, anyhow};
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionInfo, FromRedisValue, IntoConnectionInfo, RedisResult,
    Value, cmd,
};

/// Where the shared pool is. It may hold a password, so it is never printed.
#[derive(Clone)]
pub struct Server(ConnectionInfo);

impl Server {
    pub fn new(url: &str, password: Option<&str>) -> Result<Self> {
        let info = url.into_connection_info();
        let info = info.map_err(|_| {
            anyhow!("kvCache.pool.url must be redis://HOST:PORT, or rediss://HOST:PORT for TLS")
        })?;
        let settings = info.redis_settings().clone();
        let settings = password.into_iter().fold(settings, |settings, password| {
            settings.set_password(password)
        });
        Ok(Self(info.set_redis_settings(settings)))
    }
}

/// It has no deadlines and does not retry. Callers do both.
#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    pub async fn open(Server(info): &Server) -> RedisResult<Self> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        let client = redis::Client::open(info.clone())?;
        let single = Self::Single(
            client
                .get_multiplexed_async_connection_with_config(&config)
                .await?,
        );
        single.ping().await?;
        // A user whose ACL denies INFO can still use a single server.
        if !single
            .query::<String>(cmd("INFO").arg("cluster"))
            .await
            .is_ok_and(|info| info.contains("cluster_enabled:1"))
        {
            return Ok(single);
        }
        // Following a moved slot takes a retry.
        let cluster = ClusterClient::builder([info.clone()])
            .retries(2)
            .min_retry_wait(1)
            .max_retry_wait(20)
            .build()?;
        Ok(Self::Cluster(cluster.get_async_connection().await?))
    }

    pub async fn ping(&self) -> RedisResult<()> {
        self.query(&cmd("PING")).await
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
        let mut primaries = Vec::new();
        for range in self
            .query::<Vec<Vec<Value>>>(cmd("CLUSTER").arg("SLOTS"))
            .await?
        {
            let (first_slot, primary) = range
                .first()
                .zip(range.get(2))
                .context("CLUSTER SLOTS is cut short")?;
            if primaries.iter().all(|(_, seen)| seen != primary) {
                primaries.push((u16::from_redis_value_ref(first_slot)?, primary.clone()));
            }
        }
        Ok(primaries.into_iter().map(|(slot, _)| slot).collect())
    }

    pub async fn query_at<T: FromRedisValue>(&self, slot: u16, command: &Cmd) -> RedisResult<T> {
        let Self::Cluster(connection) = self else {
            return self.query(command).await;
        };
        let node = RoutingInfo::SingleNode(SingleNodeRoutingInfo::SpecificNode(Route::new(
            slot,
            SlotAddr::Master,
        )));
        Ok(T::from_redis_value(
            connection
                .clone()
                .route_command(command.clone(), node)
                .await?
                .extract_error()?,
        )?)
    }
}
