use serde_json::{Value, json};

use super::*;
use crate::pipeline::{Prompt, engine_body};

fn read(route: Route, changes: Value) -> Result<Request, Error> {
    let mut body = match route {
        Route::Chat => json!({"model": "m", "messages": [{"role": "user", "content": "a"}]}),
        Route::Completion => json!({"model": "m", "prompt": "a"}),
    };
    for (field, value) in changes.as_object().unwrap() {
        body[field] = value.clone();
    }
    let (request, _) = parse(route, body.to_string().as_bytes())?;
    request.check()?;
    Ok(request)
}

fn for_engine(request: &Request) -> Result<Value, Error> {
    let Prompt::Chat(chat) = &request.prompts[0] else {
        panic!("it is not a chat");
    };
    Ok(engine_body::of_chat(request, chat)?.into())
}

fn assert_names(outcome: Result<impl Sized, Error>, name: &str) {
    let error = outcome.err().unwrap_or_else(|| panic!("{name} is taken"));
    assert!(error.message.contains(name), "{name}: {}", error.message);
}

#[test]
fn a_field_of_vllm_that_does_not_work_is_refused_unless_it_asks_for_nothing() {
    for (field, harmless, refused) in [
        ("allowed_token_ids", Value::Null, json!([1])),
        ("bad_words", json!([]), json!(["a"])),
        ("chat_template", Value::Null, json!("a")),
        ("ec_transfer_params", Value::Null, json!({"a": 1})),
        ("include_stop_str_in_output", json!(false), json!(true)),
        ("kv_transfer_params", Value::Null, json!({"a": 1})),
        ("logprob_token_ids", json!([]), json!([1])),
        ("min_tokens", json!(0.0), json!(31)),
        ("priority", json!(0), json!(1)),
        ("prompt_embeds", Value::Null, json!("YQ==")),
        ("prompt_logprobs", Value::Null, json!(1)),
        ("repetition_detection", Value::Null, json!({"min_count": 2})),
        ("request_id", json!("a"), json!("a".repeat(257))),
        ("return_prompt_text", json!(false), json!(true)),
        ("return_weight_versions", json!(false), json!(true)),
        ("routed_experts_prompt_start", json!(0), json!(1)),
        ("stream_interval", json!(1), json!(2)),
        ("structured_outputs", Value::Null, json!({"regex": "a"})),
        ("suffix", json!(""), json!("a")),
        ("thinking_token_budget", json!(-1), json!(-2)),
        ("truncate_prompt_tokens", Value::Null, json!(1)),
        ("use_beam_search", json!(false), json!(true)),
        ("vllm_xargs", Value::Null, json!({"a": 1})),
        ("watermarking", json!(false), json!(true)),
    ] {
        for route in [Route::Chat, Route::Completion] {
            let with = |value| {
                read(
                    route,
                    json!({field: value, "stream": true, "max_tokens": 30}),
                )
            };
            assert!(with(&harmless).is_ok(), "{field}");
            assert_names(with(&refused), field);
        }
    }
}

#[test]
fn only_a_completion_can_echo() {
    let asking = json!({"echo": true});
    assert!(read(Route::Completion, asking.clone()).unwrap().echo);
    assert_names(read(Route::Chat, asking), "echo");
    assert!(read(Route::Chat, json!({"echo": false})).is_ok());
}

fn with_part(part: Value) -> Value {
    json!({"messages": [{"role": "user", "content": [part]}]})
}

