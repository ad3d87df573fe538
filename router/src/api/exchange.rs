//! One HTTP request through the pipeline and back, in any dialect.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::Request as HttpRequest;
use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::Response;
use baton_crds::Tenant;
use tokio::sync::SemaphorePermit;
use tracing::Instrument;

use super::dialect::{Conventions, Dialect, Streaming};
use super::status::{add_quota_headers, error_response};
use super::{Edge, body, stream};
use crate::pipeline::{
    Answer, BodySize, Caller, Error, ErrorKind, Event, Pipeline, Request, Summary,
};

/// In a request it asks for a pool, and in a response it names the one that served.
const POOL_HEADER: &str = "x-baton-pool";

/// A request that has been authenticated and read.
pub struct Arrival {
    pub caller: Caller,
    pub request: Request,
    /// Its share of the memory for large bodies, which stands for the parsed request too.
    _reservation: SemaphorePermit<'static>,
}

impl Arrival {
    pub async fn start(self, pipeline: &Pipeline) -> Result<Answer, Error> {
        pipeline.start(self.caller, self.request).await
    }
}

/// Answers in one piece or as a stream, as the request asks.
pub(super) async fn serve<D: Streaming>(
    edge: Arc<Edge>,
    route: D::Route,
    http: HttpRequest,
) -> Response {
    let parse = move |body: &[u8]| D::parse(route, body);
    let respond = async |arrival: Arrival, dialect| {
        if arrival.request.is_streamed {
            stream::respond(&edge, arrival, dialect).await
        } else {
            respond_whole(&edge.pipeline, arrival, dialect).await
        }
    };
    handle::<D::Conventions, D, _>(&edge.pipeline, http, parse, respond).await
}

/// Does what every route does with a body: the key, the limits, the span and the errors.
pub async fn handle<
    C: Conventions,
    T: Send + 'static,
    F: Future<Output = Result<Response, Error>>,
>(
    pipeline: &Pipeline,
    http: HttpRequest,
    parse: impl FnOnce(&[u8]) -> Result<(Request, T), Error> + Send + 'static,
    respond: impl FnOnce(Arrival, T) -> F,
) -> Response {
    let request_id = pipeline.new_request_id();
    let span = tracing::info_span!("request", request_id, otel.kind = "server");
    let (head, body) = http.into_parts();
    let parent = head.headers.get("traceparent");
    let parent = parent.and_then(|header| header.to_str().ok());
    baton_protocol::trace::join(&span, parent.unwrap_or_default());

    let meter = pipeline.new_meter(&request_id, head.uri.path(), span.clone());
    let responding = async {
        let tenant = authenticate::<C>(pipeline, &head.headers).await?;
        meter.set_tenant(&tenant.name);
        let body::Received { bytes, reservation } = body::read(body).await?;
        let caller = Caller {
            request_id: request_id.clone(),
            tenant,
            asked_pool: head
                .headers
                .get(POOL_HEADER)
                .map(|name| String::from_utf8_lossy(name.as_bytes()).into()),
            arrived: Instant::now(),
            body_size: BodySize::of(bytes.len()),
            meter: meter.clone(),
        };
        let parsing = pipeline.compute(caller.body_size, move || parse(&bytes));
        let (request, wishes) = parsing.await?;
        let arrival = Arrival {
            caller,
            request,
            _reservation: reservation,
        };
        respond(arrival, wishes).await
    };
    let outcome = responding.instrument(span).await;
    let mut response = outcome.unwrap_or_else(error_response::<C>);
    if let Some(quota) = meter.quota() {
        add_quota_headers(response.headers_mut(), quota);
    }
    meter.set_status(response.status().as_u16());
    set_header(response.headers_mut(), "x-request-id", &request_id);
    response
}

pub async fn authenticate<C: Conventions>(
    pipeline: &Pipeline,
    headers: &HeaderMap,
) -> Result<Arc<Tenant>, Error> {
    pipeline
        .authenticate(C::api_key(headers))
        .await?
        .ok_or_else(|| {
            let message = format_args!("The API key is missing or wrong. {}", C::KEY_ADVICE);
            Error::new(ErrorKind::Unauthenticated, message)
        })
}

pub async fn respond_whole<D: Dialect>(
    pipeline: &Pipeline,
    arrival: Arrival,
    dialect: D,
) -> Result<Response, Error> {
    let mut answer = pipeline.start(arrival.caller, arrival.request).await?;
    let choices = answer.whole_choices().await?;
    let summary = answer.summary;
    let headers = worker_headers(&summary);
    let size = BodySize::of(choices.iter().map(Event::least_bytes).sum());
    let write = move || dialect.whole_body(&summary, choices);
    let mut response = json_response(pipeline.compute(size, write).await?);
    response.headers_mut().extend(headers);
    Ok(response)
}

pub fn json_response(json: Vec<u8>) -> Response {
    let mut response = Response::new(json.into());
    let kind = HeaderValue::from_static("application/json");
    response.headers_mut().insert(header::CONTENT_TYPE, kind);
    response
}

pub fn worker_headers(summary: &Summary) -> HeaderMap {
    let mut headers = HeaderMap::new();
    set_header(
        &mut headers,
        "x-baton-decode-worker",
        &summary.decode_worker,
    );
    set_header(&mut headers, POOL_HEADER, &summary.pool);
    set_header(&mut headers, "x-baton-revision", &summary.revision.name);
    if let Some(worker) = &summary.prefill_worker {
        set_header(&mut headers, "x-baton-prefill-worker", worker);
    }
    headers
}

fn set_header(headers: &mut HeaderMap, name: &'static str, value: &str) {
    if let Ok(value) = HeaderValue::from_str(value) {
        headers.insert(name, value);
    }
}
