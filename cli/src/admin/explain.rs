//! `baton explain`: why a request went where it did.

use anyhow::{Context, Result};
use baton_router::explain::{Considered, Explanation, replica_of};

use super::connection::Target;
use crate::table;

#[derive(clap::Args)]
pub struct Arguments {
    /// A response's x-request-id header, or the id in its body
    request_id: String,
    #[command(flatten)]
    target: Target,
    /// Print the router's JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(
    Arguments {
        request_id,
        target,
        json,
    }: Arguments,
) -> Result<()> {
    let id = request_id.trim();
    let id = id
        .strip_prefix("chatcmpl-")
        .or(id.strip_prefix("cmpl-"))
        .unwrap_or(id);
    let replica = replica_of(id).with_context(|| {
        format!("{request_id:?} is not a request id; take it from the x-request-id header")
    })?;
    let router = target.connect(async |_| Ok(replica.to_owned())).await?;
    let body = router.get(&format!("/explain/{id}")).await?;
    if json {
        println!("{body:#}");
    } else {
        print!("{}", describe(&serde_json::from_value(body)?));
    }
    Ok(())
}

fn describe(explanation: &Explanation) -> String {
    let Explanation {
        request_id,
        model,
        prompt_tokens,
        basis,
        candidates,
        tokens,
        ..
    } = explanation;
    let plan = |(rank, considered): (usize, &Considered)| {
        let Considered {
            decode,
            prefill,
            peer,
            expected_reuse,
            seconds,
            cost,
        } = considered.clone();
        let [prefill_worker, peer] = [prefill, peer].map(|worker| worker.unwrap_or("-".into()));
        let [queue, prefill, load, transfer, decoding, total] = [
            cost.queue,
            cost.prefill,
            cost.load,
            cost.transfer,
            cost.decode,
            seconds,
        ]
        .map(|seconds| format!("{:.1}", seconds * 1e3));
        let decode = format!("{} {decode}", if rank == 0 { '*' } else { ' ' });
        [
            decode,
            prefill_worker,
            peer,
            expected_reuse.to_string(),
            queue,
            prefill,
            load,
            transfer,
            decoding,
            total,
        ]
    };
    let header = [
        "  DECODE ON",
        "PREFILL ON",
        "PULL FROM",
        "CACHED",
        "QUEUE",
        "PREFILL",
        "LOAD",
        "TRANSFER",
        "DECODE",
        "TOTAL",
    ];
    let plans = table::render(header, candidates.iter().enumerate().map(plan));
    let outcome = |(name, count): (&str, u32)| {
        let name = name
            .replace("reused_", "reused from ")
            .replace("passed_over", "held elsewhere, passed over for load");
        [
            name,
            count.to_string(),
            format!(
                "{:.1}%",
                100.0 * f64::from(count) / f64::from(*prompt_tokens)
            ),
        ]
    };
    let outcomes = tokens
        .by_name()
        .into_iter()
        .filter(|(_, count)| *count > 0)
        .map(outcome);
    format!(
        "Request {request_id}: {prompt_tokens} prompt tokens for {model}, placed by {basis}.\n\n\
         The cheapest plans, with their costs in ms (* was chosen):\n{plans}\n{}",
        table::render(["OUTCOME", "TOKENS", "SHARE"], outcomes)
    )
}
