//! The engine gets a copy of a LoRA's files, in a folder named after their digest. It may read them
//! again at any time, and the user's own folder may have other weights by then.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::files::{self, Origin};
use crate::download::Hub;
use crate::group::{Follower, FollowerLink, Topic};

#[derive(Clone)]
pub struct Copies {
    /// It has the same path on every node.
    folder: PathBuf,
    hub: Hub,
    followers: Arc<[Arc<FollowerLink>]>,
}

#[derive(Serialize, Deserialize)]
enum CopyCall {
    Make { origin: Origin, digest: String },
    Remove { digest: String },
}

impl Copies {
    /// Removes what an earlier run has left in the folder.
    pub fn new(folder: PathBuf, hub: Hub, followers: &[Arc<FollowerLink>]) -> Self {
        let folder = folder.join("baton-adapters");
        let _ = std::fs::remove_dir_all(&folder);
        Self {
            folder,
            hub,
            followers: followers.into(),
        }
    }

    /// Returns the copy's folder, once every node has it.
    pub(super) async fn make(&self, origin: &Origin, digest: &str) -> Result<PathBuf> {
        let source = origin.folder(&self.hub).await?;
        let copy = self.folder.join(digest);
        let (to, expected) = (copy.clone(), digest.to_owned());
        spawn_blocking(move || files::copy(&source, &to, &expected)).await??;
        let call = CopyCall::Make {
            origin: origin.clone(),
            digest: digest.to_owned(),
        };
        self.on_followers(&call).await?;
        Ok(copy)
    }

    pub(super) async fn remove(&self, digest: &str) {
        let _ = tokio::fs::remove_dir_all(self.folder.join(digest)).await;
        let digest = digest.to_owned();
        let _ = self.on_followers(&CopyCall::Remove { digest }).await;
    }

    async fn on_followers(&self, request: &CopyCall) -> Result<()> {
        let answers = self.followers.iter().map(async |follower| {
            let answer = follower
                .call(Topic::Loras, request, None)
                .answer::<()>()
                .await;
            answer.with_context(|| format!("on its follower {}", follower.joining.id))
        });
        try_join_all(answers).await.map(drop)
    }

    /// For a follower: does what its leader asks, until the link ends.
    pub async fn serve(self, follower: Arc<Follower>) {
        while let Some(call) = follower.next_call(Topic::Loras).await {
            let outcome = match call.request() {
                Ok(CopyCall::Make { origin, digest }) => {
                    self.make(&origin, &digest).await.map(drop)
                }
                Ok(CopyCall::Remove { digest }) => {
                    self.remove(&digest).await;
                    Ok(())
                }
                Err(error) => Err(error),
            };
            call.answer(outcome);
        }
    }
}
