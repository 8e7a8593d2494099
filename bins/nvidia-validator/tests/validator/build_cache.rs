//! The build cache under stand-ins for NVIDIA's entry points, which are written from how those behave.

mod machine;
mod real_programs;

use std::fs;

use gpu_driver_model::build::{DIRECTORY, Entry};

use self::machine::{ENTRY_POINT, Machine};

const SPLIT: &str = include_str!("build_cache/split.sh");
const RHEL: &str = include_str!("build_cache/rhel.sh");
const SINGLE: &str = include_str!("build_cache/single.sh");
const CACHED: &str = "from the node's cache";
const MISSED: &str = "compiled at the start, because the cache had nothing for this image and kernel";
const FAILED: &str = "compiled at the start, because the last start from the cache did not become ready";

#[test]
fn a_reboot_compiles_nothing_and_needs_no_mirror() {
    for (entry_point, stock, cached) in [
        (
            SPLIT,
            "unload, user space, update, resolve, headers, compile, compile, load",
            "unload, user space, load",
        ),
        (
            RHEL,
            "user space, unload, update, headers, compile, clean up, compile, load",
            "user space, unload, load",
        ),
        (SINGLE, "unload, update, resolve, headers, user space, compile, load", "unload, user space, load"),
    ] {
        let machine = Machine::with(entry_point);
        assert_eq!((machine.boots(), machine.journal()), (MISSED.into(), stock.into()));
        machine.write("mirror-is-down", "");
        for _ in 0..2 {
            assert_eq!((machine.boots(), machine.journal()), (CACHED.into(), cached.into()));
        }
        assert_eq!(machine.read("usr/src/nvidia-580.1/nv.c"), "source\n");
    }
}

#[test]
fn a_build_compiles_once_and_leaves_the_loaded_driver_alone() {
    for entry_point in [SPLIT, RHEL, SINGLE] {
        let machine = Machine::with(entry_point);
        machine.write("driver-is-loaded", "");
        let log = machine.build().ends_with(0);
        assert!(log.contains("make -j32 -j") && !log.contains("mounted"), "{log}");
        let journal = machine.journal();
        assert!(journal.matches("compile").count() == 1 && !journal.contains("load"), "{journal}");
        let entry = machine.read("dev/termination-log");
        assert_eq!(machine.entries(), [Entry::parse(&entry).unwrap()]);

        assert_eq!((machine.builds(0), machine.journal()), (entry, String::new()));
        assert_eq!(machine.boots(), CACHED);
    }
}

#[test]
fn a_build_that_fails_gives_its_last_lines_and_is_repeated_only_if_that_may_help() {
    let machine = Machine::with(SPLIT);
    let error = "nv.c:12:3: error: too few arguments to function 'get_user_pages'";
    machine.write("compiler-error", error);
    machine.write("mirror-is-down", "");
    assert!(machine.builds(3).ends_with("the mirror is down"));
    machine.remove("mirror-is-down");
    assert_eq!(machine.builds_again(3), error);
    assert_eq!((machine.builds_again(3), machine.journal()), (error.into(), String::new()));
    assert_eq!(machine.entries(), []);
}

#[test]
fn a_build_that_is_killed_says_nothing_against_the_driver_and_is_not_repeated() {
    let machine = Machine::with(SPLIT);
    machine.write("compiler-error", "gcc: fatal error: Killed signal terminated program cc1");
    assert!(machine.builds(0).contains("the compiler was killed"));

    machine.remove("compiler-error");
    machine.write("usr/bin/make", "#!/bin/sh\necho compiling; exec sleep 600");
    machine.build().says("compiling");
    assert!(machine.builds_again(0).contains("the compiler was killed") && machine.journal().is_empty());
    machine.build_cache("serve --address=127.0.0.1 --port=0").ends_with(0);
}

#[test]
fn an_image_that_is_not_recognised_runs_as_it_is() {
    let new_step = SPLIT.replace("    _install_driver\n", "    _install_driver\n    _sign\n");
    let mut machine = Machine::with(SPLIT);
    for (entry_point, why) in [
        (new_step.replace("init() {", "_sign() { :; }\ninit() {"), "the unknown step _sign"),
        (SPLIT.replace("--kernel-module-only", "--dkms"), "with NVIDIA's installer"),
        (SPLIT.replace("    _update_package_cache\n", ""), "does not call _update_package_cache"),
        (SPLIT.into(), "vGPU"),
    ] {
        machine.variables.extend((why == "vGPU").then_some(("DRIVER_TYPE", "vgpu")));
        machine.write(ENTRY_POINT, &entry_point);
        let mut driver = machine.boot();
        assert!(driver.says("left to the image").contains(why), "{why}");
        driver.says("the root is mounted");
        assert!(machine.journal().ends_with("compile, load"));
        drop(driver);
        assert!(machine.builds(0).contains(why) && machine.journal().is_empty(), "{why}");
    }

    machine.remove("sys/module");
    machine.write(ENTRY_POINT, &SPLIT.replace("$command", "init").replace("exec sleep 600", "exit 1"));
    assert_eq!(machine.builds(0), "nothing was built, because the entry point is not recognised");
    assert_eq!(machine.entries(), []);
}

