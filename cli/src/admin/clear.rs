//! `baton clear`: drops cached KV blocks.

use anyhow::Result;
use baton_router::Cleared;
use serde_json::json;

use super::connection::NamedTarget;
use crate::table;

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

pub async fn run(arguments: Arguments) -> Result<()> {
    // To the router, a filter that is null selects everything.
    let filter = |names: Vec<String>| (!names.is_empty()).then_some(names);
    let filters = json!({
        "pool": filter(arguments.pool),
        "model": filter(arguments.model),
        "tier": filter(arguments.tier),
    });
    let router = arguments.target.connect().await?;
    let reply = router.post("/clear_kv_blocks", &filters).await?;
    // A reply lists the workers even if some of them failed.
    if let Ok(workers) = serde_json::from_value::<Vec<Cleared>>(reply.body["workers"].clone()) {
        if workers.is_empty() {
            println!("No worker is running, so nothing was cleared.");
        } else {
            let rows = workers.into_iter().map(row);
            print!("{}", table::render(["WORKER", "POOL", "RESULT"], rows));
        }
    }
    reply.success()?;
    Ok(())
}

fn row(worker: Cleared) -> [String; 3] {
    let result = match worker.error {
        Some(error) => format!("failed: {error}"),
        None => "cleared".into(),
    };
    [worker.id, worker.pool, result]
}
