//! The engine's side of a schema. A task fetches each mask, so the engine's thread only applies it.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use parking_lot::{Condvar, Mutex};
use tokio::sync::mpsc;

use super::masks::Answer;
use super::messages::Mask;

/// Dropping it ends its task.
pub struct SchemaConstraint {
    end_tokens: Vec<u32>,
    picked: mpsc::Sender<u32>,
    next: Arc<NextMask>,
}

struct NextMask {
    /// `None` while it is being computed.
    mask: Mutex<Option<Result<Mask>>>,
    arrived: Condvar,
}

impl SchemaConstraint {
    pub(super) fn start(
        answer: Answer,
        first_mask: Mask,
        end_tokens: &[u32],
        on_mask_ready: Arc<dyn Fn() + Send + Sync>,
    ) -> Self {
        let next = Arc::new(NextMask {
            mask: Mutex::new(Some(Ok(first_mask))),
            arrived: Condvar::new(),
        });
        // A token is picked only when the mask for the one before it has arrived.
        let (picked, tokens) = mpsc::channel(1);
        tokio::spawn(fetch_masks(answer, tokens, next.clone(), on_mask_ready));
        Self {
            end_tokens: end_tokens.to_vec(),
            picked,
            next,
        }
    }

    /// Whether [`Self::pick`] can go ahead without waiting.
    pub fn is_ready(&self) -> bool {
        self.next.mask.lock().is_some()
    }

    /// Blocks the thread until the constraint is ready, or until `deadline`.
    pub fn wait_until(&self, deadline: Instant) {
        let mut mask = self.next.mask.lock();
        let arrived = &self.next.arrived;
        arrived.wait_while_until(&mut mask, |mask| mask.is_none(), deadline);
    }

    /// Rules out the tokens that would leave the schema, and follows the one that `draw` takes.
    pub fn pick(&mut self, logits: &mut [f32], draw: impl FnOnce(&[f32]) -> u32) -> Result<u32> {
        let mask = self.take_mask()?;
        for (token, logit) in logits.iter_mut().enumerate() {
            let is_allowed = if self.end_tokens.contains(&(token as u32)) {
                mask.allows_end()
            } else {
                mask.allows(token)
            };
            if !is_allowed {
                *logit = f32::NEG_INFINITY;
            }
        }
        let token = draw(logits);
        ensure!(
            logits[token as usize] > f32::NEG_INFINITY,
            "no token can go on within the schema"
        );
        if self.end_tokens.contains(&token) {
            *self.next.mask.lock() = Some(Ok(mask));
        } else {
            self.picked
                .try_send(token)
                .context("the worker is shutting down")?;
        }
        Ok(token)
    }

    fn take_mask(&self) -> Result<Mask> {
        let mut mask = self.next.mask.lock();
        loop {
            if let Some(mask) = mask.take() {
                return mask;
            }
            self.next.arrived.wait(&mut mask);
        }
    }
}

async fn fetch_masks(
    mut answer: Answer,
    mut tokens: mpsc::Receiver<u32>,
    next: Arc<NextMask>,
    on_mask_ready: Arc<dyn Fn() + Send + Sync>,
) {
    while let Some(token) = tokens.recv().await {
        answer.push(token);
        let mask = answer.next_mask().await;
        *next.mask.lock() = Some(mask);
        next.arrived.notify_one();
        on_mask_ready();
    }
}
