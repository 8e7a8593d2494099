//! Finding the driver, and what is written and made for it.

use std::os::unix::fs::MetadataExt;

use crate::node::{DRIVER_READY, MARKER, Node};

#[test]
fn a_driver_container_is_awaited_with_its_sidecars() {
    let node = Node::new();
    let mut validation = node.start("COMPONENT=driver WITH_WAIT=true");
    validation.says("In /run/nvidia/driver: no libnvidia-ml.so.1. On the node itself: no nvidia-smi");

    node.mount_driver_container();
    node.load("580.1");
    validation.says("the driver container is not ready");
    node.write("marker", "GDRCOPY_ENABLED: false\nGDS_ENABLED: true\n");
    std::fs::rename(node.path("marker"), node.path(MARKER)).unwrap();
    validation.says("module nvidia_fs is not loaded");
    assert!(!node.has(DRIVER_READY));

    node.write("sys/module/nvidia_fs/refcnt", "0");
    validation.ends_with(0);
    assert_eq!(
        node.read(DRIVER_READY),
        "IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT=/run/nvidia/driver\nDRIVER_ROOT_CTR_PATH=/driver-root\n\
         NVIDIA_DEV_ROOT=/run/nvidia/driver\nDEV_ROOT_CTR_PATH=/driver-root\n"
    );
    assert_eq!(node.path(DRIVER_READY).metadata().unwrap().mode() & 0o777, 0o600);
    assert!(
        node.has("run/nvidia/validations/nvidia-fs-ready")
            && !node.has("run/nvidia/validations/gdrcopy-ready")
    );
    assert_eq!(node.termination_message(), "");
}

#[test]
fn a_host_driver_may_be_late_and_elsewhere() {
    let node = Node::new();
    node.add_program("host/usr/local/bin/nvidia-smi");
    node.write("host/broken", "");
    let line = "HOST_ROOT=/rootfs --component driver --with-wait";

    let mut stopped = node.start(line);
    stopped.says("On the node itself: nvidia-smi fails: Driver/library version mismatch (exit status: 18)");
    stopped.terminated().ends_with(1);
    assert!(node.termination_message().contains("version mismatch"));

    let mut validation = node.start(line);
    validation.says("version mismatch");
    node.remove("host/broken");
    node.load("580.1");
    validation.ends_with(0);
    assert_eq!(
        node.read(DRIVER_READY),
        "IS_HOST_DRIVER=true\nNVIDIA_DRIVER_ROOT=/rootfs\nDRIVER_ROOT_CTR_PATH=/host\n\
         NVIDIA_DEV_ROOT=/rootfs\nDEV_ROOT_CTR_PATH=/host\n"
    );
}

#[test]
fn a_host_driver_behind_absolute_links_may_have_a_damaged_inforom_or_no_gpu() {
    let node = Node::new();
    node.load("535.1");
    node.add_program("host/nix/store/system/sw/bin/nvidia-smi");
    node.link("host/run/current-system", "/nix/store/system");
    node.write("host/damaged", "");
    assert!(node.passes("COMPONENT=driver").contains("the node's own"));

    node.write("host/empty", "");
    node.fails("COMPONENT=driver", "No devices were found");
    node.passes("COMPONENT=driver DRIVER_VALIDATION_SKIP_GPU_INIT=true");
}

#[test]
fn a_directory_of_driver_files_needs_no_marker() {
    let node = Node::new();
    node.add_program("opt/gpu/bin/nvidia-smi");
    node.write("opt/gpu/lib64/libnvidia-ml.so.1", "content");
    let line = "COMPONENT=driver DRIVER_INSTALL_DIR=/home/gpu DRIVER_INSTALL_DIR_CTR_PATH=/opt/gpu";
    node.fails(line, "the nvidia module is not loaded");

    node.passes(&format!("DRIVER_VALIDATION_SKIP_GPU_INIT=true {line}"));
    assert_eq!(
        node.read(DRIVER_READY),
        "IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT=/home/gpu\nDRIVER_ROOT_CTR_PATH=/driver-root\n\
         NVIDIA_DEV_ROOT=/\nDEV_ROOT_CTR_PATH=/host\n"
    );
}

#[test]
fn links_are_made_and_old_ones_corrected() {
    let node = Node::with_driver();
    node.add_pci_device("0000:01:00.0", "0x030200", Some("nvidia"));
    node.write("proc/driver/nvidia-caps/mig-minors", "config 1\ngpu0/gi0/access 3\ngpu1/gi0/access 138\n");
    node.link("host-dev-char/60:0", "/old/dev/nvidia0");
    node.link("host-dev-char/63:0", "/run/nvidia/driver/dev/nvidia-uvm");
    node.link("host-dev-char/1:3", "../null");
    node.remove("run/nvidia/driver/dev/nvidia-uvm");

    node.passes("COMPONENT=driver DISABLE_DEV_CHAR_SYMLINK_CREATION=true");
    assert!(!node.has("host-dev-char/60:255"));

    let log = node.passes("COMPONENT=driver");
    assert!(log.contains("cannot load module nvidia_uvm: no modprobe"), "{log}");
    for (link, device) in [
        ("60:0", "nvidia0"),
        ("60:255", "nvidiactl"),
        ("61:0", "nvidia-uvm"),
        ("62:3", "nvidia-caps/nvidia-cap3"),
    ] {
        let target = node.path("host-dev-char").join(link).read_link().unwrap();
        assert_eq!(target.to_str().unwrap(), format!("/run/nvidia/driver/dev/{device}"));
    }
    assert!(
        node.has("host-dev-char/1:3") && !node.has("host-dev-char/63:0") && !node.has("host-dev-char/62:138")
    );
    // Only root may make a device node.
    assert!(
        node.has("run/nvidia/driver/dev/nvidia-uvm") || log.contains("cannot make /dev/nvidia-uvm"),
        "{log}"
    );
}

#[test]
fn bad_settings_are_named() {
    let node = Node::new();
    node.fails("", "--component");
    node.fails("COMPONENT=unknown", "possible values: driver, toolkit");
    node.fails("COMPONENT=driver WITH_WAIT=yes", "use true or false");
    node.fails("COMPONENT=driver HOST_ROOT=/a;b", "--host-root");
    node.fails("COMPONENT=plugin", "NODE_NAME is not set");
    assert!(node.termination_message().contains("NODE_NAME"));
}

#[test]
fn the_manual_lists_every_variable() {
    let manual = std::fs::read_to_string(gpu_driver_lab::workspace_root().join("docs/validator.md")).unwrap();
    let help = Node::new().passes("--help");
    let variables: Vec<_> = help.split("[env: ").skip(1).filter_map(|rest| rest.split('=').next()).collect();
    assert!(variables.contains(&"COMPONENT"), "{help}");
    for variable in variables {
        assert!(manual.contains(&format!("`{variable}`")), "the manual lacks {variable}");
    }
}
