//! Reads a request's body, within limits that keep one client from costing the others anything.

use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use futures::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout_at};

use super::ApiError;

/// About four million tokens of English.
const MAX_BYTES: usize = 16 << 20;
/// A client reads its refusal only once it has sent everything, so this much is read and thrown away.
const DISCARD_BYTES: usize = 256 << 20;
/// Of all bodies together. Each has `SMALL_BYTES` besides, so that large ones never crowd out the usual ones.
const SHARED_BYTES: usize = 256 << 20;
const SMALL_BYTES: usize = 256 << 10;
const PATIENCE: Duration = Duration::from_secs(20);
const SLOWEST_BYTES_A_SECOND: f64 = 8192.0;

static MEMORY: Semaphore = Semaphore::const_new(SHARED_BYTES);

pub struct Bytes {
    pub bytes: Vec<u8>,
    _share: SemaphorePermit<'static>,
}

pub async fn read(body: Body) -> Result<Bytes, ApiError> {
    let too_large = || {
        ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("The body is larger than {} MiB.", MAX_BYTES >> 20),
        )
    };
    let declared = axum::body::HttpBody::size_hint(&body).lower() as usize;
    let nothing = MEMORY.try_acquire_many(0).expect("it is never closed");
    let mut kept = match declared {
        ..=MAX_BYTES => Ok(Bytes {
            bytes: Vec::with_capacity(declared.min(SMALL_BYTES)),
            _share: nothing,
        }),
        _ => Err(too_large()),
    };
    let (mut chunks, mut received, started) = (body.into_data_stream(), 0, Instant::now());
    while received.max(declared) <= DISCARD_BYTES {
        let earned = started + Duration::from_secs_f64(received as f64 / SLOWEST_BYTES_A_SECOND);
        let Ok(chunk) = timeout_at(earned.min(Instant::now()) + PATIENCE, chunks.next()).await
        else {
            return kept.and(Err(ApiError::new(
                StatusCode::REQUEST_TIMEOUT,
                "The body came too slowly.",
            )));
        };
        let Some(chunk) = chunk else { break };
        let chunk =
            chunk.map_err(|_| ApiError::new(StatusCode::BAD_REQUEST, "The body is cut short."))?;
        received += chunk.len();
        kept = kept.and_then(|mut kept| {
            if received > MAX_BYTES {
                return Err(too_large());
            }
            let more = MEMORY
                .try_acquire_many(chunk.len().min(received.saturating_sub(SMALL_BYTES)) as u32);
            kept._share.merge(
                more.map_err(|_| ApiError::overloaded("Too many large requests are under way."))?,
            );
            kept.bytes.extend_from_slice(&chunk);
            Ok(kept)
        });
    }
    kept
}

#[cfg(test)]
mod tests {
    use futures::stream;

    use super::*;

    async fn status_of_sending(chunks: usize, bytes: usize, pause: Duration) -> StatusCode {
        let chunks = stream::iter(0..chunks).then(move |_| async move {
            tokio::time::sleep(pause).await;
            Ok::<_, std::io::Error>(vec![b' '; bytes])
        });
        read(Body::from_stream(chunks))
            .await
            .map_or_else(|error| error.status, |_| StatusCode::OK)
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_link_is_waited_for_and_a_trickle_a_stall_or_a_flood_is_not() {
        let second = Duration::from_secs(1);
        assert_eq!(status_of_sending(200, 10_000, second).await, 200);
        assert_eq!(status_of_sending(200, 10, second).await, 408);
        assert_eq!(status_of_sending(2, 1 << 20, 30 * second).await, 408);
        assert_eq!(status_of_sending(17, 1 << 20, second).await, 413);
        assert_eq!(MEMORY.available_permits(), SHARED_BYTES);
    }
}
