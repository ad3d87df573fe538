//! What each release in `e2e/released` accepted, offered and stored, this commit must too.

mod chart;
mod commands;
mod http;
mod manifests;
mod protocol;
mod release;
mod schema;
mod stored;

use std::path::PathBuf;

use release::Release;

/// Writes the fixtures that come from running a release's binary.
#[tokio::test]
#[ignore = "run by `e2e/run record`"]
async fn record_a_release() {
    let folder = std::env::var_os("BATON_E2E_RECORD").expect("BATON_E2E_RECORD is not set");
    let release = Release::at(PathBuf::from(folder));
    commands::record(&release).await;
    http::record(&release).await;
    stored::record(&release).await;
}
