//! The contract between routers and workers: the gRPC messages, block names and the fleet token.

mod deadlocks;
mod eviction_hint;
mod evictions;
mod fleet_token;
pub mod grammar;
mod hash;
pub mod logit_bias;
pub mod open_metrics;
mod standing;
pub mod topology;
pub mod trace;
mod units;

pub use deadlocks::abort_on_deadlock;
pub use eviction_hint::{EvictionHint, Rank};
pub use evictions::RecentEvictions;
pub use fleet_token::{FleetToken, PREVIOUS_TOKEN_HEADER, PREVIOUS_TOKEN_KEY};
pub use hash::{BlockHash, Identity, ImageInBlock, StorageKey};
pub use standing::{Claim, Standing};
pub use units::{BlockSize, Blocks, Ticket, Tokens};

/// Generated from `proto/worker.proto`.
#[allow(clippy::large_enum_variant)]
pub mod wire {
    tonic::include_proto!("baton.v1");

    /// The group whose block size the hashes use: the one that keeps every token. Window and Mamba
    /// groups drop blocks that a prefix needs, and may be smaller. `None` until that group is
    /// known.
    pub fn routing_group(groups: &[CacheGroup]) -> Option<usize> {
        groups.iter().position(|group| {
            matches!(group.kind.as_str(), "full_attention" | "mla_attention")
                && group.block_size > 0
        })
    }
}

/// Large enough for the biggest published `tokenizer.json`, and for a prompt of ten million tokens.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// The longest that a worker's state stream stays silent.
pub const HEARTBEAT: std::time::Duration = std::time::Duration::from_secs(1);

impl wire::Tier {
    /// Nearest first.
    pub const ALL: [Self; 3] = [Self::Device, Self::Host, Self::Disk];
}

impl wire::Reuse {
    pub fn total(&self) -> u32 {
        [self.device, self.host, self.disk, self.pool, self.peer]
            .into_iter()
            .fold(0, u32::saturating_add)
    }
}

impl wire::Source {
    /// Where follower number `member` finds its part of the blocks. The first follower is 1.
    pub fn for_follower(&self, member: usize) -> Option<Self> {
        let identity = self.identity[..].try_into().map(Identity);
        Some(Self {
            address: self.follower_addresses.get(member - 1)?.clone(),
            identity: identity.map_or(Vec::new(), |whole| whole.of_follower(member).0.into()),
            follower_addresses: Vec::new(),
            ..*self
        })
    }
}

impl wire::Output {
    pub fn refusal(ticket: u64, error: impl Into<String>) -> Self {
        Self {
            ticket,
            finish: wire::Finish::Refused.into(),
            error: error.into(),
            ..Self::default()
        }
    }

    pub fn invalid(ticket: u64, error: impl Into<String>) -> Self {
        Self {
            finish: wire::Finish::Invalid.into(),
            ..Self::refusal(ticket, error)
        }
    }

    pub fn leaving(ticket: u64) -> Self {
        Self {
            finish: wire::Finish::Leaving.into(),
            ..Self::refusal(ticket, "it is shutting down")
        }
    }

    /// Whether it adds nothing to the answer.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty() && self.pieces.is_empty()
    }

    /// What it adds to [`wire::EngineReading::piece_lengths`].
    pub fn piece_lengths(&self) -> impl Iterator<Item = u32> {
        let lengths = self.pieces.iter().map(|piece| piece.tokens);
        lengths.filter(|tokens| *tokens > 0)
    }

    /// Appends a later output of the same request.
    pub fn absorb(&mut self, later: Self) {
        self.tokens.extend(later.tokens);
        self.logprobs.extend(later.logprobs);
        self.pieces.extend(later.pieces);
        self.prompt_logprobs.extend(later.prompt_logprobs);
        self.embedding.extend(later.embedding);
        self.finish = later.finish;
        self.error = later.error;
    }
}

impl wire::TextFiles {
    pub fn digest(&self) -> [u8; 32] {
        let mut files = vec![
            &self.tokenizer_json,
            &self.tokenizer_config_json,
            &self.chat_template_jinja,
            &self.generation_config_json,
            &self.config_json,
        ];
        // Older routers check the digest, and know only those five.
        if !self.reply_format.is_empty() {
            files.push(&self.reply_format);
        }
        let files: Vec<&[u8]> = files.into_iter().map(String::as_bytes).collect();
        hash::digest_fields("baton text files v1", &files)
    }
}

#[cfg(test)]
mod tests {
    use super::wire::{CacheGroup, routing_group};

    fn block_size(groups: &[(&str, u32)]) -> Option<usize> {
        let groups = groups.iter().map(|&(kind, block_size)| CacheGroup {
            kind: kind.into(),
            block_size,
            window: None,
        });
        let groups: Vec<_> = groups.collect();
        routing_group(&groups).map(|index| groups[index].block_size as usize)
    }

    #[test]
    fn routing_uses_the_attention_group_and_never_guesses() {
        assert_eq!(
            block_size(&[("mamba", 16), ("mla_attention", 64)]),
            Some(64)
        );
        assert_eq!(
            block_size(&[("sliding_window", 16), ("full_attention", 32)]),
            Some(32)
        );
        assert_eq!(block_size(&[("mamba", 16), ("full_attention", 0)]), None);
        assert_eq!(block_size(&[]), None);
    }
}
