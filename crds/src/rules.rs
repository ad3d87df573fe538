//! Refuses specs that have the right types and still make no sense. Each rule is stated for the API
//! server and for `baton up` side by side, so that both refuse the same things.

use std::collections::HashSet;
use std::path::PathBuf;

use kube::ResourceExt;

use crate::common::{MAX_NAME_LENGTH, NAME_RULE};
use crate::names::POOL_SUFFIX;
use crate::pool::{MAX_ADAPTER_NAME_LENGTH, MAX_ADAPTERS, MAX_BLOCK_SIZE, MAX_NODES};
use crate::reply_formats;
use crate::tenant::{MAX_TENANTS, MAX_WEIGHT};
use crate::{
    Adapter, DisruptionBudget, EngineKind, FrontEnd, Router, SecretKeyRef, Transfer, WorkerPool,
    WorkerPoolSpec,
};

pub(crate) const TENANTS_RULE: &str = "need apiKeysSecretRef, since a key tells whose a request is";
pub(crate) const BUDGET_RULE: &str = "needs either minAvailable or maxUnavailable";
pub(crate) const BUDGET_CEL: &str = "!has(self.disruptionBudget) \
    || has(self.disruptionBudget.minAvailable) != has(self.disruptionBudget.maxUnavailable)";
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
    /// For the API server, with the spec as `self`. `None` where the field's schema says the same.
    pub cel: Option<&'static str>,
    /// For `baton up` and for workers.
    holds: fn(&WorkerPoolSpec) -> bool,
}

