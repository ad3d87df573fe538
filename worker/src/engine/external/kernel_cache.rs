//! Where an engine keeps the kernels that it compiles.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use baton_crds::EngineKind;
use baton_crds::names::kernel_caches;
use tokio::process::Command;

const CUBIN_VARIABLE: &str = "FLASHINFER_CUBIN_DIR";
/// Prints the folder of FlashInfer's prebuilt kernels, without importing them.
const FIND_CUBINS: &str = "import importlib.util as u; \
    print(u.find_spec('flashinfer_cubin').submodule_search_locations[0] + '/cubins', end='')";

/// The operator puts these caches on the model's claim, which may be read-only. The engine would
/// then fail to start, so it is left to use its usual folders. `variable` reads the environment.
pub fn avoid_unwritable_folders(
    engine: EngineKind,
    command: &mut Command,
    variable: impl Fn(&'static str) -> Option<OsString>,
) {
    for cache in kernel_caches(engine) {
        let Some(folder) = variable(cache.variable) else {
            continue;
        };
        if let Err(error) = check_writable(Path::new(&folder)) {
            tracing::warn!(?folder, %error, "cannot keep compiled kernels there");
            command.env_remove(cache.variable);
        }
    }
}

/// For some models FlashInfer adds files to its installed package, which a pod cannot write. It is
/// then given a folder in `scratch` that links to the package's files, and so downloads no more
/// than it would have.
pub fn let_flashinfer_write(command: &mut Command, scratch: &Path) {
    if std::env::var_os(CUBIN_VARIABLE).is_some() {
        return;
    }
    let found = std::process::Command::new("python3")
        .args(["-c", FIND_CUBINS])
        .output();
    let Some(found) = found.ok().filter(|found| found.status.success()) else {
        return;
    };
    let package = PathBuf::from(String::from_utf8_lossy(&found.stdout).as_ref());
    if check_writable(&package).is_err() {
        let copy = scratch.join("flashinfer-cubins");
        if let Err(error) = link_files(&package, &copy) {
            tracing::warn!(%error, "FlashInfer will download some kernels again");
        }
        command.env(CUBIN_VARIABLE, copy);
    }
}

/// The copy has real folders, so that files can be added to each.
fn link_files(original: &Path, copy: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(copy)?;
    for entry in std::fs::read_dir(original)? {
        let entry = entry?;
        let inner = copy.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            link_files(&entry.path(), &inner)?;
        } else {
            std::os::unix::fs::symlink(entry.path(), inner)?;
        }
    }
    Ok(())
}

fn check_writable(folder: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    tempfile::tempfile_in(folder)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vllm_is_not_told_of_a_folder_that_cannot_be_written() {
        let claim = tempfile::tempdir().unwrap();
        // A file in the folder's place stops even root.
        std::fs::write(claim.path().join("TRITON_CACHE_DIR"), "").unwrap();
        let mut command = Command::new("vllm");
        let variable = |name| Some(claim.path().join(name).into());
        avoid_unwritable_folders(EngineKind::Vllm, &mut command, variable);

        let changes: Vec<_> = command.as_std().get_envs().collect();
        assert_eq!(changes, [("TRITON_CACHE_DIR".as_ref(), None)]);
        assert!(claim.path().join("VLLM_CACHE_ROOT").is_dir());
    }

    #[test]
    fn a_linked_copy_has_the_packages_files_and_keeps_new_ones_to_itself() {
        let folder = tempfile::tempdir().unwrap();
        let at = |path| folder.path().join(path);
        std::fs::create_dir_all(at("package/gemm")).unwrap();
        std::fs::write(at("package/gemm/a.cubin"), "a").unwrap();
        link_files(&at("package"), &at("copy")).unwrap();
        std::fs::write(at("copy/gemm/b.cubin"), "b").unwrap();
        assert_eq!(std::fs::read(at("copy/gemm/a.cubin")).unwrap(), b"a");
        assert!(!at("package/gemm/b.cubin").exists());
    }
}
