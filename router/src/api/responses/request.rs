//! Reads the body of a request for a response into the pipeline's request.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{NO_STATE, input, tools};
use crate::api::conversation::Conversation;
use crate::api::json::{self, Field};
use crate::api::shape::Shape;
use crate::api::surrogates;
use crate::pipeline::{
    AskedForm, Error, ErrorKind, FieldNames, MaxTokens, Request, SamplingOptions,
};

const FIELDS: FieldNames = FieldNames {
    prompt: "input",
    max_tokens: "max_output_tokens",
    format: "text.format",
    ..FieldNames::USUAL
};
const NO_LOGPROBS: &str = "For log-probabilities, use /v1/chat/completions.";

/// Unknown fields are ignored.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
    model: Option<String>,
    input: Value,
    instructions: Option<String>,
    tools: Value,
    tool_choice: Value,
    parallel_tool_calls: Option<bool>,
    text: Option<Map<String, Value>>,
    reasoning: Option<Reasoning>,
    max_output_tokens: Option<u32>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    stream: Option<bool>,
    metadata: Option<Map<String, Value>>,

    // These are vLLM's.
    top_k: Option<i64>,
    seed: Option<i64>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    ignore_eos: Option<bool>,
    cache_salt: Option<String>,
    chat_template_kwargs: Option<Map<String, Value>>,

    // These are refused, unless they ask for nothing.
    previous_response_id: Value,
    conversation: Value,
    prompt: Value,
    background: Option<bool>,
    moderation: Value,
    top_logprobs: Option<u32>,
    include: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Reasoning {
    effort: Option<String>,
}

/// Also gives the settings that a response repeats.
pub fn parse(bytes: &[u8]) -> Result<(Request, Value), Error> {
    let mut shape = Shape::of_body(bytes, None)?;
    let mut body: Body = json::read(&surrogates::repair(bytes))?;
    body.refuse_unsupported()?;
    let model = json::required_model(body.model.take())?;
    let effort = body.reasoning.take().and_then(|reasoning| reasoning.effort);
    let settings = body.settings(effort.as_deref());

    let mut variables = body.chat_template_kwargs.unwrap_or_default();
    if let Some(effort) = effort {
        variables.insert("reasoning_effort".into(), effort.into());
    }
    let format = body.text.and_then(|mut text| text.remove("format"));
    let format = Field::new(FIELDS.format, format.unwrap_or_default());
    let input = Field::new(FIELDS.prompt, body.input);
    let conversation = Conversation {
        messages: input::messages(body.instructions, input, &mut shape)?,
        tools: tools::functions(Field::new("tools", body.tools))?,
        form: AskedForm {
            tool_choice: tools::choice(Field::new("tool_choice", body.tool_choice))?,
            parallel_tool_calls: body.parallel_tool_calls,
            response_format: tools::format(format)?,
        },
        variables,
    };
    let max_tokens = body.max_output_tokens.map(MaxTokens::Asked);
    let request = Request {
        max_tokens: max_tokens.unwrap_or(MaxTokens::RestOfContext),
        sampling: SamplingOptions {
            temperature: body.temperature,
            top_p: body.top_p,
            top_k: body.top_k,
            presence_penalty: body.presence_penalty,
            frequency_penalty: body.frequency_penalty,
            repetition_penalty: body.repetition_penalty,
            seed: body.seed.map(i64::cast_unsigned),
            ..SamplingOptions::default()
        },
        ignore_eos: body.ignore_eos.unwrap_or(false),
        cache_salt: body.cache_salt.unwrap_or_default(),
        is_streamed: body.stream.unwrap_or(false),
        ..conversation.into_request(model, FIELDS)?
    };
    Ok((request, settings))
}

impl Body {
    fn refuse_unsupported(&self) -> Result<(), Error> {
        let mut included = self.include.iter().flatten();
        let includes_logprobs = included.any(|name| name == "message.output_text.logprobs");
        let has_previous = !self.previous_response_id.is_null();
        let refusals = [
            ("previous_response_id", has_previous, NO_STATE),
            ("conversation", !self.conversation.is_null(), NO_STATE),
            (
                "prompt",
                !self.prompt.is_null(),
                "Baton stores no prompts. Send its text in `instructions` or `input`.",
            ),
            (
                "background",
                self.background == Some(true),
                "Baton stores no responses. Stream the answer instead.",
            ),
            (
                "moderation",
                !self.moderation.is_null(),
                "Moderate in the client instead.",
            ),
            ("top_logprobs", self.top_logprobs > Some(0), NO_LOGPROBS),
            ("include", includes_logprobs, NO_LOGPROBS),
        ];
        let Some((field, _, advice)) = refusals.into_iter().find(|(_, is_asked, _)| *is_asked)
        else {
            return Ok(());
        };
        let message = format_args!("This `{field}` is not supported. {advice}");
        Err(Error::new(ErrorKind::Unsupported, message).in_field(field))
    }

    fn settings(&self, effort: Option<&str>) -> Value {
        let or = |given: &Value, default| match given {
            Value::Null => default,
            given => given.clone(),
        };
        // An f32 would be written with digits that the client did not send.
        let decimal = |number: f32| number.to_string().parse::<f64>().ok();
        let text = self.text.clone().map(Value::Object).unwrap_or_default();
        json!({
            "object": "response",
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata.clone().unwrap_or_default(),
            "parallel_tool_calls": self.parallel_tool_calls.unwrap_or(true),
            "previous_response_id": null,
            "reasoning": {"effort": effort, "summary": null},
            "store": false,
            "temperature": self.temperature.and_then(decimal),
            "text": {"format": or(&text["format"], json!({"type": "text"}))},
            "tool_choice": or(&self.tool_choice, json!("auto")),
            "tools": or(&self.tools, json!([])),
            "top_p": self.top_p.and_then(decimal),
            "truncation": "disabled",
        })
    }
}
