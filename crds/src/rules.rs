//! What makes no sense although it has the right type. Each rule is stated for the API server and for `baton up`
//! side by side, so that both refuse the same things.

use kube::ResourceExt;

use crate::common::{MAX_NAME_LENGTH, NAME_RULE};
use crate::names::POOL_SUFFIX;
use crate::pool::MAX_BLOCK_SIZE;
use crate::{EngineKind, Router, SecretKeyRef, Transfer, WorkerPool, WorkerPoolSpec};

pub(crate) const SUFFIX_RULE: &str = "must not end in -workers, which names a pool's Service";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct Invalid {
    pub field: &'static str,
    pub problem: &'static str,
}

pub(crate) struct Rule {
    pub field: &'static str,
    pub problem: &'static str,
    /// With the spec as `self`. Empty where the field's own schema says the same.
    pub cel: &'static str,
    holds: fn(&WorkerPoolSpec) -> bool,
}

const fn rule(
    field: &'static str,
    problem: &'static str,
    cel: &'static str,
    holds: fn(&WorkerPoolSpec) -> bool,
) -> Rule {
    Rule {
        field,
        problem,
        cel,
        holds,
    }
}

pub(crate) const POOL_RULES: [Rule; 18] = [
    rule("spec.replicas", "must not be negative", "", |spec| {
        spec.replicas >= 0
    }),
    rule("spec.model.name", "must not be empty", "", |spec| {
        !spec.model.name.is_empty()
    }),
    rule(
        "spec.model.tokenSecretRef",
        "needs a name and a key",
        "",
        |spec| is_whole(&spec.model.token_secret_ref),
    ),
    rule(
        "spec.kvCache.pool.passwordSecretRef",
        "needs a name and a key",
        "",
        |spec| {
            spec.kv_cache
                .pool
                .iter()
                .all(|pool| is_whole(&pool.password_secret_ref))
        },
    ),
    rule("spec.engine.threads", "must be at least 1", "", |spec| {
        spec.engine.threads != Some(0)
    }),
    rule(
        "spec.engine.speedup",
        "must be at least 0.001",
        "",
        |spec| spec.engine.speedup.is_none_or(|speedup| speedup >= 0.001),
    ),
    rule(
        "spec.kvCache.blockSize",
        "must be from 1 to 4096",
        "",
        |spec| (1..=MAX_BLOCK_SIZE).contains(&spec.kv_cache.block_size),
    ),
    rule(
        "spec.rollout",
        "maxSurge and maxUnavailable cannot both be 0",
        "self.rollout.maxSurge > 0 || self.rollout.maxUnavailable > 0",
        |spec| spec.rollout.max_surge > 0 || spec.rollout.max_unavailable > 0,
    ),
    rule(
        "spec.gpus",
        "must be 0 or 1 for the Native engine; VLLM can use more",
        "self.engine.kind != 'Native' || self.gpus <= 1",
        |spec| spec.engine.kind != EngineKind::Native || spec.gpus <= 1,
    ),
    rule(
        "spec.gpus",
        "must be 0 for the Simulated engine",
        "self.engine.kind != 'Simulated' || self.gpus == 0",
        |spec| spec.engine.kind != EngineKind::Simulated || spec.gpus == 0,
    ),
    rule(
        "spec.engine.threads",
        "is for the Native engine on a CPU",
        "!has(self.engine.threads) || (self.engine.kind == 'Native' && self.gpus == 0)",
        |spec| {
            spec.engine.threads.is_none()
                || (spec.engine.kind == EngineKind::Native && spec.gpus == 0)
        },
    ),
    rule(
        "spec.engine.image",
        "is for the VLLM engine",
        "self.engine.kind == 'VLLM' || !has(self.engine.image) || size(self.engine.image) == 0",
        |spec| {
            spec.engine.kind == EngineKind::Vllm || spec.engine.image.iter().all(String::is_empty)
        },
    ),
    rule(
        "spec.engine.args",
        "is for the VLLM engine",
        "self.engine.kind == 'VLLM' || !has(self.engine.args) || size(self.engine.args) == 0",
        |spec| spec.engine.kind == EngineKind::Vllm || spec.engine.args.is_empty(),
    ),
    rule(
        "spec.engine.transfer",
        "can be Nixl only for the VLLM engine",
        "self.engine.kind == 'VLLM' || !has(self.engine.transfer) || self.engine.transfer != 'Nixl'",
        |spec| spec.engine.kind == EngineKind::Vllm || spec.engine.transfer != Some(Transfer::Nixl),
    ),
    rule(
        "spec.engine.speedup",
        "is for the Simulated engine",
        "self.engine.kind == 'Simulated' || !has(self.engine.speedup) || self.engine.speedup == 1.0",
        |spec| {
            spec.engine.kind == EngineKind::Simulated
                || spec.engine.speedup.is_none_or(|speedup| speedup == 1.0)
        },
    ),
    rule(
        "spec.kvCache.blockSize",
        "must be even for the Native engine",
        "self.engine.kind != 'Native' || self.kvCache.blockSize % 2 == 0",
        |spec| spec.engine.kind != EngineKind::Native || spec.kv_cache.block_size.is_multiple_of(2),
    ),
    rule(
        "spec.kvCache.pool.url",
        "must be redis://HOST:PORT, or rediss://HOST:PORT for TLS",
        "!has(self.kvCache.pool) || self.kvCache.pool.url.matches('^(redis|valkey)s?://.')",
        |spec| {
            let parts = spec
                .kv_cache
                .pool
                .iter()
                .map(|pool| pool.url.split_once("://").unwrap_or_default());
            parts.into_iter().all(|(scheme, rest)| {
                ["redis", "rediss", "valkey", "valkeys"].contains(&scheme) && !rest.is_empty()
            })
        },
    ),
    rule(
        "spec.model.path",
        "must not be empty",
        "!has(self.model.path) || size(self.model.path) > 0",
        |spec| {
            spec.model
                .path
                .iter()
                .all(|path| !path.as_os_str().is_empty())
        },
    ),
];

