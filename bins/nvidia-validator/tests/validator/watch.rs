//! The validator's main container.

use crate::node::{DRIVER_READY, MARKER, Node, TOOLKIT_READY};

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
fn each_fault_ends_the_container_once_and_keeps_it_unready() {
    let node = Node::with_driver();
    node.validate();
    let mut watch = node.start("COMPONENT=watch");
    watch.says("watching the driver");
    node.passes("probe validator");

    let restarted_for = |cause: &str| {
        assert_eq!(node.termination_message(), cause);
        let mut watch = node.start("COMPONENT=watch");
        watch.says(cause);
        node.fails("probe validator", cause);
        watch
    };
    node.remove("run/nvidia/driver/dev/nvidia0");
    watch.ends_with(1);
    let watch = restarted_for("the device node /dev/nvidia0 is gone");
    node.write("run/nvidia/driver/dev/nvidia0", "");
    node.passes("probe validator");

    node.remove(MARKER);
    watch.ends_with(1);
    let watch = restarted_for("the driver container is not ready");
    assert!(!node.has(DRIVER_READY) && !node.has(TOOLKIT_READY));

    node.unload();
    watch.ends_with(1);
    let watch = restarted_for("the nvidia module is not loaded");
    watch.terminated().ends_with(0);
}