#[test]
fn a_damaged_entry_is_built_again() {
    let machine = Machine::with(SPLIT);
    let path = machine.entry_path(&Entry::parse(&machine.builds(0)).unwrap());
    let mut bytes = fs::read(&path).unwrap();
    bytes[2000] ^= 1;
    fs::write(&path, bytes).unwrap();
    assert!(machine.boots().contains("entry was damaged: its checksum is wrong"));
    assert_eq!(machine.boots(), CACHED);
}

#[test]
fn modules_that_do_not_work_are_passed_over_once() {
    let machine = Machine::with(SPLIT);
    machine.builds(0);
    machine.write("modules-do-not-load", "");
    assert!(!machine.boot().ends_with(1).contains("mounted"));
    machine.remove("modules-do-not-load");
    assert_eq!(machine.boots(), FAILED);

    // They load, and the probe never passes. Without a mirror, they are still all that the node has.
    machine.boot().says("the root is mounted");
    machine.write("mirror-is-down", "");
    assert!(machine.boot().ends_with(1).contains(FAILED));
    assert_eq!(machine.boots(), CACHED);
}

#[test]
fn only_modules_that_have_become_ready_are_kept() {
    let machine = Machine::with(SPLIT);
    machine.write(crate::node::MARKER, "of an earlier container");
    machine.restart().says("the root is mounted");
    assert_eq!(machine.becomes_ready(machine.restart()), "kept as they were loaded");
    assert_eq!(machine.entries(), []);
}

#[test]
fn a_full_disk_costs_only_the_cache() {
    let machine = Machine::with(SPLIT);
    machine.resize(DIRECTORY, "1m");
    machine.write(&format!("{}/other", &DIRECTORY[1..]), &"x".repeat(900 << 10));
    assert!(machine.boots().contains("could not be saved: 1 MiB more would leave less than 15%"));
    machine.remove("sys/module");
    assert!(machine.builds(0).contains("the modules could not be saved"));
    machine.resize("", "1g");
    assert!(machine.builds(0).starts_with("nothing was built, because 4096 MiB more"));
    assert_eq!(machine.entries(), []);
}

#[test]
fn all_that_goes_into_a_build_is_in_its_key_and_three_entries_are_kept() {
    let mut machine = Machine::with(SPLIT);
    machine.write("sys/bus/pci/devices/0/vendor", "0x10de\n");
    machine.write("sys/bus/pci/devices/0/class", "0x030200\n");
    machine.write("sys/bus/pci/devices/0/device", "0x20b0\n");
    machine.boots();
    machine.remove("sys/module");
    let mut seen = machine.entries();
    let mut is_new = |machine: &Machine, what: &str| {
        let entry = Entry::parse(&machine.builds(0)).unwrap();
        assert!(seen.iter().all(|it| it.key != entry.key), "{what}");
        seen.push(entry);
    };
    for file in [
        ENTRY_POINT,
        "drivers/NVIDIA.run",
        "proc/version",
        "var/lib/dpkg/status",
        "sys/bus/pci/devices/0/device",
    ] {
        machine.write(file, &format!("{}\n# changed", machine.read(file)));
        is_new(&machine, file);
    }
    for variable in
        [("BUILD_CACHE_SETTINGS", "1"), ("KERNEL_MODULE_TYPE", "open"), ("DRIVER_VERSION", "580.2")]
    {
        machine.variables.push(variable);
        is_new(&machine, variable.0);
    }
    machine.write("sys/bus/pci/devices/1/vendor", "0x15b3\n");
    machine.write("sys/bus/pci/devices/1/class", "0x020700\n");
    machine.variables.push(("GPU_DIRECT_RDMA_ENABLED", "true"));
    for symbols in ["old", "new"] {
        machine.write("run/mellanox/drivers/usr/src/ofa_kernel/x86_64/6.8/Module.symvers", symbols);
        is_new(&machine, "MOFED");
    }
    let kept = machine.entries();
    let wanted = [&seen[0], &seen[seen.len() - 2], &seen[seen.len() - 1]];
    assert!(kept.len() == 3 && wanted.iter().all(|it| kept.contains(it)), "the driver in use stays");

    machine.build_cache("purge").ends_with(0);
    assert_eq!(fs::read_dir(machine.path(&DIRECTORY[1..])).unwrap().count(), 0);
}

#[test]
fn a_node_fetches_only_what_has_the_listed_checksum() {
    let (builder, node) = (Machine::with(SPLIT), Machine::with(SPLIT));
    let entry = Entry::parse(&builder.builds(0)).unwrap();
    let mut server = builder.build_cache("serve --address=127.0.0.1 --port=0");
    let address = server.says("serving on").rsplit(' ').next().unwrap().to_owned();
    node.write("nvidia-build-offers/offers", &format!("http://{address}/{entry}\n"));
    let afresh = || {
        node.build_cache("purge").ends_with(0);
        node.boots()
    };

    assert_eq!(afresh(), "fetched from another node");
    assert!(!node.journal().contains("compile"));
    assert_eq!(node.boots(), CACHED);
    node.build_cache("purge").ends_with(0);
    assert_eq!((node.builds(0), node.journal()), (entry.to_string(), String::new()));

    fs::write(builder.entry_path(&entry), "poisoned").unwrap();
    assert!(afresh().ends_with("what it sends has the wrong checksum"));
    fs::remove_file(builder.entry_path(&entry)).unwrap();
    assert!(server.ends_with(0).contains("no longer has"));
    assert!(afresh().contains(&format!("fetching from {address} failed")));
    assert!(node.journal().ends_with("compile, load"));
}
