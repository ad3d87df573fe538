//! A tiny real model that gives one chosen answer to any chat.

mod agent;
mod tokenizer;
mod weights;

use std::path::Path;

use serde_json::{Value, json};

use self::tokenizer::Tokenizer;
use crate::json::merged;

/// An ordinary Mistral checkpoint, which runs on any engine. Its weights are worked out, not
/// trained. It has a token per byte, and one for each marker of its template and its answer.
pub struct Parrot {
    folder: tempfile::TempDir,
    tokenizer: Tokenizer,
}

impl Parrot {
    /// `template` is a chat template's source. The prompt must not end with the start of `says`.
    pub fn new(template: &str, says: &str) -> Self {
        let parrot = Self {
            folder: tempfile::tempdir().unwrap(),
            tokenizer: Tokenizer::with_markers_of(&format!("{template} {says}")),
        };
        let answer = parrot.tokenizer.encode(&format!("{says}</s>"));
        let shape = weights::write(&answer, parrot.as_ref());
        let config = json!({"max_position_embeddings": 4096, "eos_token_id": answer.last()});
        let tokenizer_config = json!({
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": template,
        });
        parrot.write("config.json", &merged(shape, config).to_string());
        parrot.write("tokenizer.json", &parrot.tokenizer.to_json().to_string());
        parrot.write("tokenizer_config.json", &tokenizer_config.to_string());
        parrot
    }

    /// Merges `changes` into one of its files. The string `"Infinity"` is written as Python does.
    pub fn change(&self, file: &str, changes: Value) {
        let text = std::fs::read_to_string(self.as_ref().join(file)).unwrap();
        let changed = merged(serde_json::from_str(&text).unwrap(), changes).to_string();
        self.write(file, &changed.replace("\"Infinity\"", "Infinity"));
    }

    /// A question, with the tool `forecast(city: string, days: integer)`.
    pub fn request(&self) -> Value {
        let properties = json!({
            "city": {"type": "string", "description": "Where"},
            "days": {"type": "integer", "description": "How long"},
        });
        let function = json!({
            "name": "forecast",
            "description": "The weather",
            "parameters": {"type": "object", "properties": properties, "required": ["city", "days"]},
        });
        let question = "I am packing for a trip and cannot decide on a coat. Will it rain in Oslo?";
        json!({
            "messages": [{"role": "user", "content": question}],
            "tools": [{"type": "function", "function": function}],
            "max_tokens": 400,
        })
    }

    /// The text of these tokens, with special tokens by their names.
    pub fn spell(&self, tokens: &[u32]) -> String {
        self.tokenizer.decode(tokens)
    }

    fn write(&self, file: &str, content: &str) {
        std::fs::write(self.as_ref().join(file), content).unwrap();
    }
}

impl AsRef<Path> for Parrot {
    fn as_ref(&self) -> &Path {
        self.folder.path()
    }
}
