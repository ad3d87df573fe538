//! The revisions of models. A rollout may have two of one model.

use std::sync::{Arc, Weak};
use std::time::Instant;

use baton_protocol::wire;
use baton_routing::{ReuseLearner, RevisionId};
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::text::TextModel;

const NAME_LENGTH: usize = 12;

/// One set of weights and text files. A request stays with one from start to end.
pub struct Revision {
    /// Never used again.
    pub(super) id: RevisionId,
    /// For people. It is the same on every router.
    pub name: String,
    pub model: String,
    pub weights_digest: Vec<u8>,
    pub text: Arc<TextModel>,
    pub vocab_size: u32,
    /// It turns prompts into vectors, and generates nothing.
    pub embeds: bool,
    /// By the digest of an engine's front end: how its prompts differ from the router's.
    pub(super) differences: Mutex<HashMap<Vec<u8>, Option<String>>>,
    pub(super) learner: Mutex<ReuseLearner>,
}

/// Those that a worker or a request still has. A request can thus outlast its revision's last
/// worker, and meet the next.
#[derive(Default)]
pub(super) struct Revisions {
    living: Vec<Weak<Revision>>,
    last_id: Option<RevisionId>,
}

impl Revisions {
    pub fn find_or_add(&mut self, model: &wire::Model, text: Arc<TextModel>) -> Arc<Revision> {
        self.living.retain(|known| known.strong_count() > 0);
        let is_same = |known: &Arc<Revision>| {
            known.model == model.name
                && known.weights_digest == model.weights_digest
                && known.embeds == model.embeds
                && Arc::ptr_eq(&known.text, &text)
        };
        if let Some(known) = self.iter().find(is_same) {
            return known;
        }
        let id = self.last_id.map_or(RevisionId::FIRST, RevisionId::next);
        self.last_id = Some(id);
        let revision = Arc::new(Revision {
            id,
            name: name_of(model),
            model: model.name.clone(),
            weights_digest: model.weights_digest.clone(),
            text,
            vocab_size: model.vocab_size,
            embeds: model.embeds,
            differences: Mutex::default(),
            learner: Mutex::new(ReuseLearner::new(Instant::now())),
        });
        self.living.push(Arc::downgrade(&revision));
        revision
    }

    pub fn get(&self, id: RevisionId) -> Option<Arc<Revision>> {
        self.iter().find(|known| known.id == id)
    }

    fn iter(&self) -> impl Iterator<Item = Arc<Revision>> {
        self.living.iter().filter_map(Weak::upgrade)
    }
}

fn name_of(model: &wire::Model) -> String {
    let digest = blake3::hash(&[&model.weights_digest[..], &model.text_digest].concat());
    digest.to_hex()[..NAME_LENGTH].to_owned()
}
