use super::CallFormat::{Hermes, Llama3, Mistral};
use super::*;

fn reply_format(reasoning: Reasoning, format: Option<CallFormat>) -> ReplyFormat {
    let calls = format.map(|format| ExpectedCalls {
        format,
        names: ["f".into(), "g".into()].into(),
        parallel: true,
    });
    ReplyFormat { reasoning, calls }
}

fn read<'a>(reply_format: &ReplyFormat, pieces: impl IntoIterator<Item = &'a str>) -> Reply {
    let (mut reader, mut reply) = (ReplyReader::new(reply_format), Reply::default());
    pieces
        .into_iter()
        .for_each(|piece| reader.push(piece, &mut reply));
    reader.finish(&mut reply);
    reply
}

/// The reader's state after a prefix is the same however the prefix was cut, if it is for every cut into two. By
/// induction that covers every way of splitting.
fn read_in_every_way(reply_format: &ReplyFormat, text: &str) -> Reply {
    let state = |pieces: [&str; 2]| {
        let (mut reader, mut reply) = (ReplyReader::new(reply_format), Reply::default());
        pieces
            .into_iter()
            .for_each(|piece| reader.push(piece, &mut reply));
        (reader.stage, reader.held, reply)
    };
    for prefix in (0..=text.len()).filter_map(|end| text.get(..end)) {
        let whole = state([prefix, ""]);
        for (start, end) in (0..prefix.len()).filter_map(|cut| prefix.split_at_checked(cut)) {
            assert!(state([start, end]) == whole, "{start:?} then {end:?}");
        }
    }
    read(reply_format, [text])
}

#[test]
fn each_format_is_read_however_it_is_cut() {
    let both = r#"f{"a": "</tool_call>"} g{}"#;
    for (format, text, content, calls) in [
        (
            Hermes,
            "Sure.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"</tool_call>\"}}\n</tool_call>\n<tool_call>{\"name\": \"g\"}",
            "Sure.",
            both,
        ),
        (
            Hermes,
            r#"<tool_call>{"arguments": "{}", "name": "g"}</tool_call> Done. "#,
            "Done.",
            "g{}",
        ),
        (
            Llama3,
            r#" {"name": "f", "parameters": {"a": "</tool_call>"}}; {"name": "g", "parameters": {}}"#,
            "",
            both,
        ),
        (
            Llama3,
            r#"So <|python_tag|>{"name": "g", "parameters": {}}"#,
            "So",
            "g{}",
        ),
        (
            Mistral,
            r#"[TOOL_CALLS] [{"name": "f", "arguments": {"a": "</tool_call>"}}, {"name": "g"}]"#,
            "",
            both,
        ),
        (
            Mistral,
            r#"[TOOL_CALLS]f[CALL_ID]x[ARGS]{"a": "</tool_call>"}[TOOL_CALLS]g[ARGS]{}"#,
            "",
            both,
        ),
    ] {
        let reply = read_in_every_way(&reply_format(Reasoning::Possible, Some(format)), text);
        let found: Vec<_> = reply
            .calls
            .into_iter()
            .map(|call| call.name + &call.arguments)
            .collect();
        assert_eq!(
            (reply.content.as_str(), found.join(" ").as_str()),
            (content, calls),
            "{text}"
        );
    }
}

#[test]
fn what_is_not_a_call_stays_content() {
    for (format, text) in [
        (Hermes, "é <tool_call>{\"name\": \"f\", \"argu"),
        (Hermes, " a <tool_ca"),
        (Hermes, r#"<tool_call>{"name": "unknown"}</tool_call>"#),
        (Llama3, r#"{"name": "Ada"} "#),
        (Mistral, "[TOOL_CALLS][]"),
    ] {
        let reply = read_in_every_way(&reply_format(Reasoning::Possible, Some(format)), text);
        assert_eq!(
            reply,
            Reply {
                content: text.into(),
                ..Reply::default()
            }
        );
    }
}

#[test]
fn reasoning_is_set_apart() {
    for (reasoning, text, thought, content) in [
        (
            Reasoning::Possible,
            "\n<think>\nHm, <b>.\n</think>\n\nYes. ",
            "Hm, <b>.",
            "Yes. ",
        ),
        (Reasoning::Begun, " Hm </think>No", "Hm", "No"),
        (Reasoning::Begun, "cut short </thi", "cut short </thi", ""),
        (
            Reasoning::Possible,
            "a <think>b</think>",
            "",
            "a <think>b</think>",
        ),
        (Reasoning::Never, "<think>b</think>", "", "<think>b</think>"),
    ] {
        let reply = read_in_every_way(&reply_format(reasoning, None), text);
        assert_eq!([reply.reasoning, reply.content], [thought, content]);
    }
}

#[test]
fn random_text_reads_alike_in_pieces_and_loses_nothing() {
    let fragments = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<|python_tag|>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "<",
        "[",
        "]",
        "{",
        "}",
        "{}",
        r#"{"name": "f"}"#,
        "f",
        ";",
        " ",
        "\n",
        "é",
        "\"",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let text: String = (0..random.usize(..12))
            .map(|_| random.choice(fragments).unwrap())
            .collect();
        let reasoning = random
            .choice([Reasoning::Never, Reasoning::Possible, Reasoning::Begun])
            .unwrap();
        let reply_format = reply_format(reasoning, random.choice([Hermes, Llama3, Mistral]));
        let whole = read(&reply_format, [text.as_str()]);
        assert_eq!(
            read(&reply_format, text.split_inclusive(|_| random.bool())),
            whole,
            "{text:?}"
        );
        assert!(
            reasoning != Reasoning::Never || !whole.calls.is_empty() || whole.content == text,
            "{text:?}"
        );
    }
}

/// Were what is held searched again at every token, this would read terabytes and never end.
#[test]
fn long_runs_of_whitespace_or_of_openers_are_read_in_linear_time() {
    for (reasoning, start) in [
        (Reasoning::Possible, ""),
        (Reasoning::Never, "a"),
        (Reasoning::Begun, "a"),
    ] {
        let spaces = std::iter::repeat_n("                ", 300_000);
        let pieces = [start].into_iter().chain(spaces).chain(["b"]);
        let reply = read(&reply_format(reasoning, Some(Hermes)), pieces);
        let length = reply.reasoning.len() + reply.content.len();
        assert_eq!(length, start.len() + 16 * 300_000 + 1);
    }
    let openers = "[TOOL_CALLS]".repeat(300_000);
    let reply = read(&reply_format(Reasoning::Never, Some(Mistral)), [&*openers]);
    assert_eq!(reply.content, openers);
}
