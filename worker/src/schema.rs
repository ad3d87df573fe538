//! Keeps an answer to a JSON schema while it is sampled, with llguidance.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, token_bytes_from_tokenizer_json};
use serde_json::{Value, json};

/// Makes guides for one model. Its tables are built when the first schema comes.
pub struct SchemaCompiler {
    vocab_size: usize,
    factory: OnceLock<Result<ParserFactory, String>>,
}

pub struct SchemaConstraint {
    matcher: Matcher,
    /// The extra token, beyond the model's vocabulary, that stands for any of the request's end tokens.
    end: u32,
    end_tokens: Vec<u32>,
}

impl SchemaCompiler {
    pub fn new(vocab_size: usize) -> Self {
        Self {
            vocab_size,
            factory: OnceLock::new(),
        }
    }

    /// It may take a while. After a takeover, the guide goes on from the end of `prompt`.
    pub fn compile(
        &self,
        tokenizer_json: &str,
        schema: &str,
        end_tokens: &[u32],
        answered: &[u32],
    ) -> Result<SchemaConstraint> {
        let factory = self.factory.get_or_init(|| {
            self.build_factory(tokenizer_json)
                .map_err(|error| format!("{error:#}"))
        });
        let factory = factory
            .as_ref()
            .map_err(|error| anyhow!("this model's tokenizer cannot follow a schema: {error}"))?;
        let mut schema: Value = serde_json::from_str(schema)?;
        // Free whitespace lets a model fill its whole allowance with blanks.
        let style = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": true});
        schema
            .as_object_mut()
            .context("the schema must be an object")?
            .insert("x-guidance".into(), style);
        let parser = factory
            .create_parser(TopLevelGrammar::from_json_schema(schema))
            .context("the schema cannot be used")?;
        let mut matcher = Matcher::new(Ok(parser));
        matcher.consume_tokens(answered)?;
        Ok(SchemaConstraint {
            matcher,
            end: self.vocab_size as u32,
            end_tokens: end_tokens.to_vec(),
        })
    }

    fn build_factory(&self, tokenizer_json: &str) -> Result<ParserFactory> {
        let mut words = token_bytes_from_tokenizer_json(&serde_json::from_str(tokenizer_json)?)?;
        words.resize(self.vocab_size, Vec::new());
        words.push([&[TokTrie::SPECIAL_TOKEN_MARKER][..], b"<|baton end|>"].concat());
        let trie = TokTrie::from(
            &TokRxInfo::new(words.len() as u32, self.vocab_size as u32),
            &words,
        );
        let mut factory =
            ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))?;
        factory.quiet();
        Ok(factory)
    }
}

impl SchemaConstraint {
    /// Rules out the tokens that would leave the schema, and follows the one that `draw` takes.
    pub fn pick(&mut self, logits: &mut [f32], draw: impl FnOnce(&[f32]) -> u32) -> Result<u32> {
        let allowed = self
            .matcher
            .compute_mask_or_eos()
            .context("the schema is too complex to follow")?;
        for (token, logit) in (0..).zip(logits.iter_mut()) {
            if !allowed.is_allowed(if self.end_tokens.contains(&token) {
                self.end
            } else {
                token
            }) {
                *logit = f32::NEG_INFINITY;
            }
        }
        let token = draw(logits);
        anyhow::ensure!(
            logits[token as usize] > f32::NEG_INFINITY,
            "no token can go on within the schema"
        );
        if !self.end_tokens.contains(&token) {
            self.matcher.consume_token(token)?;
        }
        Ok(token)
    }
}
