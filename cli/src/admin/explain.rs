//! `baton explain`: why a request went where it did.

use anyhow::{Context, Result};
use baton_router::explain::{Considered, Explanation, TokenUsage, replica_of};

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

pub async fn run(arguments: Arguments) -> Result<()> {
    let request_id = arguments.request_id;
    let id = request_id.trim();
    let mut prefixes = ["chatcmpl-", "cmpl-", "resp_", "msg_"].into_iter();
    let id = prefixes
        .find_map(|prefix| id.strip_prefix(prefix))
        .unwrap_or(id);
    let replica = replica_of(id).with_context(|| {
        format!("{request_id:?} is not a request id; take it from the x-request-id header")
    })?;
    let its_pod = async |_: &kube::Client| Ok(replica.to_owned());
    let router = arguments.target.connect(its_pod).await?;
    let body = router.get(&format!("/explain/{id}")).await?;
    if arguments.json {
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
        ..
    } = explanation;
    let details = details(explanation);
    let plans = plans_table(&explanation.candidates);
    let outcomes = outcomes_table(explanation);
    format!(
        "Request {request_id}: {prompt_tokens} prompt tokens for {model}, placed by {basis}.\n{details}\n\
         The best plans. Each cost is a weighted score, and the lowest total wins (* was chosen):\n{plans}\n{outcomes}"
    )
}

/// Empty for a router of the first release.
fn details(explanation: &Explanation) -> String {
    let Explanation {
        tenant,
        pool,
        revision,
        ..
    } = explanation;
    let Some(TokenUsage {
        computed,
        cached,
        output,
    }) = explanation.usage
    else {
        return String::new();
    };
    let user = match tenant.as_str() {
        "" => "It".to_owned(),
        name => format!("The tenant {name}"),
    };
    let why = match &explanation.reasons[..] {
        [] => String::new(),
        reasons => format!(", because {}", reasons.join(", and ")),
    };
    format!(
        "It went to the revision {revision} in the pool {pool}{why}.\n\
         {user} has used {computed} computed, {cached} cached and {output} output tokens.\n"
    )
}

/// The first plan is the one that was chosen.
fn plans_table(plans: &[Considered]) -> String {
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
    let mut rows = Vec::new();
    for plan in plans {
        let mark = if rows.is_empty() { '*' } else { ' ' };
        rows.push([
            format!("{mark} {}", plan.decode),
            plan.prefill.clone().unwrap_or("-".into()),
            plan.peer.clone().unwrap_or("-".into()),
            plan.expected_reuse.to_string(),
            score(plan.cost.queue),
            score(plan.cost.prefill),
            score(plan.cost.load),
            score(plan.cost.transfer),
            score(plan.cost.decode),
            score(plan.seconds),
        ]);
    }
    table::render(header, rows)
}

/// Costs are weighted seconds. A thousand times that is easier to read.
fn score(cost: f64) -> String {
    format!("{:.1}", cost * 1e3)
}

/// What became of the prompt's tokens.
fn outcomes_table(explanation: &Explanation) -> String {
    let mut rows = Vec::new();
    for (name, tokens) in explanation.tokens.by_name() {
        if tokens == 0 {
            continue;
        }
        let outcome = name
            .replace("reused_", "reused from ")
            .replace("passed_over", "held elsewhere, passed over for load");
        let percent = 100.0 * f64::from(tokens) / f64::from(explanation.prompt_tokens);
        rows.push([outcome, tokens.to_string(), format!("{percent:.1}%")]);
    }
    table::render(["OUTCOME", "TOKENS", "SHARE"], rows)
}
