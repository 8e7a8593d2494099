//! The watch on the GPUs, and the pods that reset one or reboot the node.

use crate::node::{Container, MARKER, Node};

pub(crate) const SICK: &str = "run/nvidia/validations/.sick-gpus.json";

pub(crate) fn watch(node: &Node, variables: &str) -> Container {
    let mut watch = node.start(&format!("WATCH_GPUS=true COMPONENT=watch {variables}"));
    watch.says("GPU(s) for XIDs");
    watch
}

#[test]
fn only_a_fault_of_the_gpu_is_one_and_it_outlasts_the_container() {
    let node = Node::with_driver();
    node.validate();
    let mut watching = watch(&node, "GPUS=2");
    for xid in ["13", "31", "43", "45", "94"] {
        node.write("xid", xid);
        watching.says(&format!("XID {xid} on GPU GPU-1"));
    }
    assert!(!node.has(SICK));
    node.write("xid", "48");
    watching.says("GPU 0 (GPU-1): XID 48");
    // Anyone may reset it now.
    watching.says("letting go of the GPUs");
    watching.terminated().ends_with(0);

    // That the driver asks for nothing shows a cure only if it has asked for something.
    node.write("action", "0");
    watch(&node, "GPUS=2").says("letting go of the GPUs");
    assert!(node.read(SICK).contains("XID 48") && !node.read(SICK).contains("GPU-2"));
    node.write("action", "2");
    let mut watching = watch(&node, "GPUS=2");
    watching.says("the driver asks for a reboot");
    node.remove(MARKER);
    watching.says("letting go of the GPUs");
    assert!(node.read(SICK).contains("Reboot"));
    node.write("action", "0");
    node.write(MARKER, "");
    watching.says("GPU(s) for XIDs");
    for xid in ["13", "31"] {
        node.write("xid", xid);
        watching.says(&format!("XID {xid} on GPU GPU-1"));
    }
    assert!(!node.has(SICK));
}

#[test]
fn a_reboot_is_asked_of_the_host_only_in_the_boot_that_it_is_for() {
    let node = Node::new();
    node.write("proc/sys/kernel/random/boot_id", "one\n");
    node.fails("COMPONENT=reboot BOOT_ID=one", "neither systemctl nor reboot");
    node.add_program("host/usr/bin/systemctl");
    node.write("host/broken", "");
    node.fails("COMPONENT=reboot BOOT_ID=one", "cannot reboot: Driver/library");
    assert!(node.passes("COMPONENT=reboot BOOT_ID=zero").contains("has rebooted since"));
    node.remove("host/broken");
    assert!(node.passes("COMPONENT=reboot BOOT_ID=one").contains("rebooting the node"));
}