pub(crate) const POOL_RULES: &[Rule] = &[
    Rule {
        field: "spec.replicas",
        problem: "must not be negative",
        cel: None,
        holds: |spec| spec.replicas >= 0,
    },
    Rule {
        field: "spec.model.name",
        problem: "must not be empty",
        cel: None,
        holds: |spec| !spec.model.name.is_empty(),
    },
    Rule {
        field: "spec.model.tokenSecretRef",
        problem: "needs a name and a key",
        cel: None,
        holds: |spec| is_complete(&spec.model.token_secret_ref),
    },
    Rule {
        field: "spec.kvCache.pool.passwordSecretRef",
        problem: "needs a name and a key",
        cel: None,
        holds: |spec| match &spec.kv_cache.pool {
            Some(shared_pool) => is_complete(&shared_pool.password_secret_ref),
            None => true,
        },
    },
    Rule {
        field: "spec.engine.threads",
        problem: "must be at least 1",
        cel: None,
        holds: |spec| spec.engine.threads != Some(0),
    },
    Rule {
        field: "spec.engine.speedup",
        problem: "must be at least 0.001",
        cel: None,
        holds: |spec| spec.engine.speedup.is_none_or(|speedup| speedup >= 0.001),
    },
    Rule {
        field: "spec.kvCache.blockSize",
        problem: "must be from 1 to 4096",
        cel: None,
        holds: |spec| (1..=MAX_BLOCK_SIZE).contains(&spec.kv_cache.block_size_or_default()),
    },
    Rule {
        field: "spec.nodes",
        problem: "must be from 1 to 64",
        cel: None,
        holds: |spec| (1..=MAX_NODES).contains(&spec.nodes.unwrap_or(1)),
    },
    Rule {
        field: "spec.nodes",
        problem: "must be 1 for the Native engine; VLLM and SGLang can span nodes",
        cel: Some("self.engine.kind != 'Native' || !has(self.nodes) || self.nodes == 1"),
        holds: |spec| spec.engine.kind != EngineKind::Native || spec.pods_per_worker() == 1,
    },
    Rule {
        field: "spec.canary.percent",
        problem: "must be from 0 to 100",
        cel: None,
        holds: |spec| spec.canary.is_none_or(|canary| canary.percent <= 100),
    },
    Rule {
        field: "spec.autoscaling",
        problem: "maxReplicas must be at least 1, and at least minReplicas",
        cel: Some(
            "!has(self.autoscaling) || !has(self.autoscaling.minReplicas) \
             || self.autoscaling.minReplicas <= self.autoscaling.maxReplicas",
        ),
        holds: |spec| {
            spec.autoscaling
                .is_none_or(|limits| limits.max_replicas >= limits.fewest().max(1))
        },
    },
    Rule {
        field: "spec.rollout",
        problem: "maxSurge and maxUnavailable cannot both be 0",
        cel: Some(
            "![self.rollout.maxSurge, self.rollout.maxUnavailable].all(amount, \
             type(amount) == int ? amount == 0 : amount == '0%')",
        ),
        holds: |spec| !spec.rollout.max_surge.is_zero() || !spec.rollout.max_unavailable.is_zero(),
    },
    Rule {
        field: "spec.disruptionBudget",
        problem: BUDGET_RULE,
        cel: Some(BUDGET_CEL),
        holds: |spec| {
            spec.disruption_budget
                .is_none_or(DisruptionBudget::is_valid)
        },
    },
    Rule {
        field: "spec.gpus",
        problem: "must be 0 or 1 for the Native engine; VLLM and SGLang can use more",
        cel: Some("self.engine.kind != 'Native' || self.gpus <= 1"),
        holds: |spec| spec.engine.kind != EngineKind::Native || spec.gpus <= 1,
    },
    Rule {
        field: "spec.gpus",
        problem: "must be 0 for the Simulated engine",
        cel: Some("self.engine.kind != 'Simulated' || self.gpus == 0"),
        holds: |spec| spec.engine.kind != EngineKind::Simulated || spec.gpus == 0,
    },
    Rule {
        field: "spec.gpuResource",
        problem: "must be a resource's name, such as amd.com/gpu",
        cel: None,
        holds: |spec| is_extended_resource(spec.gpu_resource_or_default()),
    },
    Rule {
        field: "spec.gpuResource",
        problem: "must be one of nvidia.com for the Native engine, which runs on CUDA",
        cel: Some(
            "self.engine.kind != 'Native' || !has(self.gpuResource) \
             || self.gpuResource.startsWith('nvidia.com/')",
        ),
        holds: |spec| {
            spec.engine.kind != EngineKind::Native
                || spec.gpu_resource_or_default().starts_with("nvidia.com/")
        },
    },
    Rule {
        field: "spec.engine.threads",
        problem: "is for the Native engine on a CPU",
        cel: Some("!has(self.engine.threads) || (self.engine.kind == 'Native' && self.gpus == 0)"),
        holds: |spec| {
            spec.engine.threads.is_none()
                || (spec.engine.kind == EngineKind::Native && spec.gpus == 0)
        },
    },
    Rule {
        field: "spec.engine.image",
        problem: "is for the VLLM and SGLang engines",
        cel: Some(
            "self.engine.kind in ['VLLM', 'SGLang'] || !has(self.engine.image) \
             || size(self.engine.image) == 0",
        ),
        holds: |spec| {
            spec.engine.kind.is_external()
                || spec.engine.image.as_ref().is_none_or(String::is_empty)
        },
    },
    Rule {
        field: "spec.engine.args",
        problem: "is for the VLLM and SGLang engines",
        cel: Some(
            "self.engine.kind in ['VLLM', 'SGLang'] || !has(self.engine.args) \
             || size(self.engine.args) == 0",
        ),
        holds: |spec| spec.engine.kind.is_external() || spec.engine.args.is_empty(),
    },
    Rule {
        field: "spec.engine.transfer",
        problem: "can be Nixl only for the VLLM engine",
        cel: Some(
            "self.engine.kind == 'VLLM' || !has(self.engine.transfer) \
             || self.engine.transfer != 'Nixl'",
        ),
        holds: |spec| {
            spec.engine.kind == EngineKind::Vllm || spec.engine.transfer != Some(Transfer::Nixl)
        },
    },
    Rule {
        field: "spec.model.frontEnd",
        problem: "can be Engine only for the VLLM engine",
        cel: Some(
            "self.engine.kind == 'VLLM' || !has(self.model.frontEnd) || self.model.frontEnd != 'Engine'",
        ),
        holds: |spec| {
            spec.engine.kind == EngineKind::Vllm || spec.model.front_end != FrontEnd::Engine
        },
    },
    Rule {
        field: "spec.engine.speedup",
        problem: "is for the Simulated engine",
        cel: Some(
            "self.engine.kind == 'Simulated' || !has(self.engine.speedup) \
             || self.engine.speedup == 1.0",
        ),
        holds: |spec| {
            spec.engine.kind == EngineKind::Simulated
                || spec.engine.speedup.is_none_or(|speedup| speedup == 1.0)
        },
    },
    Rule {
        field: "spec.kvCache.blockSize",
        problem: "must be even for the Native engine",
        cel: Some(
            "self.engine.kind != 'Native' || !has(self.kvCache.blockSize) \
             || self.kvCache.blockSize % 2 == 0",
        ),
        holds: |spec| {
            spec.engine.kind != EngineKind::Native
                || spec.kv_cache.block_size_or_default().is_multiple_of(2)
        },
    },
    Rule {
        field: "spec.kvCache.pool.url",
        problem: "must be redis://HOST:PORT, or rediss://HOST:PORT for TLS",
        cel: Some(
            "!has(self.kvCache.pool) \
             || self.kvCache.pool.url.matches('^(redis|valkey)s?://.')",
        ),
        holds: |spec| match &spec.kv_cache.pool {
            Some(shared_pool) => is_redis_url(&shared_pool.url),
            None => true,
        },
    },
    Rule {
        field: "spec.model.path",
        problem: "must not be empty",
        cel: Some("!has(self.model.path) || size(self.model.path) > 0"),
        holds: |spec| spec.model.path != Some(PathBuf::new()),
    },
    Rule {
        field: "spec.model.adapters",
        problem: "are not supported by the Native engine; VLLM and SGLang can serve them",
        cel: Some(
            "self.engine.kind != 'Native' || !has(self.model.adapters) \
             || size(self.model.adapters) == 0",
        ),
        holds: |spec| {
            spec.engine.kind != EngineKind::Native || spec.model.listed_adapters().is_empty()
        },
    },
    Rule {
        field: "spec.model.adapters",
        problem: "must be at most 1000, each with a name of its own of 1 to 128 characters",
        cel: None,
        holds: |spec| have_valid_names(spec.model.listed_adapters()),
    },
    Rule {
        field: "spec.model.adapters",
        problem: "must not have the model's own name",
        cel: Some(
            "!has(self.model.adapters) || self.model.adapters.all(a, a.name != self.model.name)",
        ),
        holds: |spec| {
            let mut adapters = spec.model.listed_adapters().iter();
            adapters.all(|adapter| adapter.name != spec.model.name)
        },
    },
    Rule {
        field: "spec.model.adapters",
        problem: "each needs either a path, or a repository and perhaps a revision",
        cel: Some(
            "!has(self.model.adapters) || self.model.adapters.all(a, \
             has(a.path) != has(a.repository) && (has(a.repository) || !has(a.revision)))",
        ),
        holds: |spec| spec.model.listed_adapters().iter().all(has_one_source),
    },
];

