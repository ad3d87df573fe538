//! Lets one replica reconcile at a time, through a Lease in the operator's namespace.

use std::time::Duration;

use kube::Client;
use kube_lease_manager::{LeaseManager, LeaseManagerBuilder, LeaseManagerError};

const LEASE_SECONDS: u64 = 15;
/// The leader renews this long before its lease ends.
const RENEWAL_SECONDS: u64 = 5;
const RETRY: Duration = Duration::from_secs(2);

pub struct Candidate {
    pub lease: String,
    pub identity: String,
}

impl Candidate {
    /// Runs `work` whenever it leads, until `shutdown`. It then gives the lease up, so that another
    /// replica need not wait.
    pub(crate) async fn run<F: Future<Output = ()>>(
        self,
        client: Client,
        work: impl Fn() -> F,
        shutdown: impl Future<Output = ()>,
    ) {
        let mut manager = None;
        let campaign = async {
            loop {
                let Err(error) = self.campaign(&client, &mut manager, &work).await;
                tracing::warn!(%error, "cannot hold or watch the lease; not reconciling meanwhile");
                tokio::time::sleep(RETRY).await;
            }
        };
        tokio::select! {
            () = campaign => {}
            () = shutdown => {}
        }
        if let Some(manager) = manager {
            let _ = tokio::time::timeout(RETRY, manager.release()).await;
        }
    }

    async fn campaign<F: Future<Output = ()>>(
        &self,
        client: &Client,
        manager: &mut Option<LeaseManager>,
        work: impl Fn() -> F,
    ) -> Result<std::convert::Infallible, LeaseManagerError> {
        let builder = LeaseManagerBuilder::new(client.clone(), &self.lease)
            .with_namespace(client.default_namespace())
            .with_identity(&self.identity)
            .with_duration(LEASE_SECONDS)
            .with_grace(RENEWAL_SECONDS);
        let manager = manager.insert(builder.build().await?);
        loop {
            let leads = manager.changed().await?;
            if leads {
                tracing::info!("leading");
                tokio::select! {
                    lost = manager.changed() => { lost?; }
                    () = work() => {}
                }
            }
        }
    }
}
