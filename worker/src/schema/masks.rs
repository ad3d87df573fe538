//! Gets an answer's masks from the mask process, and restores the answer there after a restart.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::cache::{Schema, SchemaCache, Usage};
use super::messages::{AnswerId, Mask, Setup};
use super::process::{Failure, SchemaProcess};

/// With the code, the process then stays under 200 MiB.
const MEMORY_BYTES: u64 = 184 << 20;
/// One crash may be another schema's doing, or the end of a long build-up of lexer states. Two this
/// close together, over one schema's masks, are taken to be that schema's.
const REPEATED_CRASH_WINDOW: Duration = Duration::from_secs(60);
/// For one mask, however often other schemas end the process meanwhile.
const MAX_ATTEMPTS: usize = 16;

/// The process that follows all answers, started again whenever it has ended.
pub struct MaskProcess {
    setup: Setup,
    current: tokio::sync::Mutex<Option<Arc<SchemaProcess>>>,
    next_answer_id: AtomicU64,
}

impl MaskProcess {
    pub fn new(tokens: Vec<Vec<u8>>) -> Self {
        Self {
            setup: Setup {
                memory_bytes: MEMORY_BYTES,
                cpu_seconds: None,
                tokens,
            },
            current: Default::default(),
            next_answer_id: AtomicU64::new(0),
        }
    }

    async fn running(&self) -> Result<Arc<SchemaProcess>> {
        let mut current = self.current.lock().await;
        if let Some(process) = current.as_ref() {
            if !process.has_ended() {
                return Ok(process.clone());
            }
            tracing::warn!("restarting the process that follows schemas");
        }
        let process = Arc::new(SchemaProcess::start(&self.setup).await?);
        *current = Some(process.clone());
        Ok(process)
    }
}

/// One choice's tokens under a schema. Dropping it frees its memory in the mask process.
pub struct Answer {
    id: AnswerId,
    mask_process: Arc<MaskProcess>,
    cache: Arc<SchemaCache>,
    schema: Arc<Schema>,
    tokens: Vec<u32>,
    /// The process that knows this answer, and how many of its tokens.
    process: Weak<SchemaProcess>,
    tokens_sent: usize,
}

impl Answer {
    pub fn new(
        mask_process: Arc<MaskProcess>,
        cache: Arc<SchemaCache>,
        schema: Arc<Schema>,
        tokens: &[u32],
    ) -> Self {
        Self {
            id: AnswerId(mask_process.next_answer_id.fetch_add(1, Relaxed)),
            mask_process,
            cache,
            schema,
            tokens: tokens.to_vec(),
            process: Weak::new(),
            tokens_sent: 0,
        }
    }

    pub fn push(&mut self, token: u32) {
        self.tokens.push(token);
    }

    /// Which tokens may follow those so far.
    pub async fn next_mask(&mut self) -> Result<Mask> {
        let schema = self.schema.clone();
        let mut usage = schema.usage.lock().await;
        for _ in 0..MAX_ATTEMPTS {
            if usage.is_given_up {
                bail!("the schema is too complex to follow: it takes too much memory or time");
            }
            let process = self.mask_process.running().await?;
            match self.ask(&process, &mut usage).await {
                Ok(bits) => {
                    let vocab_size = self.mask_process.setup.tokens.len();
                    return Ok(Mask { bits, vocab_size });
                }
                Err(Failure::Refused(reason)) => {
                    // The lexer that its answers share may be left in a state of error.
                    self.cache.remove(&schema);
                    bail!("the schema is too complex to follow: {reason}");
                }
                Err(Failure::Crashed) => {
                    let now = Instant::now();
                    let previous = usage.last_crash.replace(now);
                    if previous.is_some_and(|previous| now - previous < REPEATED_CRASH_WINDOW) {
                        usage.is_given_up = true;
                        self.cache.remove(&schema);
                    }
                }
                Err(Failure::Gone) => {}
            }
        }
        bail!("cannot follow the schema: the process that follows schemas keeps ending")
    }

    /// Tells the process whatever it does not know yet, and asks it for the mask.
    async fn ask(
        &mut self,
        process: &Arc<SchemaProcess>,
        usage: &mut Usage,
    ) -> Result<Vec<u8>, Failure> {
        let this_process = Arc::downgrade(process);
        if !usage.process.ptr_eq(&this_process) {
            usage.process = this_process.clone();
            usage.is_compiled = false;
        }
        if !usage.is_compiled {
            match process.compile(self.schema.id, &self.schema.text).await {
                Ok(_) => usage.is_compiled = true,
                // It has passed its trial, so something else ended the process.
                Err(Failure::Crashed) => return Err(Failure::Gone),
                Err(failure) => return Err(failure),
            }
            tracing::debug!(schema = self.schema.id.0, "compiled a schema");
        }
        if !self.process.ptr_eq(&this_process) {
            self.process = this_process;
            self.tokens_sent = 0;
        }
        let new_tokens = &self.tokens[self.tokens_sent..];
        self.tokens_sent = self.tokens.len();
        process.advance(self.id, self.schema.id, new_tokens).await
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        if let Some(process) = self.process.upgrade() {
            process.forget_answer(self.id);
        }
    }
}
