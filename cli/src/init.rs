//! The commands that a worker pod's init containers run.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

#[derive(clap::Args)]
pub struct FolderArguments {
    folder: PathBuf,
    /// The user and group that workers run as
    #[arg(long)]
    owner: u32,
}

/// A node's folder belongs to root. Workers get one subfolder, and the rest stays as it is.
pub fn prepare_folder(arguments: FolderArguments) -> Result<()> {
    let folder = arguments.folder.join(baton_blocks::tiers::DISK_SUBFOLDER);
    // The worker can serve without the tier, and will report it as degraded.
    if let Err(error) = create_for(arguments.owner, &folder) {
        let folder = folder.display();
        eprintln!("cannot prepare {folder} for kvCache.disk: {error}");
    }
    Ok(())
}

fn create_for(owner: u32, folder: &Path) -> std::io::Result<()> {
    if !folder.exists() {
        std::fs::create_dir_all(folder)?;
        std::fs::set_permissions(folder, PermissionsExt::from_mode(0o770))?;
    }
    std::os::unix::fs::lchown(folder, Some(owner), Some(owner))
}

/// Copies this binary.
pub fn install(destination: &Path) -> Result<()> {
    std::env::current_exe()
        .and_then(|binary| std::fs::copy(binary, destination))
        .with_context(|| format!("cannot write {}", destination.display()))?;
    Ok(())
}
