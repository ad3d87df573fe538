//! Serving without a control plane.

use std::time::{Duration, Instant};

use baton_e2e::{Api, Signal, TinyModel, signal};
use serde_json::json;

use crate::kubectl::*;

#[tokio::test]
#[ignore = "`e2e/run outage` gives it a route to Services, and the API server's process"]
async fn no_request_fails_while_the_operator_and_the_api_server_are_stopped() {
    install_chart(&this_image()).await;
    provide_tiny_models().await;
    apply(list([
        tiny_pool(json!({"replicas": 2})),
        resource("Router", "tiny", json!({})),
    ]))
    .await
    .unwrap();
    run("kubectl wait baton --all --for=condition=Ready --timeout=180s").await;
    let service = get("service tiny").await;
    let ip = service["spec"]["clusterIP"].as_str().unwrap();
    let api = Api::new(&format!("http://{ip}:8000"), "");
    run("kubectl scale deployment baton-operator --replicas 0").await;
    run("kubectl wait pods -l app.kubernetes.io/name=baton --for=delete").await;

    let server = setting("BATON_E2E_API_SERVER_PID").parse().unwrap();
    let started = Instant::now();
    let mut served = 0;
    signal(server, Signal::STOP);
    while started.elapsed() < Duration::from_secs(60) {
        api.ask(TinyModel::request(served, 100, 100)).await;
        served += 1;
    }
    signal(server, Signal::CONT);
    println!("{served} requests were served, and none failed");
    remove_everything().await;
}
