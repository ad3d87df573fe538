//! `cargo bench --bench placement -- [PART]... [--trace FILE]`.
//! The method is in docs/performance.md.

mod live;
mod scale;
mod workload;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Arguments {
    /// By default, all
    parts: Vec<Part>,
    /// A trace in Mooncake's format, for `routers`, as an absolute path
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
}

#[tokio::main]
async fn main() {
    let Arguments { parts, trace, .. } = Arguments::parse();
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
            (Part::Routers, Some(trace)) => live::several_routers(trace).await,
            (Part::Routers, None) => println!("Several routers: left out, since it needs --trace"),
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
