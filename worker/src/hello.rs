//! How a worker introduces itself to routers.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use baton_crds::Role;
use baton_protocol::wire;

use crate::download;
use crate::engine::Description;
use crate::group::{FollowerLink, Readiness};
use crate::options::Options;

pub fn of_rank(
    options: &Options,
    engine: &Description,
    folder: &Path,
    text_files: &wire::TextFiles,
    transfer_port: u16,
) -> wire::Hello {
    let role = match options.spec.role {
        Role::Prefill => wire::Role::Prefill,
        Role::Decode => wire::Role::Decode,
        Role::Both => wire::Role::Both,
    };
    wire::Hello {
        incarnation: fastrand::u64(1..),
        role: role.into(),
        model: Some(wire::Model {
            name: options.spec.model.name.clone(),
            weights_digest: engine.weights_digest.to_vec(),
            text_digest: text_files.digest().to_vec(),
            vocab_size: engine.vocab_size as u32,
            max_tokens: engine.max_tokens as u32,
            commit: download::commit_of(folder).unwrap_or_default().to_owned(),
            embeds: engine.embeds,
        }),
        cache_identity: Some(engine.cache_identity.clone()),
        cache_groups: engine.cache_groups.clone(),
        keeps_its_blocks: !engine.lends_blocks,
        reads_packed_logit_bias: true,
        engine_front_end: engine
            .front_end
            .as_ref()
            .map(|front_end| front_end.describe()),
        follows_grammars: engine.follows_grammars,
        reads_min_tokens: true,
        scores_prompts: true,
        relays_spending: true,
        engine_version: engine.version.clone(),
        topology: Some(options.topology(engine.devices.clone())),
        transfer_port: transfer_port.into(),
        pid: std::process::id(),
        followers: Vec::new(),
        data_parallel_rank: None,
        other_ranks: Vec::new(),
        memory_problem: String::new(),
    }
}

/// Adds what only the leader's first rank tells. `own` is the leader's readiness, and the others'
/// are in the order of the `followers`.
pub fn add_group(
    hello: &mut wire::Hello,
    own: &Readiness,
    followers: &[Arc<FollowerLink>],
    others: &[Readiness],
) {
    let mut add_ranks = |host: String, readiness: &Readiness| {
        for port in &readiness.rank_ports {
            hello.other_ranks.push(wire::OtherRank {
                rank: hello.other_ranks.len() as u32 + 1,
                host: host.clone(),
                port: (*port).into(),
            });
        }
    };
    add_ranks(String::new(), own);
    for (follower, readiness) in followers.iter().zip(others) {
        add_ranks(follower.host.to_string(), readiness);
        let port = readiness.transfer_port;
        let address = port.map(|port| SocketAddr::new(follower.host, port).to_string());
        hello.followers.push(wire::Follower {
            id: follower.joining.id.clone(),
            pid: follower.joining.pid,
            topology: Some(follower.joining.topology.clone()),
            transfer_address: address.unwrap_or_default(),
        });
    }
}
