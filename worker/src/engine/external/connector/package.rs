//! The connector's source, which travels inside the binary.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokio::net::UnixListener;
use tokio::process::Command;

struct SourceFile {
    name: &'static str,
    text: &'static str,
}

macro_rules! source_file {
    ($name:literal) => {
        SourceFile {
            name: $name,
            text: include_str!(concat!("../../../../connector/baton_connector/", $name)),
        }
    };
}

const SOURCE_FILES: &[SourceFile] = &[
    source_file!("__init__.py"),
    source_file!("connector.py"),
    source_file!("describe.py"),
    source_file!("groups.py"),
    source_file!("link.py"),
    source_file!("lora_loads.py"),
    source_file!("relay.py"),
    source_file!("sglang_linker.py"),
    source_file!("sglang_relay.py"),
    source_file!("sglang_room.py"),
    source_file!("share.py"),
];

/// Writes the package into `folder` and lets `command` import it.
pub fn install(folder: &Path, command: &mut Command) -> Result<()> {
    let modules = folder.join("python");
    let package = modules.join("baton_connector");
    std::fs::create_dir_all(&package)?;
    for file in SOURCE_FILES {
        std::fs::write(package.join(file.name), file.text)?;
    }

    let mut python_path: Vec<PathBuf> = vec![modules];
    if let Some(inherited) = std::env::var_os("PYTHONPATH")
        && !inherited.is_empty()
    {
        python_path.extend(std::env::split_paths(&inherited));
    }
    command.env("PYTHONPATH", std::env::join_paths(python_path)?);

    command.env("BATON_CONNECTOR_SOCKETS", folder);
    Ok(())
}

/// The socket that the package calls from one data-parallel rank.
pub fn listen(folder: &Path, rank: usize) -> Result<UnixListener> {
    let socket = folder.join(format!("connector-{rank}"));
    UnixListener::bind(socket).context("cannot open the connector's socket")
}
