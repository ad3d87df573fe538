use serde_json::json;

use super::*;

fn render(jinja_file: &str, config: Value, mut variables: Value) -> Result<String, String> {
    let variables = variables.as_object_mut().unwrap();
    variables
        .entry("messages")
        .or_insert(json!([{"role": "user", "content": "hi"}]));
    ChatTemplate::new(jinja_file, &config)?.render(variables)
}

/// `tests/record.py` writes the file. With `BATON_TEMPLATE_RECORDING`, it is one made from other templates.
#[test]
fn templates_render_as_transformers_renders_them() {
    let other = std::env::var("BATON_TEMPLATE_RECORDING")
        .map(|path| std::fs::read_to_string(path).unwrap());
    let recording: Value = serde_json::from_str(
        other
            .as_deref()
            .unwrap_or(include_str!("tests/recording.json")),
    )
    .unwrap();
    let config = json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>"});
    let mut differences = Vec::new();
    for (name, case) in recording["templates"].as_object().unwrap() {
        for (variables, expected) in recording["conversations"]
            .as_array()
            .unwrap()
            .iter()
            .zip(case["rendered"].as_array().unwrap())
        {
            let found = render(
                case["source"].as_str().unwrap(),
                config.clone(),
                variables.clone(),
            );
            if expected
                .as_str()
                .is_some_and(|expected| found.as_deref() != Ok(expected))
            {
                differences.push(format!("{name}: {found:?} is not {expected}"));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn the_file_wins_then_the_entry_for_the_request() {
    let config = json!({"chat_template": [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]});
    assert_eq!(render("file", config.clone(), json!({})).unwrap(), "file");
    assert_eq!(render("", config.clone(), json!({})).unwrap(), "plain");
    assert_eq!(render("", config, json!({"tools": [{}]})).unwrap(), "tools");
    assert!(
        render("", Value::Null, json!({}))
            .unwrap_err()
            .contains("no chat template")
    );
}

#[test]
fn a_raised_exception_reaches_the_client() {
    let refusal = render(
        "{{ raise_exception('Roles must alternate') }}",
        Value::Null,
        json!({}),
    )
    .unwrap_err();
    assert!(refusal.ends_with("Roles must alternate"));
}

#[test]
fn a_template_without_tools_gets_them_as_text() {
    let call = json!({"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]});
    let variables =
        json!({"tools": [{"name": "f"}], "messages": [call, {"role": "tool", "content": "7"}]});
    let text = render(
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}",
        Value::Null,
        variables,
    )
    .unwrap();
    assert!(
        text.starts_with(
            "[system]These functions are available:\n<tools>\n{\"name\": \"f\"}\n</tools>"
        ),
        "{text}"
    );
    assert!(
        text.ends_with("{\"name\": \"f\", \"arguments\": {}}\n</tool_call>[user]<tool_response>\n7\n</tool_response>")
    );
}
