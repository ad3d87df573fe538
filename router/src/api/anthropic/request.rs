//! Reads the body of a request for a message into the pipeline's request.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::conversation;
use crate::api::conversation::{Conversation, tools};
use crate::api::json::{self, Field};
use crate::api::shape::Shape;
use crate::api::surrogates;
use crate::pipeline::{
    AskedForm, Error, ErrorKind, FieldNames, MaxTokens, Request, SamplingOptions,
};

const FIELDS: FieldNames = FieldNames {
    stop_strings: "stop_sequences",
    format: "output_config.format",
    ..FieldNames::USUAL
};
const NO_SERVER_TOOLS: &str =
    "Baton runs no tools. Offer it with an `input_schema`, and run it in the client.";

/// Unknown fields are ignored, as are `cache_control` and `metadata`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
    model: Option<String>,
    system: Value,
    messages: Value,
    tools: Value,
    tool_choice: Value,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// The name that `output_config.format` had in its beta.
    output_format: Value,
    max_tokens: Option<u32>,
    stop_sequences: Option<Vec<String>>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    stream: Option<bool>,
    mcp_servers: Option<Vec<Value>>,

    // These are vLLM's.
    cache_salt: Option<String>,
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Default, Deserialize)]
struct Thinking {
    r#type: ThinkingKind,
    budget_tokens: Option<u32>,
    display: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ThinkingKind {
    Enabled,
    Disabled,
    /// The model's template decides.
    #[default]
    #[serde(alias = "between_tools")]
    Adaptive,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OutputConfig {
    effort: Option<String>,
    format: Value,
}

/// Also gives `max_tokens`.
pub fn parse(bytes: &[u8]) -> Result<(Request, u32), Error> {
    let request = parse_for_counting(bytes)?;
    match request.max_tokens {
        MaxTokens::UpTo(max_tokens) => Ok((request, max_tokens)),
        _ => Err(Error::breaks_rule("max_tokens", "is required")),
    }
}

/// It need not have `max_tokens`.
pub fn parse_for_counting(bytes: &[u8]) -> Result<Request, Error> {
    Shape::of_body(bytes, None)?;
    let body: Body = json::read(&surrogates::repair(bytes))?;
    let model = json::required_model(body.model)?;
    if body.mcp_servers.is_some_and(|servers| !servers.is_empty()) {
        let message = format_args!("`mcp_servers` is not supported. {NO_SERVER_TOOLS}");
        return Err(Error::new(ErrorKind::Unsupported, message));
    }

    let thinking = body.thinking.unwrap_or_default();
    let output = body.output_config.unwrap_or_default();
    let mut variables = body.chat_template_kwargs.unwrap_or_default();
    switch_reasoning(&thinking, output.effort, &mut variables);
    let system = Field::new("system", body.system);
    let messages = conversation::messages(system, Field::new("messages", body.messages))?;
    if conversation::ends_in_a_prefill(&messages) {
        variables.insert("add_generation_prompt".into(), false.into());
        variables.insert("continue_final_message".into(), true.into());
    }
    let format = match output.format {
        Value::Null => Field::new("output_format", body.output_format),
        format => Field::new(FIELDS.format, format),
    };
    let forbids_parallel = body.tool_choice["disable_parallel_tool_use"].as_bool();
    let conversation = Conversation {
        messages,
        tools: functions(Field::new("tools", body.tools))?,
        form: AskedForm {
            tool_choice: tool_choice(Field::new("tool_choice", body.tool_choice))?,
            parallel_tool_calls: forbids_parallel.map(|forbids| !forbids),
            response_format: response_format(format)?,
        },
        variables,
    };
    let can_be_reached = |budget: &u32| Some(*budget) < body.max_tokens;
    Ok(Request {
        // Clients must give a figure, and so give a large one. Anthropic too cuts it to fit.
        max_tokens: body
            .max_tokens
            .map_or(MaxTokens::RestOfContext, MaxTokens::UpTo),
        thinking_token_budget: thinking.budget_tokens.filter(can_be_reached),
        include_reasoning: thinking.display.as_deref() != Some("omitted"),
        sampling: SamplingOptions {
            temperature: body.temperature,
            top_p: body.top_p,
            top_k: body.top_k,
            ..SamplingOptions::default()
        },
        stop_strings: body.stop_sequences.unwrap_or_default(),
        cache_salt: body.cache_salt.unwrap_or_default(),
        is_streamed: body.stream.unwrap_or(false),
        ..conversation.into_request(model, FIELDS)?
    })
}

fn switch_reasoning(
    thinking: &Thinking,
    mut effort: Option<String>,
    variables: &mut Map<String, Value>,
) {
    match thinking.r#type {
        ThinkingKind::Enabled => {
            variables.entry("enable_thinking").or_insert(true.into());
        }
        ThinkingKind::Disabled => effort = Some("none".into()),
        ThinkingKind::Adaptive => {}
    }
    if let Some(effort) = effort {
        variables.insert("reasoning_effort".into(), effort.into());
    }
}

fn functions(given: Field) -> Result<Vec<Value>, Error> {
    let each = given.items()?.map(|mut tool| match tool.kind() {
        "" | "custom" if tool.value["input_schema"].is_null() => tool.take("input_schema").schema(),
        "" | "custom" => tools::from_flat(tool, "input_schema"),
        _ => Err(tool.refuse_kind(NO_SERVER_TOOLS)),
    });
    each.collect()
}

fn tool_choice(mut given: Field) -> Result<Option<Value>, Error> {
    Ok(Some(match given.kind() {
        _ if given.value.is_null() => return Ok(None),
        mode @ ("auto" | "none") => mode.into(),
        "any" => "required".into(),
        "tool" => tools::named(given.take("name").string()?),
        _ => return Err(given.refuse_kind("Send `auto`, `any`, `tool` or `none`.")),
    }))
}

fn response_format(mut given: Field) -> Result<Option<Value>, Error> {
    match given.kind() {
        _ if given.value.is_null() => Ok(None),
        "json_schema" => Ok(Some(tools::format_of(given.take("schema").schema()?))),
        _ => Err(given.refuse_kind("Send `json_schema`.")),
    }
}
