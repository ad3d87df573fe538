//! `cargo bench --bench placement -- [PART]... [--trace FILE]`.
//! The method is in docs/performance.md.

mod fidelity;
mod live;
mod scale;
mod sharing;
mod workload;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Arguments {
    /// By default, all
    parts: Vec<Part>,
    /// A trace in Mooncake's format, for `routers` and `fidelity`, as an absolute path
    #[arg(long)]
    trace: Option<String>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Index,
    Dynamo,
    Router,
    HotPrefix,
    Healing,
    Routers,
    Fidelity,
    Priority,
    Weights,
    Quota,
}

#[tokio::main]
async fn main() {
    let Arguments { parts, trace, .. } = Arguments::parse();
    baton_e2e::allow_many_files();
    let parts = if parts.is_empty() {
        Part::value_variants()
    } else {
        &parts
    };
    for part in parts {
        match (part, &trace) {
            (Part::Index, _) => scale::index(),
            (Part::Dynamo, _) => dynamo(),
            (Part::Router, _) => scale::router().await,
            (Part::HotPrefix, _) => live::hot_prefix().await,
            (Part::Healing, _) => live::healing().await,
            (Part::Priority, _) => sharing::priority().await,
            (Part::Weights, _) => sharing::weights().await,
            (Part::Quota, _) => sharing::quota().await,
            (Part::Routers, Some(trace)) => live::several_routers(trace).await,
            (Part::Fidelity, Some(trace)) => fidelity::compare(trace).await,
            (Part::Routers | Part::Fidelity, None) => {
                println!("A part is left out, since it needs --trace")
            }
        }
    }
}

fn dynamo() {
    let manifest = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/dynamo/Cargo.toml");
    let arguments = [
        "run",
        "--quiet",
        "--release",
        "--locked",
        "--manifest-path",
        manifest,
    ];
    assert!(
        std::process::Command::new(env!("CARGO"))
            .args(arguments)
            .status()
            .unwrap()
            .success()
    );
}
