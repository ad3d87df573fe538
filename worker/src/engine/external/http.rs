//! A client for an engine's HTTP server.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use baton_protocol::FleetToken;
use futures::{Stream, stream};
use reqwest::header::HeaderMap;
use reqwest::{Method, RequestBuilder, Response};

use super::split::Split;
use crate::group::Rendezvous;

/// For calls other than generation.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Uvicorn closes a connection that has been idle for five seconds.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

/// Where an engine serves HTTP.
#[derive(Clone)]
pub struct Server {
    pub address: SocketAddr,
    /// Every request has it as its bearer token.
    pub key: String,
}

#[derive(Clone)]
pub struct HttpClient {
    client: reqwest::Client,
    pub server: Server,
    headers: HeaderMap,
}

pub fn free_port() -> Result<u16> {
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    Ok(listener.local_addr()?.port())
}

impl Server {
    /// On loopback, unless data-parallel ranks on other nodes must reach it.
    pub fn choose(split: Split, rendezvous: Option<&Rendezvous>) -> Result<Self> {
        Ok(match rendezvous {
            Some(rendezvous) if split.data > 1 => Self {
                address: rendezvous.server_address(),
                key: rendezvous.key.clone(),
            },
            _ => Self {
                address: (Ipv4Addr::LOCALHOST, free_port()?).into(),
                key: FleetToken::generate()?,
            },
        })
    }
}

impl HttpClient {
    pub fn new(server: Server) -> Result<Self> {
        let client = crate::tls::local_http_client()
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build()?;
        Ok(Self {
            client,
            server,
            headers: HeaderMap::new(),
        })
    }

    /// Every request then has this header.
    pub fn with_header(mut self, name: &'static str, value: usize) -> Self {
        self.headers.insert(name, value.into());
        self
    }

    pub async fn get(&self, path: &str) -> Result<String> {
        let request = self.request(Method::GET, path).timeout(CALL_TIMEOUT);
        Ok(request.send().await?.error_for_status()?.text().await?)
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.request(Method::POST, path)
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("http://{}{path}", self.server.address);
        let request = self.client.request(method, url);
        request
            .headers(self.headers.clone())
            .bearer_auth(&self.server.key)
    }
}

/// The JSON objects in a stream of server-sent events, unparsed.
pub fn json_events(response: Response) -> impl Stream<Item = Result<Vec<u8>>> {
    let reader = EventReader {
        response,
        unread: Vec::new(),
    };
    stream::try_unfold(reader, async |mut reader| {
        let event = reader.next().await?;
        Ok(event.map(|event| (event, reader)))
    })
}

struct EventReader {
    response: Response,
    unread: Vec<u8>,
}

impl EventReader {
    async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        // The first event repeats the prompt, so it can be long. No byte is searched twice.
        let mut searched = 0;
        loop {
            let Some(offset) = self.unread[searched..]
                .iter()
                .position(|byte| *byte == b'\n')
            else {
                searched = self.unread.len();
                match self.response.chunk().await? {
                    Some(bytes) => self.unread.extend(bytes),
                    None => return Ok(None),
                }
                continue;
            };
            let line: Vec<u8> = self.unread.drain(..=searched + offset).collect();
            searched = 0;
            if let Some(data) = line.strip_prefix(b"data: ")
                && data.starts_with(b"{")
            {
                return Ok(Some(data.to_vec()));
            }
        }
    }
}
