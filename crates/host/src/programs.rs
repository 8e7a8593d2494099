//! Finding a program in another root file system, as a process with that root would.

use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

/// After the usual ones come those of Talos, Flatcar, NixOS and WSL.
const DIRECTORIES: [&str; 10] = [
    "/usr/bin",
    "/usr/sbin",
    "/bin",
    "/sbin",
    "/usr/local/bin",
    "/usr/local/sbin",
    "/opt/bin",
    "/run/current-system/sw/bin",
    "/usr/lib/wsl/lib",
    "/",
];
/// A link to there is a shortcut to a driver container's program, and not the node's own.
const DRIVER_CONTAINER: &str = "run/nvidia/driver";
/// As in the kernel.
const MOST_LINKS: u32 = 40;

/// The path of a program inside `root`, for [`chrooted`](crate::chrooted).
///
/// An empty file does not count: it is what is left where a runtime once mounted the real one.
pub fn find_program(root: &Path, name: &str) -> Option<PathBuf> {
    let is_program = |file: PathBuf| {
        let runs =
            |it: std::fs::Metadata| it.is_file() && it.len() > 0 && it.permissions().mode() & 0o111 != 0;
        !file.starts_with(DRIVER_CONTAINER) && root.join(file).metadata().is_ok_and(runs)
    };
    let mut candidates = DIRECTORIES.iter().map(|directory| Path::new(directory).join(name));
    candidates.find(|path| resolve(root, path).is_some_and(is_program))
}

/// The path without links, relative to `root`. `openat2` would do this, but RHEL 8's kernel lacks it.
fn resolve(root: &Path, path: &Path) -> Option<PathBuf> {
    let (mut resolved, mut rest, mut links) = (PathBuf::new(), path.to_owned(), 0);
    loop {
        let mut components = rest.components();
        let Some(first) = components.next() else { return Some(resolved) };
        let mut after = components.as_path().to_owned();
        match first {
            Component::RootDir => resolved.clear(),
            Component::ParentDir => _ = resolved.pop(),
            Component::Normal(name) => match root.join(&resolved).join(name).read_link() {
                Ok(_) if links == MOST_LINKS => return None,
                Ok(target) => (after, links) = (target.join(after), links + 1),
                Err(_) => resolved.push(name),
            },
            Component::CurDir | Component::Prefix(_) => {}
        }
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn links_resolve_inside_the_root_and_only_programs_count() {
        let root = tempfile::tempdir().unwrap();
        let place = |path: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        };
        let link = |path, target| std::os::unix::fs::symlink(target, place(path)).unwrap();
        let write = |path, text, mode| {
            fs::write(place(path), text).unwrap();
            fs::set_permissions(place(path), fs::Permissions::from_mode(mode)).unwrap();
        };
        write("usr/bin/tool", "", 0o755);
        write("usr/sbin/tool", "text", 0o644);
        link("bin/tool", "/bin/tool");
        link("sbin/tool", "/proc/self/exe");
        link("usr/local/sbin/tool", "../../../../../../../../proc/self/exe");
        write("run/nvidia/driver/usr/bin/tool", "text", 0o755);
        link("var/run", "../run");
        link("usr/local/bin/tool", "/var/run/nvidia/driver/usr/bin/tool");
        assert_eq!(find_program(root.path(), "tool"), None);

        link("run/current-system", "/nix/store/system");
        link("nix/store/system/sw", "/nix/store/path");
        link("nix/store/path/bin/tool", "../../driver/bin/tool");
        write("nix/store/driver/bin/tool", "text", 0o555);
        assert_eq!(find_program(root.path(), "tool"), Some("/run/current-system/sw/bin/tool".into()));
    }
}
