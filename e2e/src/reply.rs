//! A router's response, read to its end.

use reqwest::header::HeaderMap;
use serde_json::{Value, json};

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub raw: String,
    /// The body, or each event of a stream. Empty if the body is not JSON.
    pub parts: Vec<Value>,
}

impl Reply {
    pub async fn read(response: reqwest::Response) -> Self {
        Self::read_on(Vec::new(), response).await
    }

    /// `start` is what has been read of the body already.
    pub async fn read_on(start: Vec<u8>, response: reqwest::Response) -> Self {
        let status = response.status().as_u16();
        let headers = response.headers().clone();
        let rest = response.bytes().await.unwrap();
        let raw = String::from_utf8([&start[..], &rest].concat()).unwrap();
        Self {
            status,
            headers,
            parts: parse_body(&raw),
            raw,
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    /// The worker that gave the first token.
    pub fn worker(&self) -> &str {
        self.header("x-baton-decode-worker").unwrap()
    }

    pub fn token_ids(&self) -> Vec<u32> {
        self.ids_at(&["/choices/0/token_ids"])
    }

    pub fn prompt_token_ids(&self) -> Vec<u32> {
        self.ids_at(&["/prompt_token_ids", "/choices/0/prompt_token_ids"])
    }

    pub fn text(&self) -> String {
        let pieces = self.values_at(&[
            "/choices/0/text",
            "/choices/0/message/content",
            "/choices/0/delta/content",
        ]);
        pieces.into_iter().filter_map(Value::as_str).collect()
    }

    pub fn reasoning(&self) -> String {
        let pieces =
            self.values_at(&["/choices/0/message/reasoning", "/choices/0/delta/reasoning"]);
        pieces.into_iter().filter_map(Value::as_str).collect()
    }

    /// The calls of each event that has any.
    pub fn call_events(&self) -> Vec<&Value> {
        self.values_at(&[
            "/choices/0/message/tool_calls",
            "/choices/0/delta/tool_calls",
        ])
    }

    /// As `[{name: arguments}, …]`. Arguments that are no JSON are given as a string.
    pub fn calls(&self) -> Value {
        let mut calls: Vec<(&str, String)> = Vec::new();
        for event in self.call_events() {
            for piece in event.as_array().unwrap() {
                if let Some(name) = piece["function"]["name"].as_str() {
                    calls.push((name, String::new()));
                }
                let index = piece["index"].as_u64();
                let index = index.map_or(calls.len() - 1, |index| index as usize);
                calls[index].1 += piece["function"]["arguments"].as_str().unwrap();
            }
        }
        let calls = calls.into_iter().map(|(name, arguments)| {
            json!({name: serde_json::from_str(&arguments).unwrap_or(json!(arguments))})
        });
        calls.collect()
    }

    pub fn finish_reason(&self) -> Option<&str> {
        let reasons = self.values_at(&["/choices/0/finish_reason"]);
        reasons.into_iter().find_map(Value::as_str)
    }

    pub fn usage(&self) -> &Value {
        let usages = self.values_at(&["/usage"]);
        usages.last().expect("the reply has no usage")
    }

    pub fn cached_tokens(&self) -> u64 {
        let details = &self.usage()["prompt_tokens_details"];
        details["cached_tokens"].as_u64().unwrap()
    }

    pub fn error(&self) -> &str {
        let messages = self.values_at(&["/error/message"]);
        let message = messages.into_iter().find_map(Value::as_str);
        message.unwrap_or_else(|| panic!("no error in {}", self.raw))
    }

    /// What each part has at any of these JSON pointers, in order.
    fn values_at(&self, pointers: &[&str]) -> Vec<&Value> {
        let mut values = Vec::new();
        for part in &self.parts {
            values.extend(pointers.iter().filter_map(|pointer| part.pointer(pointer)));
        }
        values
    }

    fn ids_at(&self, pointers: &[&str]) -> Vec<u32> {
        self.values_at(pointers)
            .into_iter()
            .flat_map(|ids| ids.as_array().unwrap())
            .map(|id| id.as_u64().unwrap() as u32)
            .collect()
    }
}

fn parse_body(body: &str) -> Vec<Value> {
    let body = body.replace(": keep-alive\n\n", "");
    if body.starts_with("event: ") {
        return body
            .split_terminator("\n\n")
            .map(parse_named_event)
            .collect();
    }
    if let Some(stream) = body.strip_prefix("data: ") {
        let events = stream
            .strip_suffix("\n\ndata: [DONE]\n\n")
            .expect("a stream ends with [DONE]");
        return events
            .split("\n\ndata: ")
            .map(|event| serde_json::from_str(event).unwrap())
            .collect();
    }
    match serde_json::from_str(&body) {
        Ok(json) => vec![json],
        Err(_) => Vec::new(),
    }
}

fn parse_named_event(event: &str) -> Value {
    let (name, data) = event.split_once("\ndata: ").unwrap();
    let data: Value = serde_json::from_str(data).unwrap();
    assert_eq!(name.strip_prefix("event: "), data["type"].as_str());
    data
}
