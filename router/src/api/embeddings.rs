//! OpenAI's embeddings. Each input is a choice of its own, and so is placed and retried by itself.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request as HttpRequest, State};
use axum::response::Response;
use axum::routing::post;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::dialect::Dialect;
use super::openai::OpenAi;
use super::shape::Shape;
use super::{Edge, exchange, json, prompts, surrogates};
use crate::pipeline::{Error, Event, FieldNames, Purpose, Request, Summary};

const FIELDS: FieldNames = FieldNames {
    prompt: "input",
    ..FieldNames::USUAL
};
/// How far from 1 rounding to 16 bits leaves the length of a vector that has been normalised.
const LENGTH_TOLERANCE: f32 = 0.02;

#[derive(Deserialize)]
struct Body<'a> {
    model: Option<String>,
    #[serde(borrow)]
    input: Option<&'a RawValue>,
    dimensions: Option<usize>,
    encoding_format: Option<Encoding>,
    // These are vLLM's.
    add_special_tokens: Option<bool>,
    cache_salt: Option<String>,
    truncate_prompt_tokens: Option<Value>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    #[default]
    Float,
    Base64,
}

struct Embeddings {
    dimensions: Option<usize>,
    encoding: Encoding,
}

#[derive(Serialize)]
struct ListJson<'a> {
    object: &'static str,
    data: Vec<EmbeddingJson>,
    model: &'a str,
    usage: Value,
}

#[derive(Serialize)]
struct EmbeddingJson {
    object: &'static str,
    index: usize,
    embedding: Encoded,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Encoded {
    Numbers(Vec<f32>),
    Text(String),
}

pub(super) fn routes() -> Router<Arc<Edge>> {
    Router::new().route("/v1/embeddings", post(embed))
}

async fn embed(State(edge): State<Arc<Edge>>, http: HttpRequest) -> Response {
    let pipeline = &edge.pipeline;
    let parse = |body: &[u8]| Embeddings::parse((), body);
    let respond = |arrival, dialect| exchange::respond_whole(pipeline, arrival, dialect);
    exchange::handle::<OpenAi, _, _>(pipeline, http, parse, respond).await
}

impl Dialect for Embeddings {
    type Conventions = OpenAi;
    type Route = ();

    fn parse((): (), bytes: &[u8]) -> Result<(Request, Self), Error> {
        Shape::of_body(bytes, Some(FIELDS.prompt))?;
        let bytes = surrogates::repair(bytes);
        let body: Body = json::read(&bytes)?;
        if body.dimensions == Some(0) {
            return Err(Error::breaks_rule("dimensions", "must be at least 1"));
        }
        if body.truncate_prompt_tokens.is_some() {
            let field = "truncate_prompt_tokens";
            return Err(Error::unsupported(field, format_args!("`{field}`")));
        }
        let model = json::required_model(body.model)?;
        let request = Request {
            purpose: Purpose::Embed,
            add_special_tokens: body.add_special_tokens.unwrap_or(true),
            cache_salt: body.cache_salt.unwrap_or_default(),
            ..Request::new(model, prompts::read(FIELDS.prompt, body.input)?, FIELDS)
        };
        let dialect = Self {
            dimensions: body.dimensions,
            encoding: body.encoding_format.unwrap_or_default(),
        };
        Ok((request, dialect))
    }

    fn whole_body(self, summary: &Summary, choices: Vec<Event>) -> Result<Vec<u8>, Error> {
        let mut data = Vec::with_capacity(choices.len());
        for mut choice in choices {
            if let Some(dimensions) = self.dimensions {
                shorten(&mut choice.embedding, dimensions)?;
            }
            data.push(EmbeddingJson {
                object: "embedding",
                index: choice.choice,
                embedding: self.encoding.apply(choice.embedding),
            });
        }
        let tokens = summary.usage.prompt;
        Ok(json::to_bytes(&ListJson {
            object: "list",
            data,
            model: &summary.model,
            usage: json!({"prompt_tokens": tokens, "total_tokens": tokens}),
        }))
    }
}

impl Encoding {
    fn apply(self, vector: Vec<f32>) -> Encoded {
        match self {
            Self::Float => Encoded::Numbers(vector),
            Self::Base64 => {
                let bytes = vector.iter().flat_map(|number| number.to_le_bytes());
                Encoded::Text(STANDARD.encode(Vec::from_iter(bytes)))
            }
        }
    }
}

/// As OpenAI does: keeps the first numbers, and a vector of length 1 gets that length again.
fn shorten(vector: &mut Vec<f32>, dimensions: usize) -> Result<(), Error> {
    if dimensions > vector.len() {
        let rule = format_args!("must be at most {} for this model", vector.len());
        return Err(Error::breaks_rule("dimensions", rule));
    }
    let length = |vector: &[f32]| vector.iter().map(|x| x * x).sum::<f32>().sqrt();
    let was_normalised = (length(vector) - 1.0).abs() < LENGTH_TOLERANCE;
    vector.truncate(dimensions);
    if was_normalised {
        let length = length(vector).max(f32::MIN_POSITIVE);
        vector.iter_mut().for_each(|number| *number /= length);
    }
    Ok(())
}
