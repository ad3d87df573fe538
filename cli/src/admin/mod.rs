//! The commands that talk to a router's admin port.

pub mod clear;
mod connection;
pub mod explain;
pub mod status;

use std::time::Duration;

use anyhow::Result;

/// For routers, which are never behind the proxy that the environment may name.
pub fn local_client() -> Result<reqwest::Client> {
    Ok(baton_worker::download::http_client()
        .no_proxy()
        .timeout(Duration::from_secs(60))
        .build()?)
}
