//! Sends an answer as server-sent events, and keeps proxies from taking it for dead.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::Response;
use futures::future::BoxFuture;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, timeout_at};
use tracing::Instrument;

use super::Edge;
use super::dialect::Streaming;
use super::exchange::{Arrival, worker_headers};
use super::status::status_of;
use crate::pipeline::{Answer, Error, Event, Meter};

/// Room for the usual server-sent event.
const EVENT_BYTES: usize = 256;
/// A stream that has sent nothing between two checks gets a comment, so it is never silent for
/// twice this long. A timer that restarted at each token would cost more.
const SILENCE_CHECK: Duration = Duration::from_millis(2500);
const KEEP_ALIVE: &[u8] = b": keep-alive\n\n";

/// When the client hangs up, this is dropped, and with it the work on the workers.
struct EventStream<D> {
    meter: Arc<Meter>,
    stage: Stage,
    dialect: D,
    silence_checks: Interval,
    /// Since the last check.
    has_sent: bool,
}

enum Stage {
    /// The headers have been sent before the first token.
    Starting(BoxFuture<'static, Result<Answer, Error>>),
    Running(Box<Answer>),
    Refused,
}

pub(super) async fn respond<D: Streaming>(
    edge: &Arc<Edge>,
    arrival: Arrival,
    dialect: D,
) -> Result<Response, Error> {
    let mut first_check = Instant::now();
    let mut headers = HeaderMap::new();
    let meter = arrival.caller.meter.clone();
    let stage = begin(edge, arrival).await?;
    if let Stage::Running(answer) = &stage {
        headers = worker_headers(&answer.summary);
        first_check = Instant::now() + SILENCE_CHECK;
    }
    headers.insert(
        header::CONTENT_TYPE,
        HeaderValue::from_static("text/event-stream"),
    );
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    // nginx would otherwise hold events back until its buffer is full.
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));

    let mut silence_checks = interval_at(first_check, SILENCE_CHECK);
    silence_checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let stream = EventStream {
        meter,
        stage,
        dialect,
        silence_checks,
        has_sent: false,
    };
    let mut response = Response::new(stream.into_body());
    *response.headers_mut() = headers;
    Ok(response)
}

/// Waits for the first token, for as long as the Router lets the headers wait.
async fn begin(edge: &Arc<Edge>, arrival: Arrival) -> Result<Stage, Error> {
    let Some(patience) = edge.send_headers_after else {
        return Ok(Stage::Running(Box::new(
            arrival.start(&edge.pipeline).await?,
        )));
    };
    let deadline = arrival.caller.arrived + patience;
    let edge = edge.clone();
    let mut starting =
        Box::pin(async move { arrival.start(&edge.pipeline).await }.in_current_span());
    Ok(match timeout_at(deadline.into(), &mut starting).await {
        Ok(answer) => Stage::Running(Box::new(answer?)),
        Err(_) => Stage::Starting(starting),
    })
}

impl Stage {
    /// Nothing is lost if this is dropped before it returns.
    async fn next(&mut self) -> Option<Result<Event, Error>> {
        loop {
            match self {
                Self::Running(answer) => return answer.next().await,
                Self::Refused => return None,
                Self::Starting(starting) => match starting.await {
                    Ok(answer) => *self = Self::Running(Box::new(answer)),
                    Err(error) => {
                        *self = Self::Refused;
                        return Some(Err(error));
                    }
                },
            }
        }
    }
}

impl<D: Streaming> EventStream<D> {
    fn into_body(self) -> Body {
        // Boxed, since it is moved at every event.
        let chunks = futures::stream::unfold(Box::new(self), async |mut stream| {
            let chunk = stream.next_chunk().await?;
            Some((Ok::<_, Infallible>(chunk), stream))
        });
        Body::from_stream(chunks)
    }

    async fn next_chunk(&mut self) -> Option<Vec<u8>> {
        loop {
            tokio::select! {
                biased;
                next = self.stage.next() => {
                    let chunk = self.write(next?);
                    // Tokens may be held back, as those of a call's name are.
                    if !chunk.is_empty() {
                        self.has_sent = true;
                        return Some(chunk);
                    }
                }
                _ = self.silence_checks.tick() => {
                    if !std::mem::take(&mut self.has_sent) {
                        return Some(KEEP_ALIVE.to_vec());
                    }
                }
            }
        }
    }

    fn write(&mut self, next: Result<Event, Error>) -> Vec<u8> {
        let mut chunk = Vec::with_capacity(EVENT_BYTES);
        match (next, &self.stage) {
            (Ok(event), Stage::Running(answer)) => {
                self.dialect.write_event(&answer.summary, event, &mut chunk);
                if answer.has_ended() {
                    self.dialect.write_end(&answer.summary, &mut chunk);
                }
            }
            (Ok(_), _) => unreachable!("only a running answer has events"),
            (Err(error), _) => {
                // The status that was sent shows no later error.
                self.meter.set_status(status_of(error.kind).as_u16());
                self.dialect.write_failure(error, &mut chunk);
            }
        }
        chunk
    }
}