fn have_valid_names(adapters: &[Adapter]) -> bool {
    let mut names = HashSet::new();
    let is_valid = |name: &str| (1..=MAX_ADAPTER_NAME_LENGTH).contains(&name.chars().count());
    adapters.len() <= MAX_ADAPTERS
        && adapters
            .iter()
            .all(|adapter| is_valid(&adapter.name) && names.insert(&adapter.name))
}

fn has_one_source(adapter: &Adapter) -> bool {
    match (&adapter.path, &adapter.repository) {
        (Some(path), None) => !path.as_os_str().is_empty() && adapter.revision.is_none(),
        (None, Some(repository)) => !repository.is_empty(),
        _ => false,
    }
}

fn is_complete(reference: &Option<SecretKeyRef>) -> bool {
    match reference {
        Some(reference) => !reference.name.is_empty() && !reference.key.is_empty(),
        None => true,
    }
}

fn is_extended_resource(name: &str) -> bool {
    let is_word = |word: &str| {
        !word.is_empty()
            && word
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    name.split_once('/').is_some_and(|(domain, name)| {
        is_word(domain) && is_word(name) && domain == domain.to_lowercase()
    })
}

fn is_redis_url(url: &str) -> bool {
    let Some((scheme, address)) = url.split_once("://") else {
        return false;
    };
    ["redis", "rediss", "valkey", "valkeys"].contains(&scheme) && !address.is_empty()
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
        for rule in POOL_RULES {
            require((rule.holds)(self), rule.field, rule.problem)?;
        }
        // The field's schema says the same to the API server.
        require(
            reply_formats::allowed_values().contains(&self.model.reply_format.as_str()),
            "spec.model.replyFormat",
            &reply_formats::RULE,
        )
    }
}

