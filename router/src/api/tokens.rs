//! `/tokenize` and `/detokenize`, as vLLM has them.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request as HttpRequest, State};
use axum::response::Response;
use axum::routing::post;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::exchange::{self, Arrival};
use super::openai::{self, OpenAi};
use super::shape::Shape;
use super::{Edge, json};
use crate::pipeline::{
    BodySize, Error, ErrorKind, FieldNames, Pipeline, Prompt, Request, Tokenized,
};
use crate::text::TextModel;

/// Decoding as many takes about a second.
const MAX_DECODED_TOKENS: usize = 1 << 20;

#[derive(Serialize)]
struct TokensJson<'a> {
    count: usize,
    max_model_len: u32,
    tokens: &'a [u32],
    token_strs: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct DetokenizeBody {
    model: Option<String>,
    tokens: Vec<u32>,
}

pub(super) fn routes() -> Router<Arc<Edge>> {
    Router::new()
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
}

async fn tokenize(State(edge): State<Arc<Edge>>, http: HttpRequest) -> Response {
    let pipeline = &edge.pipeline;
    let respond = async |arrival, wants_names: bool| {
        let Tokenized { tokens, pinned } = tokens_of(pipeline, arrival).await?;
        let size = BodySize::of(tokens.len());
        let write = move || {
            let mut token_strs = None;
            if wants_names {
                let encoder = &usable(&pinned.revision.text)?.encoder;
                let name = |token: &u32| encoder.token_name(*token).unwrap_or_default();
                token_strs = Some(tokens.iter().map(name).collect());
            }
            Ok(json::to_bytes(&TokensJson {
                count: tokens.len(),
                max_model_len: pinned.context,
                tokens: &tokens,
                token_strs,
            }))
        };
        Ok(exchange::json_response(
            pipeline.compute(size, write).await?,
        ))
    };
    exchange::handle::<OpenAi, _, _>(pipeline, http, openai::parse_for_tokenizing, respond).await
}

async fn detokenize(State(edge): State<Arc<Edge>>, http: HttpRequest) -> Response {
    let pipeline = &edge.pipeline;
    let respond = async |arrival, ()| {
        let Tokenized { tokens, pinned } = tokens_of(pipeline, arrival).await?;
        let size = BodySize::of(tokens.len());
        let write = move || {
            let prompt = usable(&pinned.revision.text)?.encoder.decode(&tokens);
            Ok(json::to_bytes(&json!({"prompt": prompt})))
        };
        Ok(exchange::json_response(
            pipeline.compute(size, write).await?,
        ))
    };
    exchange::handle::<OpenAi, _, _>(pipeline, http, parse_for_detokenizing, respond).await
}

fn parse_for_detokenizing(bytes: &[u8]) -> Result<(Request, ()), Error> {
    let fields = FieldNames {
        prompt: "tokens",
        ..FieldNames::USUAL
    };
    Shape::of_body(bytes, Some(fields.prompt))?;
    let body: DetokenizeBody = json::read(bytes)?;
    if body.tokens.len() > MAX_DECODED_TOKENS {
        let rule = format_args!("must have at most {MAX_DECODED_TOKENS} ids");
        return Err(Error::breaks_rule(fields.prompt, rule));
    }
    let prompts = vec![Prompt::Tokens(body.tokens)];
    Ok((
        Request::new(body.model.unwrap_or_default(), prompts, fields),
        (),
    ))
}

/// vLLM has one model, so its clients may leave the name out.
async fn tokens_of(pipeline: &Pipeline, arrival: Arrival) -> Result<Tokenized, Error> {
    let mut request = arrival.request;
    if request.model.is_empty() {
        let mut models = pipeline.models(&arrival.caller.tenant);
        models.retain(|_, model| model.parent.is_none());
        let only = models.pop_first().filter(|_| models.is_empty());
        request.model = json::required_model(only.map(|(name, _)| name))?;
    }
    pipeline.tokenize(arrival.caller, request).await
}

fn usable(text: &TextModel) -> Result<&TextModel, Error> {
    let Some(problem) = &text.tokenizer_problem else {
        return Ok(text);
    };
    let message = format_args!("Only the engine can read this model's tokens: {problem}.");
    Err(Error::new(ErrorKind::Unsupported, message))
}
