//! Reads this process's memory limit from Linux's control groups, of either version.

use std::path::Path;

use baton_crds::ByteSize;

pub fn memory_limit() -> Option<ByteSize> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    lowest_limit(&groups, Path::new("/sys/fs/cgroup"))
}

/// Any group above its own may limit it too. In a container, the mount's root is its own group.
fn lowest_limit(groups: &str, mount: &Path) -> Option<ByteSize> {
    let mut limits = Vec::new();
    for line in groups.lines() {
        let (hierarchy, file, group) = match Vec::from_iter(line.splitn(3, ':'))[..] {
            [_, "", group] => ("", "memory.max", group),
            [_, "memory", group] => ("memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        for folder in Path::new(group.trim_start_matches('/')).ancestors() {
            let text = std::fs::read_to_string(mount.join(hierarchy).join(folder).join(file));
            // Without a limit, version 2 says `max`.
            limits.extend(text.ok().and_then(|text| text.trim().parse::<u64>().ok()));
        }
    }
    limits.into_iter().min().map(ByteSize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_at_or_above_its_group_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (path, limit) in [
            ("pod/memory.max", "400\n"),
            ("pod/worker/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "300\n"),
        ] {
            let path = mount.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, limit).unwrap();
        }
        let limit = |groups| lowest_limit(groups, mount.path());
        assert_eq!(limit("0::/pod/worker\n"), Some(ByteSize(400)));
        assert_eq!(
            limit("4:memory:/not/mounted\n1:cpu:/pod\n0::/\n"),
            Some(ByteSize(300))
        );
        assert_eq!(limit("0::/other\n"), None);
    }
}