impl WorkerPool {
    pub fn validate(&self) -> Result<(), Invalid> {
        require_name(&self.name_any(), "metadata.name")?;
        require_name(&self.spec.router, "spec.router")?;
        self.spec.validate()
    }
}

fn is_origin(text: &str) -> bool {
    let Some((scheme, host)) = text.split_once("://") else {
        return text == "*";
    };
    let is_scheme =
        !scheme.is_empty() && scheme.chars().all(|c| c.is_ascii_lowercase() || c == '-');
    is_scheme && !host.is_empty() && !host.contains(['/', '*', ' '])
}

impl Router {
    fn validate_tenants(&self) -> Result<(), Invalid> {
        let tenants = &self.spec.tenants;
        let field = "spec.tenants";
        let has_keys = self.spec.api_keys_secret_ref.is_some();
        require(tenants.is_empty() || has_keys, field, TENANTS_RULE)?;
        require(
            tenants.len() <= MAX_TENANTS,
            field,
            "must have at most 1000 entries",
        )?;
        let mut names = HashSet::new();
        for tenant in tenants {
            let is_new = !tenant.name.is_empty() && names.insert(&tenant.name);
            require(is_new, field, "must each have a name of their own")?;
            let has_weight = (1..=MAX_WEIGHT).contains(&tenant.weight_or_default());
            require(has_weight, field, "must each have a weight from 1 to 1000")?;
            let has_quota = tenant.tokens_per_minute != Some(0);
            require(
                has_quota,
                field,
                "must not have 0 as tokensPerMinute; use `models: []`",
            )?;
        }
        Ok(())
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        require_name(&self.name_any(), "metadata.name")?;
        require(
            !self.name_any().ends_with(POOL_SUFFIX),
            "metadata.name",
            SUFFIX_RULE,
        )?;
        if let Some(keys) = &self.spec.api_keys_secret_ref {
            require(
                !keys.name.is_empty(),
                "spec.apiKeysSecretRef.name",
                "must not be empty",
            )?;
        }
        self.validate_tenants()?;
        require(
            self.spec
                .disruption_budget
                .is_none_or(DisruptionBudget::is_valid),
            "spec.disruptionBudget",
            BUDGET_RULE,
        )?;
        require(
            self.spec.allowed_origins.iter().all(|text| is_origin(text)),
            "spec.allowedOrigins",
            "must each be * or a scheme and a host, such as https://chat.example.com, with no path",
        )?;
        require(
            self.spec.replicas >= 0,
            "spec.replicas",
            "must not be negative",
        )
    }
}
