//! Finding the processes that hold a device, and their pods.

use std::fs;
use std::path::Path;

use crate::Holder;

/// The processes that have a matching device open or mapped. `is_device` gets the path below `/dev`.
///
/// Processes come and go during the scan, so one that cannot be read is left out.
pub(super) fn holding(proc: &Path, is_device: impl Fn(&str) -> bool) -> Vec<Holder> {
    let matches = |path: &str| path.rsplit_once("/dev/").is_some_and(|(_, name)| is_device(name));
    let inspect = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let process = entry.path();
        let device = open_file(&process, matches).or_else(|| mapped_file(&process, matches))?;
        let command = read(&process.join("comm")).trim_end().to_owned();
        Some(Holder { pid, command, device, pod_uid: pod_uid(&read(&process.join("cgroup"))) })
    };
    let mut holders: Vec<_> =
        fs::read_dir(proc).into_iter().flatten().flatten().filter_map(inspect).collect();
    holders.sort_by_key(|holder| holder.pid);
    holders
}

fn open_file(process: &Path, matches: impl Fn(&str) -> bool) -> Option<String> {
    let is_plain_file = |link: &Path| fs::metadata(link).is_ok_and(|file| file.is_file() || file.is_dir());
    fs::read_dir(process.join("fd")).ok()?.flatten().find_map(|descriptor| {
        let target = fs::read_link(descriptor.path()).ok()?.to_string_lossy().into_owned();
        // A path such as /home/dev/nvidia.log looks like a device and is none.
        (matches(&target) && !is_plain_file(&descriptor.path())).then_some(target)
    })
}

/// A mapping pins the module even after its file is closed.
fn mapped_file(process: &Path, matches: impl Fn(&str) -> bool) -> Option<String> {
    let maps = read(&process.join("maps"));
    let mut paths = maps.lines().filter_map(|line| line.get(line.find('/')?..));
    paths.find(|path| path.starts_with("/dev/") && matches(path)).map(str::to_owned)
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The kubelet names a pod's cgroup `pod<UID>`; with systemd, the dashes become underscores.
fn pod_uid(cgroups: &str) -> Option<String> {
    cgroups.split("pod").skip(1).find_map(|rest| {
        let uid = rest.split(|c: char| !c.is_ascii_hexdigit() && c != '-' && c != '_').next()?;
        // A static pod has a hash of 32 digits in place of a UUID.
        matches!(uid.len(), 32 | 36).then(|| uid.replace('_', "-"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_are_recognised_under_both_cgroup_drivers() {
        let uid = "0a1b2c3d-1111-2222-3333-444455556666";
        let systemd = uid.replace('-', "_");
        for cgroup in [
            format!("0::/kubepods/besteffort/pod{uid}/abc\n"),
            format!(
                "0::/../../kubepods-burstable.slice/kubepods-burstable-pod{systemd}.slice/crio-abc.scope"
            ),
        ] {
            assert_eq!(pod_uid(&cgroup).as_deref(), Some(uid), "{cgroup}");
        }
        assert_eq!(pod_uid("0::/system.slice/podman.service"), None);
    }
}
