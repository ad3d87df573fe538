//! Shows, before a worker is ready, that a copied block is the KV of just the tokens that name it.
//! A checksum cannot: it says only that the bytes are those that were copied.
//!
//! Two prompts share their first half. Both are computed and stored, the first one first. The
//! second is then loaded into other blocks, and so gets the shared half as the first computed it.
//! Its answer must be the one that the engine gives from its own cache.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use baton_protocol::wire::{Logprobs, Output};
use baton_protocol::{BlockHash, Tokens};
use futures::TryStreamExt;
use tokio::time::timeout;

use super::copies::EngineCache;
use super::followers::FollowerBlocks;
use super::probe_store::{ProbeStore, ProbedBlocks};
use crate::engine::external::adapter::{Adapter, Generation, Invalid};
use crate::engine::external::connector::{
    Connector, Instructions, Notice, Notices, PendingLoad, PinnedBlocks,
};
use crate::request::Decode;

/// In the shortest prefixes that can be stored. With fewer, a block that held twice its tokens
/// would still pass.
const PREFIX_UNITS: usize = 4;
/// Both prompts end with the same few tokens, so their answers differ only by the stored blocks.
const SUFFIX_TOKENS: usize = 3;
const ANSWER_TOKENS: u32 = 4;
const COMPARED_TOKENS: u32 = 10;
/// An engine may compile kernels for its first requests.
const TIME_LIMIT: Duration = Duration::from_secs(600);
/// How much of the other prompt's effect on the answer a load may have, if the engine's own cache
/// gave the same prefix. The same steps are then computed from what should be the same bytes.
const TOLERANCE_BESIDE_A_HIT: f32 = 0.05;
/// Without a prefix cache the steps differ, and with them the rounding.
const TOLERANCE_BESIDE_A_MISS: f32 = 0.3;

pub struct Probe<'a> {
    pub adapter: &'a dyn Adapter,
    pub connector: &'a Arc<Connector>,
    pub followers: &'a FollowerBlocks,
    pub context_length: Tokens,
    pub vocab_size: usize,
}

struct Prompt {
    tokens: Vec<u32>,
    hashes: Vec<BlockHash>,
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Store,
    Load,
    Answer,
}

#[derive(Default)]
struct Answer {
    output: Output,
    /// What the engine had of the prompt, in its own cache or by a load.
    reused: Tokens,
}

/// The answers to compare. All but the first are to the second prompt.
struct Answers {
    other_prompt: Answer,
    computed: Answer,
    loaded: Answer,
    repeated: Answer,
}

/// What lasts from one of the probe's requests to the next.
struct Session<'a> {
    probe: &'a Probe<'a>,
    cache: &'a Arc<EngineCache>,
    logprobs: Option<u32>,
    stored: ProbeStore,
    /// While they are held, a load cannot get the very blocks that have its KV already.
    last_stored: Option<Arc<PinnedBlocks>>,
}

impl Probe<'_> {
    /// An error says why the engine's blocks must not be moved.
    pub async fn check(&self, cache: &Arc<EngineCache>) -> Result<()> {
        let session = |logprobs| Session {
            probe: self,
            cache,
            logprobs,
            stored: ProbeStore::default(),
            last_stored: None,
        };
        let ask_all = async {
            match session(Some(COMPARED_TOKENS)).ask_all().await {
                // The engine may have been told to give no log-probabilities.
                Err(error) if error.is::<Invalid>() => session(None).ask_all().await,
                outcome => outcome,
            }
        };
        let outcome = timeout(TIME_LIMIT, ask_all).await;
        let outcome = outcome.context("it did not answer a probe prompt")?;
        let answers = outcome.context("a probe prompt could not be stored and loaded")?;
        ensure!(
            answers.agree(),
            "a probe prompt got another answer once its blocks had been stored and loaded"
        );
        Ok(())
    }
}

