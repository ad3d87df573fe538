//! Which models are served, and by which of their revisions. A rollout may have two of one model.

use std::sync::{Arc, Weak};

use baton_protocol::wire::Role;

use super::{Brief, Fleet, State};
use crate::text::TextModel;

/// One set of weights and text files. A request stays with one from start to end.
pub struct Revision {
    /// Never 0, and never used again.
    pub(super) number: u32,
    pub model: String,
    pub weights_digest: Vec<u8>,
    pub text: Arc<TextModel>,
    pub vocab_size: u32,
}

/// Those that a worker or a request still has. A request can thus outlast its revision's last worker, and meet the next.
#[derive(Default)]
pub(super) struct Revisions {
    living: Vec<Weak<Revision>>,
    count: u32,
}

impl Revisions {
    pub fn intern(&mut self, new: Revision) -> Arc<Revision> {
        self.living.retain(|known| known.strong_count() > 0);
        let is_same = |known: &Arc<Revision>| {
            (&known.model, &known.weights_digest) == (&new.model, &new.weights_digest)
                && Arc::ptr_eq(&known.text, &new.text)
        };
        self.living
            .iter()
            .filter_map(Weak::upgrade)
            .find(is_same)
            .unwrap_or_else(|| {
                self.count += 1;
                let revision = Arc::new(Revision {
                    number: self.count,
                    ..new
                });
                self.living.push(Arc::downgrade(&revision));
                revision
            })
    }
}

#[derive(Clone)]
pub struct PinnedRevision {
    pub revision: Arc<Revision>,
    /// The longest that any of its workers takes.
    pub context: u32,
}

/// Why a model cannot be served.
pub enum Absent {
    UnknownModel,
    NoWorker(String),
}

impl Fleet {
    /// Every model of the pools, with its longest context while a worker is up.
    pub fn models(&self) -> std::collections::BTreeMap<String, Option<u32>> {
        let state = self.state.lock();
        let mut models: std::collections::BTreeMap<_, _> = state
            .pools
            .iter()
            .map(|pool| (pool.model.clone(), None))
            .collect();
        for (_, worker) in state
            .workers()
            .filter(|(_, worker)| worker.role != Role::Prefill)
        {
            let longest = models.entry(worker.revision.model.clone()).or_default();
            *longest = Some(worker.max_tokens).max(*longest);
        }
        models
    }

    /// Pins a request to a revision, each in proportion to its workers.
    pub fn pin(&self, model: &str) -> Result<PinnedRevision, Absent> {
        let state = self.state.lock();
        // For each revision: its number, a slot that has it, its workers and its longest context.
        let mut revisions: Vec<(u32, usize, u32, u32)> = Vec::new();
        let decodes = |(_, brief): &(usize, &Brief)| {
            brief.revision != 0 && brief.sketch.role != Role::Prefill
        };
        for (slot, brief) in state.briefs.iter().enumerate().filter(decodes) {
            match revisions
                .iter_mut()
                .find(|(number, ..)| *number == brief.revision)
            {
                Some((_, _, workers, longest)) => {
                    (*workers, *longest) = (*workers + 1, brief.max_tokens.max(*longest))
                }
                None => revisions.push((brief.revision, slot, 1, brief.max_tokens)),
            }
        }
        let (mut drawn, mut seen) = (None, 0);
        for (_, slot, workers, longest) in revisions {
            if let Some(worker) = state.workers[slot]
                .as_ref()
                .filter(|worker| worker.revision.model == model)
            {
                seen += workers;
                drawn = (fastrand::u32(..seen) < workers)
                    .then(|| (worker.revision.clone(), longest))
                    .or(drawn);
            }
        }
        let (revision, context) = drawn.ok_or_else(|| state.why_absent(model))?;
        Ok(PinnedRevision { revision, context })
    }

    /// Whether its model is now served by other revisions alone.
    pub fn has_replaced(&self, revision: &Revision) -> bool {
        let is_served =
            self.state.lock().briefs.iter().any(|brief| {
                brief.revision == revision.number && brief.sketch.role != Role::Prefill
            });
        !is_served && self.pin(&revision.model).is_ok()
    }
}

impl State {
    fn why_absent(&self, model: &str) -> Absent {
        let pools: Vec<_> = self
            .pools
            .iter()
            .filter(|pool| pool.model == model)
            .collect();
        let decoding = |name: &str| {
            pools
                .iter()
                .any(|pool| pool.name == name && pool.role != baton_crds::Role::Prefill)
        };
        if pools.is_empty() {
            return Absent::UnknownModel;
        }
        let reason = if !pools.iter().any(|pool| decoding(&pool.name)) {
            "it has only Prefill pools, and needs one with the role Decode or Both".to_owned()
        } else {
            match self
                .endpoints
                .keys()
                .filter(|endpoint| decoding(&endpoint.pool))
                .count()
            {
                0 => "its Decode and Both pools have no running worker".to_owned(),
                count => {
                    format!("its {count} decode worker(s) are starting, stopping or out of reach")
                }
            }
        };
        Absent::NoWorker(format!("No worker can serve {model} now: {reason}."))
    }
}
