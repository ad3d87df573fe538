//! `baton clear`: drops cached KV blocks.

use anyhow::Result;
use baton_router::Cleared;
use serde_json::json;

use super::connection::NamedTarget;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: NamedTarget,
    /// Only the workers of these WorkerPools
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pool: Vec<String>,
    /// Only the workers that serve this model
    #[arg(long, value_name = "NAME")]
    model: Vec<String>,
    /// Only these tiers
    #[arg(long, value_delimiter = ',', value_parser = ["device", "host", "disk", "pool"])]
    tier: Vec<String>,
}

pub async fn run(
    Arguments {
        target,
        pool,
        model,
        tier,
    }: Arguments,
) -> Result<()> {
    let [pool, model, tier] = [pool, model, tier].map(|names| (!names.is_empty()).then_some(names));
    let filters = json!({"pool": pool, "model": model, "tier": tier});
    let reply = target
        .connect()
        .await?
        .post("/clear_kv_blocks", &filters)
        .await?;
    match serde_json::from_value::<Vec<Cleared>>(reply.body["workers"].clone()) {
        Ok(workers) if workers.is_empty() => {
            println!("No worker is running, so nothing was cleared.")
        }
        Ok(workers) => {
            let row = |Cleared {
                           id, pool, error, ..
                       }| {
                [
                    id,
                    pool,
                    error.map_or("cleared".into(), |error| format!("failed: {error}")),
                ]
            };
            print!(
                "{}",
                crate::table::render(["WORKER", "POOL", "RESULT"], workers.into_iter().map(row))
            );
        }
        Err(_) => {}
    }
    reply.success().map(drop)
}
