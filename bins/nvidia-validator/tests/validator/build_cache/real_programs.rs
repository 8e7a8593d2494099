//! The hook's recognition over every revision of NVIDIA's entry points.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use super::machine::{ENTRY_POINT, Machine};

/// The earliest day of the images that are in use.
const SINCE: &str = "2022-12-01";
const SERVED: [&str; 6] = ["rhel8", "rhel9", "rhel10", "ubuntu20.04", "ubuntu22.04", "ubuntu24.04"];

fn git(arguments: &[&str]) -> String {
    let source = std::env::var("NVIDIA_DRIVER_CONTAINER_SOURCE").unwrap();
    String::from_utf8_lossy(
        &Command::new("git").args(["-C", &source]).args(arguments).output().unwrap().stdout,
    )
    .into()
}

#[test]
#[ignore = "needs NVIDIA_DRIVER_CONTAINER_SOURCE"]
fn every_revision_of_the_entry_points() {
    let mut machine = Machine::with("");
    machine.add_programs(&["/usr/bin/getopt", "/bin/sed", "/usr/bin/dirname", "/usr/bin/cat"]);
    machine.variables.extend([
        ("TARGETARCH", "amd64"),
        ("DRIVER_TYPE", "passthrough"),
        ("DRIVER_BRANCH", "580"),
    ]);
    machine.variables.extend([
        ("RHEL_VERSION", "9.4"),
        ("KERNEL_VERSION", "6.8.0"),
        ("DRIVER_ARCH", "x86_64"),
    ]);
    machine.variables.push(("KERNEL_MODULE_TYPE", "open"));
    // A build that is recognised then ends for lack of room, before any step has run.
    machine.resize("", "1g");

    let (mut seen, mut counts, mut wrong) = (BTreeSet::new(), BTreeMap::<_, u32>::new(), Vec::new());
    let log = git(&["log", "--all", "--reverse", "--format=%H %cs", "--", "*nvidia-driver"]);
    for (commit, day) in log.lines().filter_map(|line| line.split_once(' ')) {
        for line in git(&["ls-tree", "-r", "--format=%(objectname) %(path)", commit]).lines() {
            let Some((blob, folder)) = line.strip_suffix("/nvidia-driver").and_then(|it| it.split_once(' '))
            else {
                continue;
            };
            if !seen.insert(blob.to_owned()) {
                continue;
            }
            machine.write(ENTRY_POINT, &git(&["show", blob]));
            let common = git(&["show", &format!("{commit}:{folder}/common.sh")]);
            ["usr/bin/common.sh", "usr/local/bin/common.sh"]
                .iter()
                .for_each(|path| machine.write(path, &common));
            let message = machine.builds(0);
            let is_recognised = message.contains("MiB more");
            *counts.entry((folder.to_owned(), is_recognised)).or_default() += 1;
            let must_not = ["precompiled", "26.04", "vgpu"].iter().any(|part| folder.contains(part));
            let mut bash = Command::new("bash");
            let is_valid = bash.arg("-n").arg(machine.path(ENTRY_POINT)).output().unwrap().status.success();
            let must = SERVED.contains(&folder) && day >= SINCE && is_valid;
            if (must && !is_recognised) || (must_not && is_recognised) {
                wrong.push(format!("{folder} of {day} ({blob}): {message}"));
            }
        }
    }
    println!("{} revisions, by folder and whether they are recognised: {counts:?}", seen.len());
    assert!(!seen.is_empty() && wrong.is_empty(), "{wrong:#?}");
}
