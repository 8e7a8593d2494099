//! The toolkit's probes. The test does to the runtime what the toolkit would.

use std::os::unix::net::UnixListener;

use crate::node::Node;

const CONTAINERD: &str = "RUNTIME=containerd CDI_ENABLED=true RUNTIME_CONFIG=/runtime/config.toml \
    RUNTIME_DROP_IN_CONFIG=/runtime/conf.d/99.toml RUNTIME_DROP_IN_CONFIG_HOST_PATH=/etc/containerd/conf.d/99.toml \
    RUNTIME_SOCKET=/containerd.sock";
const IMPORT: &str = "imports = ['/etc/containerd/conf.d/*.toml']";
const CDI_SPEC: &str = "var/run/cdi/management.yaml";

impl Node {
    /// Returns the process ID, under which the toolkit then seems to keep running.
    pub(crate) fn launch_toolkit(&self) -> u32 {
        self.add_program("usr/bin/nvidia-toolkit");
        let toolkit = self.start("launch toolkit --");
        let pid = toolkit.pid();
        toolkit.ends_with(0);
        for file in [format!("proc/{pid}/comm"), format!("host/proc/{pid}/comm"), "host/proc/1/comm".into()] {
            self.write(&file, "");
        }
        pid
    }

    fn restart_runtime(&self) -> UnixListener {
        std::fs::remove_file(self.path("containerd.sock")).ok();
        UnixListener::bind(self.path("containerd.sock")).unwrap()
    }
}

#[test]
fn ready_means_that_the_runtime_is_set_up_and_a_lost_config_is_restored_once() {
    let node = Node::with_driver();
    let (ready, alive) =
        (&format!("{CONTAINERD} probe toolkit"), &format!("{CONTAINERD} probe toolkit-alive"));
    let _runtime = node.restart_runtime();
    let mut validator = node.start("COMPONENT=driver WAIT_FOR_TOOLKIT=true");
    validator.says("the toolkit has not started on this node");
    node.fails(ready, "has not started yet");

    node.launch_toolkit();
    node.fails(ready, "has not written its CDI spec");
    node.write(CDI_SPEC, "kind: management.nvidia.com/gpu");
    node.write("runtime/config.toml", IMPORT);
    node.fails(ready, "has not configured the runtime");
    node.write("runtime/conf.d/99.toml", "[runtimes.nvidia]");
    node.fails(ready, "has not taken up");
    drop(node.restart_runtime());
    node.fails(ready, "has not taken up");
    node.passes(alive);
    validator.says("the toolkit has not set the runtime up yet");

    let _runtime = node.restart_runtime();
    node.passes(ready);
    node.passes(alive);
    validator.ends_with(0);

    node.write("runtime/config.toml", "version = 2");
    node.fails(ready, "no longer imports");
    node.fails(alive, "restarting the toolkit restores it");
    node.fails(alive, "restarting the toolkit restores it");

    // A driver that is loaded anew spares this test the pause.
    node.unload();
    node.load("580.1");
    node.passes("COMPONENT=driver");
    node.launch_toolkit();
    node.write("runtime/config.toml", IMPORT);
    let _runtime = node.restart_runtime();
    node.fails(ready, "has not renewed its CDI spec");
    node.write(CDI_SPEC, "kind: management.nvidia.com/gpu");
    node.passes(ready);
    node.write("runtime/config.toml", "version = 2");
    node.fails(ready, "no longer imports");
    node.passes(alive);

    node.unload();
    node.passes(alive);
    node.load("590.1");
    node.fails(alive, "another version of the driver");
}

#[test]
fn nri_needs_a_connection_and_a_quick_second_start_pauses() {
    let node = Node::with_driver();
    node.passes("COMPONENT=driver");
    let pid = node.launch_toolkit();
    let ready = "RUNTIME=containerd CDI_ENABLED=true ENABLE_NRI_PLUGIN=true probe toolkit";
    node.write(CDI_SPEC, "kind: management.nvidia.com/gpu");
    node.fails(ready, "has not taken up");
    node.link(&format!("proc/{pid}/fd/3"), "socket:[4711]");
    node.passes(ready);

    let mut again = node.start("launch toolkit");
    again.says("pauses for 5 s");
    node.fails(ready, "has not started yet");
}

#[test]
fn a_hook_is_enough_and_so_is_a_toolkit_from_nvidias_operator() {
    let node = Node::with_driver();
    node.write("host/proc/1/comm", "");
    node.write("host/run/nvidia/toolkit/toolkit.pid", "2\n");
    let mut validator = node.start("COMPONENT=driver WAIT_FOR_TOOLKIT=true");
    validator.says("the toolkit has not started on this node");
    node.write("host/proc/2/comm", "");
    validator.ends_with(0);

    node.launch_toolkit();
    let ready = "RUNTIME=crio CRIO_CONFIG_MODE=hook probe toolkit";
    node.fails(ready, "has not configured the runtime");
    node.write("usr/share/containers/oci/hooks.d/hook.json", r#"{"path": "nvidia-container-runtime-hook"}"#);
    node.passes(ready);
}

#[test]
fn complete_files_are_enough_in_the_end() {
    let node = Node::with_driver();
    node.passes("COMPONENT=driver");
    node.launch_toolkit();
    node.write(CDI_SPEC, "kind: management.nvidia.com/gpu");
    node.write("runtime/conf.d/99.toml", "[runtimes.nvidia]");
    let ready = &format!("{CONTAINERD} probe toolkit");
    node.fails(ready, "has not taken up");

    let record = "run/nvidia/validations/.toolkit-launch.json";
    let mut launch: serde_json::Value = serde_json::from_str(&node.read(record)).unwrap();
    let seconds = &mut launch["configured"]["secs_since_epoch"];
    *seconds = (seconds.as_u64().unwrap() - 30).into();
    node.write(record, &launch.to_string());
    node.passes(ready);
}
