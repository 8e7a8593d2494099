//! The validator's main container.

use std::os::unix::fs::MetadataExt;

use crate::node::{CONTROL_NODES, DRIVER_READY, MARKER, Node, TOOLKIT_READY};

#[test]
fn files_that_nvidias_validator_removes_come_back_and_outlast_ours() {
    let node = Node::with_driver();
    node.validate();
    let content = node.read(DRIVER_READY);
    let mut watch = node.start("COMPONENT=watch");
    watch.says("watching the driver");

    // As after a restart of the kubelet.
    node.write(MARKER, "");
    node.remove(DRIVER_READY);
    watch.says("wrote driver-ready");
    node.remove(TOOLKIT_READY);
    watch.says("wrote toolkit-ready");

    let open = std::fs::read_to_string(format!("/proc/{}/maps", watch.pid())).unwrap();
    assert!(!open.contains("libnvidia-ml") && !open.contains("libcuda"), "{open}");
    watch.terminated().ends_with(0);
    assert_eq!((node.read(DRIVER_READY), node.read(TOOLKIT_READY)), (content, String::new()));
}

#[test]
fn each_fault_makes_the_container_unready_and_none_ends_it() {
    let node = Node::with_driver();
    node.validate();
    let mut watch = node.start("COMPONENT=watch");
    watch.says("watching the driver");
    node.passes("probe validator");

    let mut is_unready_for = |cause: &str| {
        watch.says(cause);
        node.fails("probe validator", cause);
    };
    node.remove("run/nvidia/driver/dev/nvidia0");
    is_unready_for("the device node /dev/nvidia0 is gone");
    node.write("run/nvidia/driver/dev/nvidia0", "");
    node.passes("probe validator");

    node.remove(MARKER);
    is_unready_for("the driver container is not ready");
    node.unload();
    is_unready_for("the nvidia module is not loaded");
    assert!(!node.has(DRIVER_READY) && !node.has(TOOLKIT_READY));
    watch.terminated().ends_with(0);
}

#[test]
fn a_driver_container_that_restarts_gets_its_control_nodes_back() {
    let node = Node::with_driver();
    node.add_program("usr/bin/gpu-kubelet-plugin");
    node.validate();
    for (name, ..) in CONTROL_NODES {
        let path = format!("run/nvidia/driver/dev/{name}");
        node.remove(&path);
        node.fails("probe validator", &format!("/dev/{name} is gone"));
        node.write(&path, "");
    }

    // The pod's own mount still shows the old root, with all its nodes.
    node.write("host/run/nvidia/driver/dev/nvidia0", "");
    node.fails("probe validator", "is gone");
    let launched = node.passes("launch gpu-kubelet-plugin");
    for variable in ["DRIVER_ROOT_CTR_PATH", "DEV_ROOT_CTR_PATH"] {
        assert!(launched.contains(&format!("{variable}=/host/run/nvidia/driver\n")), "{launched}");
    }

    let mut watch = node.start("COMPONENT=watch");
    if !rustix::process::geteuid().is_root() {
        // Only root may make a device node.
        watch.says("is gone");
        return;
    }
    watch.says("made /dev/nvidia-uvm-tools");
    for (name, major, minor) in CONTROL_NODES {
        let made = node.path("host/run/nvidia/driver/dev").join(name).metadata().unwrap();
        assert_eq!(made.rdev(), rustix::fs::makedev(major, minor));
    }
    node.passes("probe validator");
    watch.terminated().ends_with(0);
}

#[test]
fn a_control_node_that_was_never_there_is_missed_unless_none_may_be_made() {
    let node = Node::with_driver();
    let modeset = "run/nvidia/driver/dev/nvidia-modeset";
    node.validate();
    node.remove(modeset);
    node.passes("COMPONENT=driver DISABLE_DEV_CHAR_SYMLINK_CREATION=true");
    node.remove(TOOLKIT_READY);
    node.start("COMPONENT=watch").says("wrote toolkit-ready");
    node.passes("probe validator");
    assert!(!node.has(modeset));

    // The last release wrote neither that node nor that wish into its record.
    let record = "run/nvidia/validations/.driver.json";
    node.write(record, &node.read(record).replace(r#""leavesDevices":true,"#, ""));
    node.fails("probe validator", "/dev/nvidia-modeset is gone");
}
