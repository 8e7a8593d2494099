//! NVIDIA's own libraries and programs, with no GPU and no module behind them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpu_driver_lab::{Lab, workspace_root};
use serde_json::json;

use crate::cluster::{POD, connect};
use crate::health;
use crate::node::{DRIVER_READY, Node, TOOLKIT_READY};

/// What they need of glibc.
const SYSTEM: [&str; 6] =
    ["libresolv.so.2", "libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"];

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

#[test]
#[ignore = "needs GPU_DRIVER_MOCK_NVML"]
fn an_xid_from_nvidias_mock_is_seen() {
    let node = Node::with_driver();
    node.validate();
    add_system(&node, "");
    fs::copy(std::env::var_os("GPU_DRIVER_MOCK_NVML").unwrap(), node.place("mock/libnvidia-ml.so.1"))
        .unwrap();
    for (failure, cause) in [
        (json!({"mode": "ecc_uncorrectable", "xid": {"code": 48}}), "GPU 0 (GPU-7): XID 48"),
        (json!({"mode": "fallen_off_bus"}), "GPU 0 (GPU-7): it has fallen off the bus"),
    ] {
        let gpus = json!([{"index": 0, "uuid": "GPU-7", "failure": failure}]);
        node.write(
            "mock.yaml",
            &json!({"version": "1.0", "system": {"driver_version": "580.1.0"}, "devices": gpus}).to_string(),
        );
        health::watch(&node, "LD_LIBRARY_PATH=/mock MOCK_NVML_CONFIG=/mock.yaml").says(cause);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs GPU_DRIVER_MIG_MANAGER and dbus-daemon"]
async fn nvidias_mig_manager_applies_only_the_granted_layout() -> anyhow::Result<()> {
    const LABEL: &str = "nvidia.com/mig.config";
    const GRANT: &str = "nvidia.com/gpu-driver.mig-config";
    let (lab, node) = (Lab::builder().without_crds().without_manager().start().await?, Node::with_driver());
    node.validate();
    add_system(&node, "");
    connect(&node, &lab, &lab.kubeconfig())?;
    fs::copy(std::env::var_os("GPU_DRIVER_MIG_MANAGER").unwrap(), node.place("usr/bin/nvidia-mig-manager"))?;
    node.compile("mig-parted.c", "usr/bin/nvidia-mig-parted", &["-static"]);
    node.write("layouts.yaml", "");
    let _bus = tokio::process::Command::new("dbus-daemon")
        .arg(format!("--config-file={}", workspace_root().join("xtask/guest/system-bus.conf").display()))
        .arg(format!("--address=unix:path={}", node.place("host/run/dbus/system_bus_socket").display()))
        .kill_on_drop(true)
        .spawn()?;
    let metadata = json!({"name": "gpu-0", "labels": {LABEL: "first"}, "annotations": {GRANT: "first"}});
    lab.create(json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata})).await?;
    let start = || node.start(&format!("{POD} CONFIG_FILE=/layouts.yaml launch mig-manager"));

    let mut manager = start();
    manager.says("Successfully updated to MIG config: first");
    lab.label_node("gpu-0", json!({LABEL: "second"})).await?;
    lab.annotate_node("gpu-0", json!({GRANT: "third"})).await?;
    manager.says("Successfully updated to MIG config: third");
    assert!(!manager.terminated().ends_with(0).contains("second"));

    // A reboot takes the instances, and no operator runs.
    node.remove("layout");
    start().says("Successfully updated to MIG config: third");
    let labels = lab.get("Node", "gpu-0").await?["metadata"]["labels"].take();
    assert_eq!([&labels[LABEL], &labels["nvidia.com/mig.config.state"]], ["second", "success"]);
    assert!(node.read("layout") == "third" && !node.has("run/nvidia/validations/.partitioning"));
    Ok(())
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