impl Session<'_> {
    async fn ask_all(mut self) -> Result<Answers> {
        let [first, second] = self.prompts()?;
        // No request has these salts, so the probe's blocks are never indexed or reused.
        let other_prompt = self.ask(&first, "probe-first", Action::Store).await?;
        let computed = self.ask(&second, "probe-second", Action::Store).await?;
        let loaded = self.ask(&second, "probe-load", Action::Load).await?;
        ensure!(
            loaded.reused == self.stored_length(&second),
            "the engine did not take the loaded blocks"
        );
        self.last_stored = None;
        let repeated = self.ask(&second, "probe-second", Action::Answer).await?;
        Ok(Answers {
            other_prompt,
            computed,
            loaded,
            repeated,
        })
    }

    fn stored_length(&self, prompt: &Prompt) -> Tokens {
        Tokens(prompt.tokens.len() - SUFFIX_TOKENS)
    }

    fn prompts(&self) -> Result<[Prompt; 2]> {
        let block_size = self.cache.groups.block_size();
        let unit = block_size.tokens_in(self.cache.groups.alignment()).0;
        let overhead = SUFFIX_TOKENS + ANSWER_TOKENS as usize;
        let room = self.probe.context_length.0.saturating_sub(overhead);
        let units = PREFIX_UNITS.min(room / unit);
        ensure!(units > 0, "its context is shorter than a block");

        // Special tokens are at either end of a vocabulary.
        let vocab_size = self.probe.vocab_size as u32;
        let mut random = fastrand::Rng::with_seed(0);
        let mut draw = |count: usize| -> Vec<u32> {
            let token = |_| random.u32(vocab_size / 4..=vocab_size / 2);
            (0..count).map(token).collect()
        };
        let shared = draw(units / 2 * unit);
        let suffix = draw(SUFFIX_TOKENS);
        Ok(std::array::from_fn(|_| {
            let own = draw(units * unit - shared.len());
            let mut tokens = [shared.as_slice(), &own].concat();
            let hashes = BlockHash([0; 16]).chain(&tokens, block_size.get());
            tokens.extend(&suffix);
            Prompt { tokens, hashes }
        }))
    }

    async fn ask(&mut self, prompt: &Prompt, salt: &str, action: Action) -> Result<Answer> {
        let length = self.stored_length(prompt).0;
        let mut notices = self.probe.connector.subscribe();
        let generation = Generation {
            prompt: &prompt.tokens,
            images: None,
            lora: None,
            decode: &Decode {
                max_tokens: ANSWER_TOKENS,
                logprobs: self.logprobs,
                ..Decode::default()
            },
            salt: Some(salt),
            priority: None,
            instructions: Some(Instructions {
                tag: notices.tag().to_owned(),
                promised_tokens: if action == Action::Load { length } else { 0 },
                wants_blocks: action == Action::Store,
                checkpoint_tokens: Some(length),
            }),
            own_hand_over: None,
        };
        let adapter = self.probe.adapter;
        let read_output = async {
            let mut chunks = adapter.generate(generation).await?;
            let mut output = Output::default();
            while let Some(chunk) = chunks.try_next().await? {
                output.absorb(chunk.output);
            }
            anyhow::Ok(output)
        };
        let (output, reused) = tokio::try_join!(read_output, self.attend(prompt, &mut notices))?;
        ensure!(!output.tokens.is_empty(), "the engine's answer ended early");
        Ok(Answer { output, reused })
    }

    /// Returns what the engine had of the prompt when it began to compute.
    async fn attend(&mut self, prompt: &Prompt, notices: &mut Notices) -> Result<Tokens> {
        let mut has_loaded = None;
        let mut reused = Tokens(0);
        loop {
            match notices.next().await {
                // A small cache has no room for two prompts.
                Notice::Waiting => self.last_stored = None,
                Notice::Allocated { found, load } => match load {
                    Some(pending) => has_loaded = Some(self.load(prompt, pending).await?),
                    None => reused = has_loaded.unwrap_or(found),
                },
                Notice::Started { reused: present } => reused = present,
                Notice::Computed(pinned) => self.store(prompt, pinned).await?,
                Notice::Finished => return Ok(reused),
            }
        }
    }

    async fn store(&mut self, prompt: &Prompt, pinned: PinnedBlocks) -> Result<()> {
        let pinned = Arc::new(pinned);
        let blocks = ProbedBlocks {
            hashes: prompt.hashes.clone(),
            table: pinned.table.clone(),
        };
        tokio::try_join!(
            self.probe
                .followers
                .store_for_probe(&blocks, pinned.clone()),
            self.stored.store(self.cache, &blocks, pinned.clone()),
        )?;
        self.last_stored = Some(pinned);
        Ok(())
    }

    async fn load(&mut self, prompt: &Prompt, pending: PendingLoad) -> Result<Tokens> {
        let pending = Arc::new(pending);
        let blocks = ProbedBlocks {
            hashes: prompt.hashes.clone(),
            table: pending.table.clone(),
        };
        let ((), filled) = tokio::try_join!(
            self.probe
                .followers
                .load_for_probe(&blocks, pending.clone()),
            self.stored.load(self.cache, &blocks, pending.clone()),
        )?;
        pending.set_filled(filled);
        Ok(self.cache.groups.block_size().tokens_in(filled))
    }
}

