//! A slow stream through real nginx, which cuts a connection that is silent for 7 s.

use baton_e2e::{Api, Process, Reply, TinyModel, Up, eventually, free_port, pool, router};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::process::Command;

/// A step then takes 9 s.
const SPEEDUP: f64 = 0.001;

async fn stream_through_nginx(router_spec: Value) -> Reply {
    let model = TinyModel::new(1);
    let slow = json!({"engine": {"kind": "Simulated", "speedup": SPEEDUP}});
    let stack = Up::start(&[router(router_spec), pool("w", &model, slow)]).await;

    let folder = tempfile::tempdir().unwrap();
    let port = free_port();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
        http {{ access_log off; {temporary} server {{ listen 127.0.0.1:{port}; location / {{
            proxy_pass {}; proxy_http_version 1.1; proxy_read_timeout 7s;
        }} }} }}",
        stack.url
    );
    std::fs::write(folder.path().join("nginx.conf"), config).unwrap();
    let mut nginx = Command::new("nginx");
    nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]);
    let _nginx = Process::spawn(nginx.arg(folder.path()));
    let connect = async || TcpStream::connect(("127.0.0.1", port)).await.ok();
    eventually("nginx listens", connect).await;

    let proxied = Api::new(&format!("http://127.0.0.1:{port}"), "");
    let request = json!({"prompt": "a", "max_tokens": 2, "stream": true});
    proxied.try_ask(request).await
}

#[tokio::test]
async fn a_slow_stream_is_cut_only_while_its_headers_wait() {
    let (usual, early) = tokio::join!(
        stream_through_nginx(json!({})),
        stream_through_nginx(json!({"sendHeadersAfterSeconds": 1})),
    );
    assert_eq!(usual.status, 504);
    assert_eq!(early.status, 200);
    assert_eq!(early.token_ids().len(), 2, "{}", early.raw);
}
