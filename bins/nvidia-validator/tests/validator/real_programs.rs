//! NVIDIA's own libcuda, NVML and `nvidia-smi`, with no GPU and no module behind them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::node::{DRIVER_READY, Node, TOOLKIT_READY};

/// What those three need of glibc.
const SYSTEM: [&str; 5] = ["libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"];

/// `NVIDIA_DRIVER_FILES` names folders, separated by `:`, each with one driver's files somewhere below it.
#[test]
#[ignore = "needs NVIDIA_DRIVER_FILES"]
fn real_libraries_load_and_their_failures_are_told() {
    let folders =
        std::env::var_os("NVIDIA_DRIVER_FILES").expect("set NVIDIA_DRIVER_FILES; see docs/validator.md");
    for folder in std::env::split_paths(&folders) {
        let file = |name| find(&folder, name).unwrap_or_else(|| panic!("no {name} below {folder:?}"));
        let node = Node::new();
        for root in ["", "host/"] {
            add_system(&node, root);
            fs::copy(file("libnvidia-ml.so.1"), node.place(&format!("{root}usr/lib/libnvidia-ml.so.1")))
                .unwrap();
        }
        // As Debian installs it.
        fs::copy(file("nvidia-smi"), node.place("host/usr/lib/nvidia/current/nvidia-smi")).unwrap();
        node.link("host/etc/alternatives/nvidia-smi", "/usr/lib/nvidia/current/nvidia-smi");
        node.link("host/usr/bin/nvidia-smi", "/etc/alternatives/nvidia-smi");
        for skip_gpus in [false, true] {
            let line = format!("COMPONENT=driver DRIVER_VALIDATION_SKIP_GPU_INIT={skip_gpus}");
            node.fails(&line, "couldn't communicate with the NVIDIA driver");
        }
        for component in ["toolkit", "cuda", "claim"] {
            node.fails(&format!("COMPONENT={component}"), "NVML does not start: NVIDIA driver is not loaded");
        }
        assert!(!node.has(DRIVER_READY) && !node.has(TOOLKIT_READY));

        // Under an NVML that sees a GPU, libcuda is reached, and has every function that a run calls.
        node.inject("mixed/libnvidia-ml.so.1", "mixed/libcuda.so.1");
        for library in ["libcuda.so.1", "libnvidia-ptxjitcompiler.so.1"] {
            fs::copy(file(library), node.path("mixed").join(library)).unwrap();
        }
        // It needs the real /proc. Without root's rights, it makes no device node on this machine.
        let run = Command::new("unshare")
            .args(["--user", env!("CARGO_BIN_EXE_nvidia-validator")])
            .args(["--component=gpu", "--disable-gpu-count-check"])
            .env("LD_LIBRARY_PATH", node.path("mixed"))
            .output()
            .unwrap();
        let log = String::from_utf8_lossy(&run.stderr);
        assert!(run.status.code() == Some(1) && log.contains("CUDA sees 0 of the 1 GPUs"), "{log}");
    }
}

fn add_system(node: &Node, root: &str) {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps.split_whitespace().find(|word| word.ends_with("/libc.so.6")).unwrap();
    for library in SYSTEM {
        fs::copy(Path::new(libc).with_file_name(library), node.place(&format!("{root}usr/lib/{library}")))
            .unwrap();
    }
    for loader in ["lib64/ld-linux-x86-64.so.2", "lib/ld-linux-aarch64.so.1"] {
        fs::copy(node.path("launcher/ld.so"), node.place(&format!("{root}{loader}"))).unwrap();
    }
}

fn find(folder: &Path, name: &str) -> Option<PathBuf> {
    let here =
        Some(folder.join(name)).filter(|path| fs::read(path).is_ok_and(|file| file.starts_with(b"\x7fELF")));
    here.or_else(|| fs::read_dir(folder).ok()?.flatten().find_map(|entry| find(&entry.path(), name)))
}