impl Answers {
    fn agree(&self) -> bool {
        let reference = &self.repeated;
        let from_reference = |answer: &Answer| {
            let ours = answer.output.logprobs.first()?;
            Some(distance(ours, reference.output.logprobs.first()?))
        };
        let Some(error) = from_reference(&self.loaded) else {
            let tokens = &self.loaded.output.tokens;
            return *tokens == reference.output.tokens || *tokens == self.computed.output.tokens;
        };
        let tolerance = if reference.reused == self.loaded.reused {
            TOLERANCE_BESIDE_A_HIT
        } else {
            TOLERANCE_BESIDE_A_MISS
        };
        // Some kernels do not give the same sums twice.
        let noise = from_reference(&self.computed).unwrap_or(0.0);
        let effect = from_reference(&self.other_prompt).unwrap_or(0.0);
        error <= (2.0 * noise).max(tolerance * effect)
    }
}

/// The mean difference in the log-probabilities of either side's likeliest tokens.
fn distance(left: &Logprobs, right: &Logprobs) -> f32 {
    let logprob = |side: &Logprobs, token: &u32| {
        // A token that is not listed is at most as likely as the last that is.
        let position = side.top_tokens.iter().position(|listed| listed == token);
        let value = position.map_or(side.top_values.last(), |rank| side.top_values.get(rank));
        value.copied().unwrap_or(f32::NAN)
    };
    let tokens: Vec<&u32> = left.top_tokens.iter().chain(&right.top_tokens).collect();
    let difference = |token: &&u32| (logprob(left, token) - logprob(right, token)).abs();
    tokens.iter().map(difference).sum::<f32>() / tokens.len() as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Its likeliest token is the same for any small `shift`.
    fn answer(shift: f32, reused: usize) -> Answer {
        let logprobs = Logprobs {
            chosen: -1.0,
            top_tokens: vec![7, 8],
            top_values: vec![-1.0 - shift, -4.0 + shift],
        };
        Answer {
            output: Output {
                tokens: vec![7],
                logprobs: vec![logprobs],
                ..Output::default()
            },
            reused: Tokens(reused),
        }
    }

    fn agree(error: f32, noise: f32, found_in_own_cache: usize) -> bool {
        let answers = Answers {
            other_prompt: answer(1.0, 0),
            computed: answer(noise, 0),
            loaded: answer(error, 64),
            repeated: answer(0.0, found_in_own_cache),
        };
        answers.agree()
    }

    #[test]
    fn the_same_token_with_other_probabilities_is_another_answer() {
        assert!(agree(0.0, 0.0, 64));
        assert!(!agree(0.1, 0.0, 64));
        assert!(!agree(f32::NAN, 0.0, 64));
    }

    #[test]
    fn the_engines_own_rounding_is_allowed_for() {
        assert!(agree(0.1, 0.08, 64));
        assert!(agree(0.1, 0.0, 0), "it has no prefix cache");
        assert!(!agree(0.5, 0.08, 0));
    }
}