fn is_whole(reference: &Option<SecretKeyRef>) -> bool {
    reference
        .iter()
        .all(|reference| !reference.name.is_empty() && !reference.key.is_empty())
}

fn require(holds: bool, field: &'static str, problem: &'static str) -> Result<(), Invalid> {
    if holds {
        Ok(())
    } else {
        Err(Invalid { field, problem })
    }
}

fn require_name(name: &str, field: &'static str) -> Result<(), Invalid> {
    let holds = name.len() <= MAX_NAME_LENGTH
        && name.starts_with(|c: char| c.is_ascii_lowercase())
        && !name.ends_with('-')
        && name
            .chars()
            .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    require(holds, field, NAME_RULE)
}

impl WorkerPoolSpec {
    pub fn validate(&self) -> Result<(), Invalid> {
        POOL_RULES
            .iter()
            .try_for_each(|rule| require((rule.holds)(self), rule.field, rule.problem))
    }
}

impl WorkerPool {
    pub fn validate(&self) -> Result<(), Invalid> {
        require_name(&self.name_any(), "metadata.name")?;
        require_name(&self.spec.router, "spec.router")?;
        self.spec.validate()
    }
}

impl Router {
    pub fn validate(&self) -> Result<(), Invalid> {
        require_name(&self.name_any(), "metadata.name")?;
        require(
            !self.name_any().ends_with(POOL_SUFFIX),
            "metadata.name",
            SUFFIX_RULE,
        )?;
        let keys = &self.spec.api_keys_secret_ref;
        require(
            keys.iter().all(|keys| !keys.name.is_empty()),
            "spec.apiKeysSecretRef.name",
            "must not be empty",
        )?;
        require(
            self.spec.replicas >= 0,
            "spec.replicas",
            "must not be negative",
        )
    }
}
