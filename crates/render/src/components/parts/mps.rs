//! The MPS control daemon, on nodes whose device plugin shares GPUs through MPS.

use gpu_driver_api::keys::deploy;
use gpu_driver_api::{DevicePlugin, FieldError};

use crate::components::Objects;
use crate::components::context::{Context, Gpus, Identity};
use crate::components::parts::plugin_config;
use crate::components::policy::Policy;
use crate::fields::HostPath;
use crate::pod::{Container, Mount, NODE_NAME, Pod};
use crate::program::program;

pub(crate) const IDENTITY: Identity = Identity {
    name: "mps",
    state: "state-mps-control-daemon",
    deploy_label: Some(deploy::DEVICE_PLUGIN),
    gpus: Gpus::FromToolkit,
};
const CONTAINER: &str = "mps-control-daemon-ctr";
const PROCESS: &str = "mps-control-daemon";

pub(crate) fn root(section: &DevicePlugin) -> Result<HostPath, FieldError> {
    HostPath::read(
        "spec.devicePlugin.mps.root",
        &section.mps.as_ref().and_then(|mps| mps.root.clone()),
        "/run/nvidia/mps",
    )
}

/// The daemon's directory and its shared memory.
pub(crate) fn mounts(root: &HostPath) -> [Mount; 2] {
    [
        Mount::host("mps-root", &root.path).created().at("/mps"),
        Mount::host("mps-shm", &root.join("shm")).at("/dev/shm"),
    ]
}

pub(crate) fn objects(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    let section = policy.spec.device_plugin.clone().unwrap_or_default();
    let (image, root) = (plugin_config::image(context, &section)?, root(&section)?);
    // The section's arguments and variables are meant for the plugin.
    let program = program!(plugin_config::PATH, section)?.without_arguments();

    let mut pod = Pod::new("nvidia-device-plugin-mps-control-daemon", plugin_config::NAME);
    pod.spec.node_selector.get_or_insert_default().insert("nvidia.com/mps.capable".into(), "true".into());
    pod.spec.host_pid = Some(true);
    pod.runs(Some(&image), &program);
    pod.depends_on("root", root.custom());
    policy.give_gpus(context, &mut pod, &[CONTAINER])?;
    pod.init_containers.push(policy.toolkit_wait(context)?);
    let [directory, _] = mounts(&root);
    let shared_memory = Container::new("mps-control-daemon-mounts", &image.reference, &program);
    pod.init_containers
        .push(shared_memory.command(&[PROCESS, "mount-shm"]).mount(directory.shared_with_host()));

    let main = Container::new(CONTAINER, &image.reference, &program)
        .command(&[PROCESS])
        .env_from("NODE_NAME", NODE_NAME)
        .env("NVIDIA_VISIBLE_DEVICES", "all")
        .env("NVIDIA_DRIVER_CAPABILITIES", "compute,utility")
        .mounts(mounts(&root));
    let main = policy.offering_mig(&mut pod, main)?;
    plugin_config::add_with_config(context, policy.spec, &mut pod, main, &program, PROCESS)?;
    Ok(Objects::new(context.daemon_set(pod)?, Vec::new()))
}
