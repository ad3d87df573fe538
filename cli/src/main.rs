//! `baton`, the one binary.

mod admin;
mod input;
mod logging;
mod process;
mod simulate;
mod table;
mod up;

use clap::Parser;

/// Serves language models with prefill and decode in separate worker pools.
#[derive(Parser)]
#[command(name = "baton", version)]
enum Command {
    /// Run manifests on this machine, without a cluster
    Up(up::Arguments),
    /// Show why a request went where it did, and what became of each prompt token
    Explain(admin::explain::Arguments),
    /// Replay a trace against simulated workers, under Baton's placement or a peer's
    Simulate(simulate::Arguments),
    /// Reconcile Routers and WorkerPools (what the operator's pod runs)
    Operator(process::OperatorArguments),
    /// Serve the OpenAI API (what a Router's pods run)
    Router(process::RouterArguments),
    /// Run a model (what a WorkerPool's pods run)
    Worker(process::WorkerArguments),
}

#[tokio::main]
async fn main() {
    let outcome = match Command::parse() {
        Command::Up(arguments) => up::run(arguments).await,
        Command::Explain(arguments) => admin::explain::run(arguments).await,
        Command::Simulate(arguments) => simulate::run(arguments),
        Command::Operator(arguments) => process::run_operator(arguments).await,
        Command::Router(arguments) => process::run_router(arguments).await,
        Command::Worker(arguments) => process::run_worker(arguments).await,
    };
    if let Err(error) = &outcome {
        // The operator finds this line by its prefix, and copies it into the resource's status.
        eprintln!("error: {error:#}");
    }
    // Returning would wait for threads that never end, such as the engine's.
    std::process::exit(outcome.is_err().into());
}
