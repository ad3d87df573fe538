//! Accepts HTTP connections. Unlike `axum::serve`, it gives up on a client that never finishes
//! its headers.

use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;

/// It also ends an idle connection, so it is above the 60 s after which load balancers end theirs.
const HEADER_LIMIT: Duration = Duration::from_secs(75);

/// Returns once `shutdown` has come and the answers under way have been sent.
pub async fn serve(
    listener: TcpListener,
    routes: axum::Router,
    shutdown: impl Future<Output = ()>,
) {
    let connections = GracefulShutdown::new();
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEADER_LIMIT);
    let accept = async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    // Without this, a stream's small writes wait up to 40 ms for an ACK.
                    let _ = stream.set_nodelay(true);
                    let service = TowerToHyperService::new(routes.clone());
                    tokio::spawn(
                        connections.watch(http.serve_connection(TokioIo::new(stream), service)),
                    );
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    };
    tokio::select! {
        () = accept => {}
        () = shutdown => {}
    }
    drop(listener);
    connections.shutdown().await;
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn unfinished_headers_end_the_connection() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = tokio::net::TcpStream::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        client.write_all(b"GET / HTTP/1.1\r\nhost:").await.unwrap();
        tokio::spawn(serve(listener, axum::Router::new(), std::future::pending()));
        let ticking = async {
            for _ in 0..10_000 {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        let mut answer = Vec::new();
        tokio::select! {
            _ = client.read_to_end(&mut answer) => {}
            () = ticking => panic!("the connection is still open"),
        }
    }
}
