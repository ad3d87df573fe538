//! Tells which conversation a request is a turn of, from how it begins.

use super::chat::Chat;
use super::request::{Prompt, Request};
use crate::fleet::Conversation;

/// A completion has no turns, so it is known by this much of its start.
const COMPLETION_BYTES: usize = 256;
const COMPLETION_TOKENS: usize = 64;
/// Of each text of a chat. It bounds the time that a huge one takes.
const MAX_HASHED_BYTES: usize = 1 << 16;

/// A chat is known by its tenant and its messages up to the user's first.
pub fn of(tenant: &str, request: &Request) -> Conversation {
    let mut hasher = blake3::Hasher::new();
    hasher.update(blake3::hash(tenant.as_bytes()).as_bytes());
    let mut add = |text: &str, limit: usize| {
        hasher.update(&text.as_bytes()[..text.len().min(limit)]);
    };
    match &request.prompts[0] {
        Prompt::Chat(chat) => chat.opening().for_each(|text| add(text, MAX_HASHED_BYTES)),
        Prompt::Text(text) => add(text, COMPLETION_BYTES),
        Prompt::Tokens(tokens) => {
            for token in tokens.iter().take(COMPLETION_TOKENS) {
                hasher.update(&token.to_le_bytes());
            }
        }
    }
    Conversation(hasher.finalize())
}

pub fn has_earlier_turn(request: &Request) -> bool {
    let has_answer = |chat: &Chat| {
        chat.messages()
            .iter()
            .any(|message| message["role"] == "assistant")
    };
    matches!(&request.prompts[0], Prompt::Chat(chat) if has_answer(chat))
}
