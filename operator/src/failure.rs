//! Why a reconcile could not finish.

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{}", api_message(.0))]
    Api(#[from] kube::Error),
    #[error("the {kind} {name} exists and belongs to something else")]
    NameTaken { kind: String, name: String },
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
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
