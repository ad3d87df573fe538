//! One HTTP request through the pipeline and back, in any dialect.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::Request as HttpRequest;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::Response;
use tracing::Instrument;

use super::body;
use super::dialect::Dialect;
use super::status::{error_response, status_of};
use crate::pipeline::{Answer, BodySize, Caller, Error, ErrorKind, Pipeline};

/// Room for the usual server-sent event.
const EVENT_BYTES: usize = 256;

pub async fn serve<D: Dialect>(
    pipeline: Arc<Pipeline>,
    route: D::Route,
    http: HttpRequest,
) -> Response {
    let request_id = pipeline.new_request_id();
    let span = tracing::info_span!("request", request_id);
    let parent = http.headers().get("traceparent");
    let parent = parent.and_then(|header| header.to_str().ok());
    baton_protocol::trace::join(&span, parent.unwrap_or_default());

    let outcome = respond::<D>(&pipeline, route, &request_id, http)
        .instrument(span)
        .await;
    let mut response = outcome.unwrap_or_else(|error| {
        pipeline.metrics().count_response(status_of(error.kind));
        error_response::<D>(error)
    });
    set_header(response.headers_mut(), "x-request-id", &request_id);
    response
}

/// The tenant's name.
pub fn authenticate<D: Dialect>(pipeline: &Pipeline, headers: &HeaderMap) -> Result<String, Error> {
    pipeline.authenticate(D::api_key(headers)).ok_or_else(|| {
        let message = format_args!("The API key is missing or wrong. {}", D::KEY_ADVICE);
        Error::new(ErrorKind::Unauthenticated, message)
    })
}

async fn respond<D: Dialect>(
    pipeline: &Arc<Pipeline>,
    route: D::Route,
    request_id: &str,
    http: HttpRequest,
) -> Result<Response, Error> {
    let tenant = authenticate::<D>(pipeline, http.headers())?;
    // The reservation stays until this returns, since it stands for the parsed request too.
    let body::Received {
        bytes,
        reservation: _reservation,
    } = body::read(http.into_body()).await?;
    let caller = Caller {
        request_id: request_id.to_owned(),
        tenant,
        arrived: Instant::now(),
        body_size: BodySize::of(bytes.len()),
    };
    let parse = move || D::parse(route, &bytes);
    let (request, dialect) = pipeline.compute(caller.body_size, parse).await?;
    let is_streamed = request.is_streamed;
    let answer = pipeline.start(caller, request).await?;

    let mut headers = HeaderMap::new();
    let summary = &answer.summary;
    set_header(
        &mut headers,
        "x-baton-decode-worker",
        &summary.decode_worker,
    );
    if let Some(worker) = &summary.prefill_worker {
        set_header(&mut headers, "x-baton-prefill-worker", worker);
    }
    let body = if is_streamed {
        headers.insert(
            header::CONTENT_TYPE,
            HeaderValue::from_static("text/event-stream"),
        );
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        let stream = EventStream {
            pipeline: pipeline.clone(),
            answer,
            dialect,
            status: StatusCode::OK,
        };
        stream.into_body()
    } else {
        headers.insert(
            header::CONTENT_TYPE,
            HeaderValue::from_static("application/json"),
        );
        whole_body(pipeline, answer, dialect).await?
    };
    let mut response = Response::new(body);
    *response.headers_mut() = headers;
    Ok(response)
}

async fn whole_body<D: Dialect>(
    pipeline: &Pipeline,
    mut answer: Answer,
    dialect: D,
) -> Result<Body, Error> {
    let choices = answer.whole_choices().await?;
    let summary = answer.summary;
    // A token takes at least a byte.
    let size = BodySize::of(summary.usage.output);
    let write = move || Ok(dialect.whole_body(&summary, &choices));
    let json = pipeline.compute(size, write).await?;
    pipeline.metrics().count_response(StatusCode::OK);
    Ok(json.into())
}

/// When the client hangs up, this is dropped, and with it the work on the workers.
struct EventStream<D> {
    pipeline: Arc<Pipeline>,
    answer: Answer,
    dialect: D,
    /// What the stream is counted as when it ends. The status that was sent shows no later error.
    status: StatusCode,
}

impl<D: Dialect> EventStream<D> {
    fn into_body(self) -> Body {
        // Boxed, since it is moved at every event.
        let chunks = futures::stream::unfold(Box::new(self), async |mut stream| {
            let chunk = stream.next_chunk().await?;
            Some((Ok::<_, Infallible>(chunk), stream))
        });
        Body::from_stream(chunks)
    }

    async fn next_chunk(&mut self) -> Option<Vec<u8>> {
        let next = self.answer.next().await?;
        let summary = &self.answer.summary;
        let mut chunk = Vec::with_capacity(EVENT_BYTES);
        match next {
            Ok(event) => {
                self.dialect.write_event(summary, event, &mut chunk);
                if self.answer.has_ended() {
                    self.dialect.write_end(summary, &mut chunk);
                }
            }
            Err(error) => {
                self.status = status_of(error.kind);
                self.dialect.write_failure(error, &mut chunk);
            }
        }
        Some(chunk)
    }
}

impl<D> Drop for EventStream<D> {
    fn drop(&mut self) {
        self.pipeline.metrics().count_response(self.status);
    }
}

fn set_header(headers: &mut HeaderMap, name: &'static str, value: &str) {
    if let Ok(value) = HeaderValue::from_str(value) {
        headers.insert(name, value);
    }
}
