//! Accepts HTTP connections. Unlike `axum::serve`, it gives up on a client that never finishes
//! its headers.

mod timeouts;

use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::io::InspectReader;

use self::timeouts::{IDLE_LIMIT, RequestTimer};

/// Returns once `shutdown` has come and the answers under way have been sent.
pub async fn serve(
    listener: TcpListener,
    routes: axum::Router,
    shutdown: impl Future<Output = ()>,
) {
    let connections = GracefulShutdown::new();
    let accept = async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => spawn_connection(stream, &routes, &connections),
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

fn spawn_connection(stream: TcpStream, routes: &axum::Router, connections: &GracefulShutdown) {
    // Without this, a stream's small writes wait up to 40 ms for an ACK.
    let _ = stream.set_nodelay(true);
    let timer = RequestTimer::default();
    let mut http = http1::Builder::new();
    http.timer(timer.clone()).header_read_timeout(IDLE_LIMIT);
    // For one small event, copying its parts together costs less than a vectored write.
    http.writev(false);
    let stream = InspectReader::new(stream, move |bytes| timer.note_read(bytes));
    let service = TowerToHyperService::new(routes.clone());
    tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(stream), service)));
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    const REQUEST: &str = "GET / HTTP/1.1\r\nhost: a\r\n\r\n";
    const UNFINISHED: &str = "GET / HTTP/1.1\r\nhost:";

    /// For a connection that sends these a second apart, and then nothing.
    async fn seconds_until_closed(messages: &[&str]) -> u32 {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        tokio::spawn(serve(listener, axum::Router::new(), std::future::pending()));
        for second in 0..10_000 {
            if let Some(message) = messages.get(second as usize) {
                client.write_all(message.as_bytes()).await.unwrap();
            }
            for _ in 0..10 {
                let step = Duration::from_millis(100);
                if tokio::time::timeout(step, client.read_to_end(&mut Vec::new()))
                    .await
                    .is_ok()
                {
                    return second;
                }
            }
        }
        panic!("the connection is still open");
    }

    #[tokio::test(start_paused = true)]
    async fn unfinished_headers_end_the_connection() {
        for messages in [&[UNFINISHED][..], &[REQUEST, UNFINISHED]] {
            let seconds = seconds_until_closed(messages).await;
            assert!((74..100).contains(&seconds), "{seconds}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_connection_outlasts_a_load_balancers() {
        let seconds = seconds_until_closed(&[REQUEST]).await;
        assert!((610..700).contains(&seconds), "{seconds}");
    }
}
