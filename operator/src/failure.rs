//! Why a reconcile could not finish.

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{}", api_message(.0))]
    Api(#[from] kube::Error),
    #[error("the {kind} {name} exists and belongs to something else")]
    NameTaken { kind: String, name: String },
    #[error("the resource has been deleted")]
    OwnerGone,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl Failure {
    /// Whether trying the same again cannot help.
    pub fn is_lasting(&self) -> bool {
        match self {
            Self::NameTaken { .. } => true,
            // An apply with a field that the kind lacks gets a 500.
            Self::Api(kube::Error::Api(status)) => {
                matches!(status.code, 400 | 422)
                    || status.message.contains("failed to create typed patch")
            }
            _ => false,
        }
    }
}

/// Whether somebody else created or changed the object first.
pub fn is_conflict(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 409)
}

fn api_message(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => other.to_string(),
    }
}