#[test]
fn what_a_chat_cannot_have_is_refused_by_name() {
    for kind in [
        "input_audio",
        "audio_url",
        "video_url",
        "file",
        "image_embeds",
    ] {
        assert_names(read(Route::Chat, with_part(json!({"type": kind}))), kind);
    }
    let spoken = json!({"role": "assistant", "audio": {"id": "a"}});
    assert_names(read(Route::Chat, json!({"messages": [spoken]})), "audio");

    let scaling = json!({"mm_processor_kwargs": {"size": 1}});
    assert!(read(Route::Chat, scaling.clone()).is_ok());
    let mut image = with_part(json!({"type": "image_url", "image_url": {"url": "data:,"}}));
    image["mm_processor_kwargs"] = scaling["mm_processor_kwargs"].clone();
    assert_names(read(Route::Chat, image), "mm_processor_kwargs");

    let both = json!({"continue_final_message": true, "add_generation_prompt": true});
    assert_names(read(Route::Chat, both), "add_generation_prompt");
    let call = json!({"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]});
    let continued_call = json!({"continue_final_message": true, "messages": [call]});
    assert_names(read(Route::Chat, continued_call), "continue_final_message");

    let own_template = json!({"chat_template_kwargs": {"chat_template": "a"}});
    let request = read(Route::Chat, own_template).unwrap();
    assert_names(for_engine(&request), "chat_template_kwargs.chat_template");
}

#[test]
fn an_engine_gets_the_whole_chat_and_only_what_was_checked() {
    let call = |arguments| json!({"id": "x", "type": "function", "function": {"name": "f", "arguments": arguments}});
    let tool = |name| json!({"function": {"parameters": {}, "name": name}, "other": 1});
    let allowed = json!({"mode": "required", "tools": [{"function": {"name": "f"}}]});
    let body = json!({
        "messages": [
            {"role": "developer", "content": ["a", {"type": "input_text", "text": "b"}]},
            {"role": "user", "name": "me", "other": 1, "content": [
                {"type": "image_url", "image_url": "data:,1", "uuid": "shared"},
                {"type": "text", "text": "c", "video_url": "file:///"},
            ]},
            {"role": "assistant", "refusal": "d", "reasoning": {"type": "prompt_embeds"}},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "e"}]},
            {"role": "assistant", "reasoning_content": "f",
             "tool_calls": [call("{\"a\": \"\\ud83d\"}"), call("{\"a"), call("")]},
            {"role": "tool", "tool_call_id": "x", "content": "g"},
        ],
        "tools": [tool("f"), tool("g")],
        "tool_choice": "required",
        "parallel_tool_calls": false,
        "documents": [{"text": "h"}],
        "chat_template_kwargs": {"enable_thinking": false, "add_generation_prompt": false},
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}, "other": 1},
    });
    let standard_tool = |name| {
        let function = json!({"name": name, "description": null, "parameters": {}});
        json!({"type": "function", "function": function})
    };
    let format = json!({"name": "answer", "schema": {}});
    let mut expected = json!({
        "messages": [
            {"role": "developer", "content": [
                {"type": "text", "text": "a"},
                {"type": "text", "text": "b"},
            ]},
            {"role": "user", "name": "me", "content": [
                {"type": "image_url", "image_url": {"url": "data:,1"}},
                {"type": "text", "text": "c"},
            ]},
            {"role": "assistant", "content": "d"},
            {"role": "assistant", "content": "e"},
            {"role": "assistant", "content": "", "reasoning": "f",
             "tool_calls": [call("{\"a\":\"\u{fffd}\"}"), call("{\"a"), call("{}")]},
            {"role": "tool", "tool_call_id": "x", "content": "g"},
        ],
        "tools": [standard_tool("f"), standard_tool("g")],
        "tool_choice": "required",
        "parallel_tool_calls": false,
        "documents": [{"text": "h"}],
        "chat_template_kwargs": {"enable_thinking": false},
        "add_generation_prompt": false,
        "add_special_tokens": false,
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": format},
    });
    let mut request = read(Route::Chat, body).unwrap();
    assert_eq!(for_engine(&request).unwrap(), expected);

    request.asked_form.tool_choice = Some(json!({"allowed_tools": allowed}));
    expected["tools"] = json!([standard_tool("f")]);
    assert_eq!(for_engine(&request).unwrap(), expected);
}
