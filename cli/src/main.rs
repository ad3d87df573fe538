//! `baton`, the one binary.

mod admin;
mod commit;
mod init;
mod input;
mod plan;
mod probe;
mod process;
mod simulate;
mod table;
mod up;

use clap::{CommandFactory, Parser};

/// Serves language models with prefill and decode in separate worker pools.
#[derive(Parser)]
#[command(name = "baton", version)]
enum Command {
    /// Run manifests on this machine, without a cluster
    Up(up::Arguments),
    /// Show a router's pools and workers, and how full their caches are
    Status(admin::status::Arguments),
    /// Show why a request went where it did, and what became of each prompt token
    Explain(admin::explain::Arguments),
    /// Drop cached KV blocks, on all workers or some
    Clear(admin::clear::Arguments),
    /// Replay a trace against simulated workers, under Baton's placement or a peer's
    Simulate(simulate::Arguments),
    /// Find the smallest fleet that keeps 99% of a trace's requests within latency targets
    Plan(plan::Arguments),
    /// Time a running pool, and write a file for --timing in plan and simulate
    Calibrate(admin::calibrate::Arguments),
    /// Test this machine's kernels and copy speeds, with nothing downloaded
    Check(baton_check::Arguments),
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Reconcile Routers and WorkerPools (what the operator's pod runs)
    Operator(process::OperatorArguments),
    /// Serve the OpenAI API (what a Router's pods run)
    Router(process::RouterArguments),
    /// Run a model (what a WorkerPool's pods run)
    Worker(process::WorkerArguments),
    /// Make a node's folder ready for a disk tier (what a worker pod's init container runs)
    #[command(hide = true)]
    PrepareFolder(init::FolderArguments),
    /// Copy this binary (what a vLLM pod's init container runs)
    #[command(hide = true)]
    Install { destination: std::path::PathBuf },
    /// Compile and follow JSON schemas (what a native worker runs as its child)
    #[command(hide = true)]
    SchemaProcess,
}

fn main() {
    baton_protocol::abort_on_deadlock();
    baton_worker::choose_tls_provider();
    if let Some(path) = probe::requested_path() {
        exit(probe::run(&path));
    }
    if let Some(report) = commit::requested_report() {
        exit(commit::resolve(&report));
    }
    run_and_exit(Command::parse());
}

#[tokio::main]
async fn run_and_exit(command: Command) {
    let outcome = match command {
        Command::Up(arguments) => up::run(arguments).await,
        Command::Explain(arguments) => admin::explain::run(arguments).await,
        Command::Status(arguments) => admin::status::run(arguments).await,
        Command::Clear(arguments) => admin::clear::run(arguments).await,
        Command::PrepareFolder(arguments) => init::prepare_folder(arguments),
        Command::Install { destination } => init::install(&destination),
        Command::SchemaProcess => baton_worker::schema::run_child(),
        Command::Simulate(arguments) => simulate::run(arguments),
        Command::Plan(arguments) => plan::run(arguments),
        Command::Calibrate(arguments) => admin::calibrate::run(arguments).await,
        Command::Check(arguments) => baton_check::run(arguments).await,
        Command::Completions { shell } => print_completions(shell),
        Command::Operator(arguments) => process::run_operator(arguments).await,
        Command::Router(arguments) => process::run_router(arguments).await,
        Command::Worker(arguments) => process::run_worker(arguments).await,
    };
    // Returning would wait for threads that may never end, such as the engine's.
    exit(outcome);
}

fn exit(outcome: anyhow::Result<()>) -> ! {
    if let Err(error) = &outcome {
        // The operator finds this line by its prefix, and copies it into the resource's status.
        eprintln!("error: {error:#}");
    }
    baton_logging::finish();
    std::process::exit(if outcome.is_ok() { 0 } else { 1 });
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "baton", &mut script);
    Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
}
