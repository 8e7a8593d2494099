//! The validator of nodes for virtual machines, and the plugins that offer their GPUs.

use gpu_driver_api::keys::deploy;
use gpu_driver_api::{FieldError, SandboxPlugin};

use crate::access::{READ, rule};
use crate::components::Objects;
use crate::components::context::{Context, Gpus, Identity};
use crate::components::helper::helper;
use crate::components::policy::Policy;
use crate::pod::placement::{require, term};
use crate::pod::{Container, Mount, NAMESPACE, NO_DEVICES, NODE_NAME, PART_OF, Pod};
use crate::program::{Image, image, program};

pub(crate) const fn identity(name: &'static str, state: &'static str, label: &'static str) -> Identity {
    Identity { name, state, deploy_label: Some(label), gpus: Gpus::Unaided }
}

pub(crate) const VALIDATOR: Identity =
    identity("sandboxValidator", "state-sandbox-validation", deploy::SANDBOX_VALIDATOR);
pub(crate) const KUBEVIRT: Identity =
    identity("sandboxDevicePlugin", "state-sandbox-device-plugin", deploy::SANDBOX_DEVICE_PLUGIN);
pub(crate) const KATA: Identity =
    identity("kataSandboxDevicePlugin", "state-kata-device-plugin", deploy::KATA_SANDBOX_DEVICE_PLUGIN);

pub(crate) fn validator(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    const NAME: &str = "nvidia-sandbox-validator";
    let program = program!("spec.validator", policy.spec.validator.clone().unwrap_or_default())?;
    let (root, driver_dir) = (context.host_root()?, context.driver_dir()?);
    let mut pod = Pod::new(NAME, NAME);
    pod.selector.insert(PART_OF.into(), "gpu-operator".into());
    pod.runs(None, &program);
    pod.depends_on("hostRoot", root.custom());
    pod.depends_on("driverDir", driver_dir.custom());
    pod.depends_on("ccManager", policy.has_cc_manager);

    for (component, section) in [
        ("cc-manager", "ccManager"),
        ("vfio-pci", "vfioPCI"),
        ("vgpu-manager", "vgpuManager"),
        ("vgpu-devices", "vgpuDevices"),
    ] {
        let check = policy.check(section)?;
        pod.depends_on(section, check.env.settings());
        let container = helper(context, &format!("{component}-validation"), component, &check)?
            .writing_shared_files()
            .env_from("NODE_NAME", NODE_NAME)
            .mount(Mount::validations());
        pod.init_containers.push(match component {
            "cc-manager" => container.flag("WAIT_FOR_CC_MANAGER", policy.has_cc_manager),
            "vgpu-manager" => container.reading_host(&root).reading_driver(&driver_dir),
            _ => container,
        });
    }
    pod.containers.push(helper(context, NAME, "idle", &program)?.unprivileged());
    let account = context.account(NAME).cluster_role(NAME, vec![rule("", "nodes", READ)]);
    Ok(Objects::new(context.daemon_set(pod)?, account.into_objects()))
}

/// The init container that waits until the validator has passed this check, on a node that it applies to.
pub(crate) fn wait_for(context: &Context, policy: &Policy, check: &str) -> Result<Container, FieldError> {
    let program = policy.check("").unwrap_or_default();
    let waiter = helper(context, &format!("{check}-validation"), check, &program)?;
    Ok(waiter.env("ONLY_WAIT", "true").mount(Mount::validations().following_host()))
}

pub(crate) fn kubevirt(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    const PATH: &str = "spec.sandboxDevicePlugin";
    let section = policy.spec.sandbox_device_plugin.clone().unwrap_or_default();
    let image = image!(PATH, section, context.site(), sandbox_device_plugin)?;
    plugin(context, "nvidia-sandbox-device-plugin", PATH, &section, &image, |pod, main| {
        pod.init_containers =
            vec![wait_for(context, policy, "vfio-pci")?, wait_for(context, policy, "vgpu-devices")?];
        Ok(main.mount(Mount::host("vfio", "/dev/vfio")))
    })
}

pub(crate) fn kata(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    const PATH: &str = "spec.kataSandboxDevicePlugin";
    let section = policy.spec.kata_sandbox_device_plugin.clone().unwrap_or_default();
    let image = image!(PATH, section, context.site(), kata_sandbox_device_plugin)?;
    plugin(context, "nvidia-kata-sandbox-device-plugin", PATH, &section, &image, |pod, main| {
        pod.init_containers = vec![wait_for(context, policy, "vfio-pci")?];
        // The CC manager does not know this plugin's label, and so stops it by the validator's.
        require(
            &mut pod.spec,
            vec![term(deploy::SANDBOX_VALIDATOR, "NotIn", &["paused-for-cc-mode-change"])],
        );
        Ok(main.env_from("POD_SERVICE_ACCOUNT", "spec.serviceAccountName"))
    })
}

fn plugin(
    context: &Context,
    name: &str,
    path: &str,
    section: &SandboxPlugin,
    image: &Image,
    complete: impl FnOnce(&mut Pod, Container) -> Result<Container, FieldError>,
) -> Result<Objects, FieldError> {
    let (program, kubelet_dir) = (program!(path, section)?, context.kubelet_dir()?);
    let mut pod = Pod::new(&format!("{name}-daemonset"), name);
    pod.runs(Some(image), &program);
    pod.depends_on("kubeletDir", kubelet_dir.custom());
    let main = Container::new(&format!("{name}-ctr"), &image.reference, &program)
        .env_from("NODE_NAME", NODE_NAME)
        .env_from("POD_NAMESPACE", NAMESPACE)
        .mount(
            Mount::host("device-plugin", &kubelet_dir.join("device-plugins"))
                .at("/var/lib/kubelet/device-plugins"),
        )
        .mount(Mount::cdi_specs());
    let main = complete(&mut pod, main)?;
    pod.init_containers = pod.init_containers.into_iter().map(|it| it.envs([NO_DEVICES])).collect();
    pod.containers.push(main);

    // It runs GPU Feature Discovery in a pod of its own.
    let rules = vec![
        rule("", "pods", "create get list watch delete"),
        rule("nfd.k8s-sigs.io", "nodefeatures", "create get list watch update"),
    ];
    let account =
        context.account(name).role(name, rules).cluster_role(name, vec![rule("", "nodes pods", "get")]);
    Ok(Objects::new(context.daemon_set(pod)?, account.into_objects()))
}
