//! The device plugin, which offers the node's GPUs to the kubelet.

use gpu_driver_api::keys::deploy;
use gpu_driver_api::{FieldError, Sidecar};
use gpu_driver_model::device_list::STRATEGY;

use crate::access::{READ, rule};
use crate::components::Objects;
use crate::components::context::{Context, Gpus, Identity};
use crate::components::handover::Handover;
use crate::components::parts::mps;
use crate::components::parts::plugin_config::{self, NAME, PATH};
use crate::components::policy::Policy;
use crate::pod::{Container, Mount, Pod};
use crate::program::program;

pub(crate) const IDENTITY: Identity = Identity {
    name: "devicePlugin",
    state: "state-device-plugin",
    deploy_label: Some(deploy::DEVICE_PLUGIN),
    gpus: Gpus::FromToolkit,
};

pub(crate) fn objects(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    let section = policy.spec.device_plugin.clone().unwrap_or_default();
    let (image, program) = (plugin_config::image(context, &section)?, program!(PATH, section)?);
    let (root, driver_dir, mps_root) = (context.host_root()?, context.driver_dir()?, mps::root(&section)?);
    let is_on = |module: &Option<Sidecar>| module.as_ref().is_some_and(|it| it.enabled == Some(true));
    let (has_gds, has_gdrcopy) = (is_on(&policy.spec.gds), is_on(&policy.spec.gdrcopy));

    let mut pod = Pod::new("nvidia-device-plugin-daemonset", NAME);
    pod.runs(Some(&image), &program);
    pod.depends_on("hostRoot", root.custom());
    pod.depends_on("driverDir", driver_dir.custom());
    pod.depends_on("mpsRoot", mps_root.custom());
    pod.depends_on("gds", has_gds);
    pod.depends_on("gdrcopy", has_gdrcopy);
    policy.give_gpus(context, &mut pod, &[NAME])?;
    pod.init_containers.push(policy.toolkit_wait(context)?.providing_launcher());

    let main = Container::new(NAME, &image.reference, &program)
        .launched("device-plugin")
        .env("PASS_DEVICE_SPECS", "true")
        .env("FAIL_ON_INIT_ERROR", "true")
        .env(STRATEGY, Handover::of(context, policy).strategy)
        .env_if_some("CDI_ANNOTATION_PREFIX", policy.has_cdi().then_some("cdi.k8s.io/"))
        .env("DEVICE_ID_STRATEGY", "uuid")
        .env("NVIDIA_VISIBLE_DEVICES", "all")
        .env("NVIDIA_DRIVER_CAPABILITIES", "all")
        .env("MPS_ROOT", &mps_root.path)
        .flag("GDS_ENABLED", has_gds)
        .flag("MOFED_ENABLED", has_gds)
        .flag("GDRCOPY_ENABLED", has_gdrcopy)
        .reading_host(&root)
        // The kubelet keeps this directory here even when its root is elsewhere.
        .mount(Mount::host("device-plugin", "/var/lib/kubelet/device-plugins"))
        .mounts([Mount::validations(), Mount::driver_root(&driver_dir)])
        .mounts(mps::mounts(&mps_root));
    let main = policy.offering_mig(&mut pod, main)?;
    let main = policy.writing_cdi_specs(context, &mut pod, main)?;
    plugin_config::add_with_config(context, policy.spec, &mut pod, main, &program, NAME)?;

    let account = context.account(NAME).cluster_role(NAME, vec![rule("", "nodes", READ)]);
    Ok(Objects::new(context.daemon_set(pod)?, account.into_objects()))
}
