//! The secret that routers and workers show each other.
//!
//! While it is being changed, some pods have the new token and some only the old. A pod that has
//! both accepts either, and offers both. It knows the old one from having had it, or from the
//! Secret's entry `previous`.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use tonic::{Request, Status};

const RELOAD_INTERVAL: Duration = Duration::from_secs(2);
/// Kubelets bring a changed Secret to their pods at different times, up to about two minutes apart.
const OVERLAP: Duration = Duration::from_secs(180);
/// The file beside the token's, and the Secret's entry.
pub const PREVIOUS_TOKEN_KEY: &str = "previous";
/// As `authorization`, for the previous token.
pub const PREVIOUS_TOKEN_HEADER: &str = "x-baton-previous-authorization";
const HEADERS: [&str; 2] = ["authorization", PREVIOUS_TOKEN_HEADER];

#[derive(Clone)]
pub struct FleetToken(Arc<RwLock<Tokens>>);

struct Tokens {
    current: String,
    /// From its file.
    listed_previous: Option<String>,
    replaced: Option<ReplacedToken>,
}

struct ReplacedToken {
    token: String,
    replaced_at: Instant,
}

impl FleetToken {
    pub fn generate() -> io::Result<String> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    pub fn fixed(token: &str) -> Self {
        Self(Arc::new(RwLock::new(Tokens {
            current: token.to_owned(),
            listed_previous: None,
            replaced: None,
        })))
    }

    /// Reads `path` now, and again in the background for as long as the token is in use.
    pub fn from_file(path: PathBuf) -> io::Result<Self> {
        let token = Self::fixed(&read(&path)?);
        let previous_path = path.with_file_name(PREVIOUS_TOKEN_KEY);
        token.0.write().listed_previous = read(&previous_path).ok();
        let in_use = Arc::downgrade(&token.0);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(RELOAD_INTERVAL).await;
                let Some(tokens) = in_use.upgrade() else {
                    return;
                };
                let listed_previous = read(&previous_path).ok();
                tokens.write().listed_previous = listed_previous;
                match read(&path) {
                    Ok(latest) => Self(tokens).replace(latest),
                    Err(error) => tracing::debug!(%error, "keeping the last fleet token"),
                }
            }
        });
        Ok(token)
    }

    fn replace(&self, latest: String) {
        let mut tokens = self.0.write();
        if tokens.current != latest {
            tokens.replaced = Some(ReplacedToken {
                token: std::mem::replace(&mut tokens.current, latest),
                replaced_at: Instant::now(),
            });
        }
    }

    /// The token that others may still have, if it is being changed.
    pub fn previous(&self) -> Option<Self> {
        let tokens = self.0.read();
        let listed = tokens
            .listed_previous
            .as_ref()
            .filter(|listed| **listed != tokens.current);
        let replaced = tokens
            .replaced
            .as_ref()
            .filter(|replaced| replaced.replaced_at.elapsed() < OVERLAP);
        Some(Self::fixed(
            listed.or(replaced.map(|replaced| &replaced.token))?,
        ))
    }

    /// The token in a fixed size, for the block transfer's header.
    pub fn digest(&self) -> [u8; 32] {
        blake3::hash(self.0.read().current.as_bytes()).into()
    }

    /// `blake3::Hash` compares in constant time.
    pub fn accepts_digest(&self, digest: [u8; 32]) -> bool {
        let shown = blake3::Hash::from(digest);
        shown == self.digest()
            || self
                .previous()
                .is_some_and(|previous| shown == previous.digest())
    }

    /// Checks the value of an `authorization` header.
    pub fn accepts_header(&self, header: &[u8]) -> bool {
        header
            .strip_prefix(b"Bearer ")
            .is_some_and(|token| self.accepts_digest(blake3::hash(token).into()))
    }

    /// A gRPC interceptor for servers.
    pub fn check(&self, request: Request<()>) -> Result<Request<()>, Status> {
        let mut shown = HEADERS
            .iter()
            .filter_map(|name| request.metadata().get(*name));
        if !shown.any(|header| self.accepts_header(header.as_bytes())) {
            return Err(Status::unauthenticated(
                "the fleet token is missing or wrong",
            ));
        }
        Ok(request)
    }
}

/// For gRPC clients.
impl tonic::service::Interceptor for FleetToken {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let tokens = std::iter::once(self.clone()).chain(self.previous());
        for (name, token) in HEADERS.into_iter().zip(tokens) {
            let header = format!("Bearer {}", token.0.read().current).parse();
            let header = header.map_err(|_| Status::internal("unprintable fleet token"))?;
            request.metadata_mut().insert(name, header);
        }
        Ok(request)
    }
}

fn read(path: &Path) -> io::Result<String> {
    let named = |error: &dyn std::fmt::Display| {
        io::Error::other(format!(
            "cannot use the fleet token {}: {error}",
            path.display()
        ))
    };
    let text = std::fs::read_to_string(path).map_err(|error| named(&error))?;
    let token = text.trim();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(named(&"it must be printable ASCII without spaces"));
    }
    Ok(token.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_changed_file_is_taken_up_and_the_last_token_overlaps() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "first\n").unwrap();
        let token = FleetToken::from_file(file.path().into()).unwrap();
        assert!(token.accepts_header(b"Bearer first"));
        assert!(!token.accepts_header(b"first") && !token.accepts_header(b"Bearer second"));
        for next in ["second", "", "third"] {
            std::fs::write(&file, next).unwrap();
            tokio::time::sleep(RELOAD_INTERVAL * 2).await;
        }
        assert!(token.accepts_header(b"Bearer third") && token.accepts_header(b"Bearer second"));
        assert!(!token.accepts_header(b"Bearer first") && !token.accepts_header(b"Bearer "));
    }
}
