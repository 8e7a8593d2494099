//! Which ready files start NVIDIA's programs, and how these are started.

use crate::node::{DRIVER_READY, MARKER, Node, TOOLKIT_READY};

const FROM_NVIDIA: &str = "IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT=/theirs\nDRIVER_ROOT_CTR_PATH=/driver-root\n\
                           NVIDIA_DEV_ROOT=/theirs\nDEV_ROOT_CTR_PATH=/driver-root\n";

#[track_caller]
fn assert_lines(output: &str, expected: &[&str]) {
    for line in expected {
        assert!(output.lines().any(|found| found == *line), "{line:?} is not in {output}");
    }
}

#[test]
fn each_program_gets_its_arguments_and_variables() {
    let node = Node::with_driver();
    node.validate();
    node.fails("launch device-plugin", "cannot run nvidia-device-plugin");
    for program in ["nvidia-device-plugin", "gpu-kubelet-plugin"] {
        node.add_program(&format!("usr/bin/{program}"));
    }
    node.write("sys/module/nvidia_fs/refcnt", "0");

    let output = node.passes(
        "NVIDIA_DRIVER_ROOT=/ MOFED_ENABLED=false WITH_WAIT=junk launch device-plugin -- --help $x;y",
    );
    let expected = [
        "nvidia-device-plugin --help $x;y",
        "NVIDIA_DRIVER_ROOT=/run/nvidia/driver",
        "GDS_ENABLED=true",
        "MOFED_ENABLED=false",
    ];
    assert_lines(&output, &expected);
    assert!(!output.contains("GDRCOPY_ENABLED"), "{output}");
    assert_lines(
        &node.passes("LOG_VERBOSITY=4 launch gpu-kubelet-plugin -- -x"),
        &["gpu-kubelet-plugin -v 4 -x"],
    );

    node.write("proc/driver/nvidia/params", "DeviceFileMode: 438\nModifyDeviceFiles: 1\n");
    let masked = node.passes("MASK_NVIDIA_DRIVER_PARAMS=true launch gpu-kubelet-plugin");
    assert_lines(&masked, &["DeviceFileMode: 438", "ModifyDeviceFiles: 0"]);
    assert_lines(&node.passes("launch gpu-kubelet-plugin"), &["ModifyDeviceFiles: 1"]);
}

#[test]
fn files_of_an_earlier_driver_start_nothing() {
    let node = Node::with_driver();
    node.add_program("usr/bin/nvidia-device-plugin");
    node.validate();
    node.unload();

    let mut waiting = [node.start("COMPONENT=wait"), node.start("launch device-plugin")];
    waiting.iter_mut().for_each(|container| drop(container.says("the nvidia module is not loaded")));
    node.load("580.1");
    waiting.iter_mut().for_each(|container| drop(container.says("the driver was replaced")));
    assert!(node.has(DRIVER_READY) && node.has(TOOLKIT_READY));

    node.validate();
    waiting.into_iter().for_each(|container| drop(container.ends_with(0)));

    node.write("proc/sys/kernel/random/boot_id", "second boot");
    let mut stopped = node.start("launch device-plugin");
    stopped.says("the driver was replaced");
    stopped.terminated().ends_with(1);
}

#[test]
fn files_from_nvidias_validator_count_unless_they_are_stale() {
    let node = Node::with_driver();
    node.add_program("usr/bin/nvidia-device-plugin");
    node.write(DRIVER_READY, FROM_NVIDIA);
    node.write(TOOLKIT_READY, "");
    node.passes("COMPONENT=wait");
    assert_lines(&node.passes("launch device-plugin"), &["NVIDIA_DRIVER_ROOT=/theirs"]);

    // Long ago, a restart of the kubelet made the driver's probe write its marker again.
    node.backdate(TOOLKIT_READY, 7200);
    node.backdate(MARKER, 3600);
    node.passes("COMPONENT=wait");

    node.write(MARKER, "");
    let mut waiting = node.start("COMPONENT=wait");
    waiting.says("it is older than the driver container");
    node.remove(MARKER);
    waiting.says("the driver container is not ready");

    node.write(DRIVER_READY, &FROM_NVIDIA.replace("false", "true").replace("/driver-root", "/host"));
    waiting.ends_with(0);
}

#[test]
fn a_plugin_that_restarts_under_a_new_driver_checks_it_itself() {
    let node = Node::with_driver();
    node.add_program("usr/bin/gpu-kubelet-plugin");
    node.link("driver-root", "run/nvidia/driver");
    node.passes("COMPONENT=driver");
    node.unload();
    node.load("590.1");
    node.write("run/nvidia/driver/broken", "");

    let mut plugin = node.start("launch gpu-kubelet-plugin");
    plugin.says("version mismatch");
    node.remove("run/nvidia/driver/broken");
    assert_lines(&plugin.ends_with(0), &["gpu-kubelet-plugin"]);
}

#[test]
fn the_wait_for_a_new_driver_removes_the_files_of_the_old_one() {
    let node = Node::with_driver();
    node.validate();
    node.unload();
    node.fails("COMPONENT=driver", "driver");
    assert!(!node.has(DRIVER_READY) && !node.has(TOOLKIT_READY));
}

#[test]
fn beside_nvidias_validator_every_launcher_checks_a_reloaded_driver_itself() {
    let node = Node::with_driver();
    node.link("driver-root", "run/nvidia/driver");
    for program in ["nvidia-device-plugin", "gpu-kubelet-plugin"] {
        node.add_program(&format!("usr/bin/{program}"));
    }
    // Only the plugin's pod is ours, and the driver's container is newer than NVIDIA's file.
    node.write(DRIVER_READY, FROM_NVIDIA);
    node.backdate(DRIVER_READY, 60);
    assert_lines(&node.passes("launch device-plugin"), &["NVIDIA_DRIVER_ROOT=/theirs"]);

    // So is the toolkit's pod, whose record nobody renews.
    node.passes("COMPONENT=driver");
    node.unload();
    let mut waiting = [node.start("launch device-plugin"), node.start("launch gpu-kubelet-plugin")];
    waiting.iter_mut().for_each(|container| drop(container.says("the nvidia module is not loaded")));
    node.write("run/nvidia/driver/broken", "");
    node.write(MARKER, "GDS_ENABLED: true\n");
    node.load("580.1");
    waiting.iter_mut().for_each(|container| drop(container.says("version mismatch")));
    node.remove("run/nvidia/driver/broken");
    waiting.iter_mut().for_each(|container| drop(container.says("module nvidia_fs is not loaded")));
    node.write("sys/module/nvidia_fs/refcnt", "0");
    waiting.into_iter().for_each(|container| drop(container.ends_with(0)));
}
