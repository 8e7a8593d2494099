//! The three programs that prepare GPUs for virtual machines: for passthrough, as vGPUs, and for confidential computing.

use gpu_driver_api::keys::{self, deploy};
use gpu_driver_api::{ClusterPolicySpec, FieldError};
use k8s_openapi::api::core::v1::{Lifecycle, LifecycleHandler};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::sandbox::{identity, wait_for};
use super::vgpu_layouts;
use crate::access::{READ, rule};
use crate::components::Objects;
use crate::components::context::{Context, Identity};
use crate::components::helper::{LAUNCHER_CONTAINER, helper};
use crate::components::policy::Policy;
use crate::fields::{one_of, text};
use crate::lists::string_map;
use crate::pod::{Container, Mount, NAMESPACE, NO_DEVICES, NODE_NAME, Pod, exec};
use crate::program::{Env, Program, image, program};

pub(crate) const VFIO: Identity = identity("vfioManager", "state-vfio-manager", deploy::VFIO_MANAGER);
pub(crate) const VGPU: Identity =
    identity("vgpuDeviceManager", "state-vgpu-device-manager", deploy::VGPU_DEVICE_MANAGER);
pub(crate) const CC: Identity = identity("ccManager", "state-cc-manager", deploy::CC_MANAGER);
pub(crate) const DEFAULT_LAYOUTS: &str = "default-vgpu-devices-config";

/// NVIDIA selects these pods by `name`. The CC manager looks for them by `app`.
fn selected_by_name(name: &str) -> Pod {
    let mut pod = Pod::new(name, name);
    pod.labels = std::mem::replace(&mut pod.selector, string_map([("name", name)]));
    pod
}

/// With the resources that NVIDIA's operator gives it, unless the section has some.
fn with_default_resources(mut program: Program) -> Program {
    if program.resources().is_none() {
        let amount = |name: &str, amount: &str| (name.to_owned(), Quantity(amount.into()));
        program.limits = [amount("memory", "200Mi")].into();
        program.requests = [amount("cpu", "100m"), amount("memory", "200Mi")].into();
    }
    program
}

fn sys() -> Mount {
    Mount::host("host-sys", "/sys").required()
}

fn run_nvidia() -> Mount {
    Mount::host("run-nvidia", "/run/nvidia").created()
}

/// Its pod can come and go under running machines: it releases the GPUs only when its deploy label is paused.
pub(crate) fn vfio(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    const PATH: &str = "spec.vfioManager";
    const NAME: &str = "nvidia-vfio-manager";
    let (section, site, root) =
        (policy.spec.vfio_manager.clone().unwrap_or_default(), context.site(), context.host_root()?);
    let (image, program) = (image!(PATH, section, site, vfio_manager)?, program!(PATH, section)?);
    let env = Env::read("spec.vfioManager.driverManager", &section.driver_manager.and_then(|it| it.env))?;
    let mut pod = selected_by_name(NAME);
    pod.runs(Some(&image), &program);
    pod.depends_on("hostRoot", root.custom());
    pod.depends_on("managerEnv", env.settings());

    if site.manager_image.is_empty() {
        let problem =
            "the operator knows no image for it; set DRIVER_MANAGER_IMAGE on the operator's Deployment";
        return Err(FieldError::new("spec.vfioManager.driverManager", problem));
    }
    let of_manager = Program { env, pull_secrets: site.manager_pull_secrets.clone(), ..Program::default() };
    let manager = Container::new(keys::MANAGER_CONTAINER, &site.manager_image, &of_manager)
        .command(&["driver-manager"])
        .args(&["uninstall_driver"])
        .env_from("NODE_NAME", NODE_NAME)
        .env_from("OPERATOR_NAMESPACE", NAMESPACE)
        .envs([
            NO_DEVICES,
            ("ENABLE_GPU_POD_EVICTION", "false"),
            ("ENABLE_AUTO_DRAIN", "false"),
            ("FOR_VFIO", "true"),
        ])
        .mounts([run_nvidia().shared_with_host(), Mount::host_root(&root.path).read_only(), sys()]);
    let launcher = helper(context, LAUNCHER_CONTAINER, "launcher", &Program::default())?
        .unprivileged()
        .providing_launcher();
    pod.init_containers = vec![launcher, manager];
    let main = Container::new(NAME, &image.reference, &with_default_resources(program))
        .writing_shared_files()
        .launched("vfio-manager")
        .env("HOST_ROOT", "/host")
        .env_from("NODE_NAME", NODE_NAME)
        .mounts([
            sys(),
            Mount::host("host-lib-modules", "/lib/modules").required().read_only(),
            Mount::host_root(&root.path),
        ]);
    pod.containers.push(main);

    let rules = vec![
        rule("", "nodes", "get list watch patch"),
        rule("", "pods", READ),
        rule("", "pods/eviction", "create"),
        rule("resource.k8s.io", "resourceclaims", READ),
    ];
    Ok(Objects::new(context.daemon_set(pod)?, context.account(NAME).cluster_role(NAME, rules).into_objects()))
}

/// The user's own ConfigMap of layouts.
pub(crate) fn vgpu_config_map(spec: &ClusterPolicySpec) -> Option<&str> {
    let name = spec.vgpu_device_manager.as_ref()?.config.as_ref()?.name.as_deref();
    name.filter(|it| !["", DEFAULT_LAYOUTS].contains(it))
}

pub(crate) fn vgpu(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    const PATH: &str = "spec.vgpuDeviceManager";
    const NAME: &str = "nvidia-vgpu-device-manager";
    let section = policy.spec.vgpu_device_manager.clone().unwrap_or_default();
    let (image, program) =
        (image!(PATH, section, context.site(), vgpu_device_manager)?, program!(PATH, section)?);
    let (root, driver_dir, layouts) =
        (context.host_root()?, context.driver_dir()?, vgpu_config_map(policy.spec));
    let default =
        section.config.as_ref().map(|it| text(&it.default)).filter(|it| !it.is_empty()).unwrap_or("default");
    let mut pod = Pod::new(NAME, NAME);
    pod.runs(Some(&image), &program);
    pod.depends_on("hostRoot", root.custom());
    pod.depends_on("driverDir", driver_dir.custom());
    pod.depends_on("default", default);
    pod.init_containers.push(wait_for(context, policy, "vgpu-manager")?);
    let main = Container::new(NAME, &image.reference, &program)
        .env_from("NAMESPACE", NAMESPACE)
        .env_from("NODE_NAME", NODE_NAME)
        .envs([("CONFIG_FILE", "/vgpu-config/config.yaml"), ("DEFAULT_VGPU_CONFIG", default)])
        .mount(Mount::config_map("vgpu-config", layouts.unwrap_or(DEFAULT_LAYOUTS), "/vgpu-config"))
        .mounts([sys(), Mount::host_root(&root.path), Mount::driver_root(&driver_dir)]);
    pod.containers.push(main);

    let account = context.account(NAME).role(NAME, vec![rule("", "pods", READ)]);
    let mut companions =
        account.cluster_role(NAME, vec![rule("", "nodes", "get list watch update")]).into_objects();
    match layouts {
        Some(name) => {
            let content = context.config_map("spec.vgpuDeviceManager.config.name", name, "config.yaml")?;
            pod.depends_on("layouts", [name, &content.fingerprint]);
        }
        // Nodes may have their vGPUs from someone else's, such as NVIDIA's operator's.
        None if context.platform().others_config_maps.contains(DEFAULT_LAYOUTS) => {}
        None => {
            companions.push(context.meta.config_map(DEFAULT_LAYOUTS, "config.yaml", &vgpu_layouts::file()))
        }
    }
    Ok(Objects::new(context.daemon_set(pod)?, companions))
}

pub(crate) fn cc(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    const PATH: &str = "spec.ccManager";
    const NAME: &str = "nvidia-cc-manager";
    let section = policy.spec.cc_manager.clone().unwrap_or_default();
    let (image, program) = (image!(PATH, section, context.site(), cc_manager)?, program!(PATH, section)?);
    let mode =
        one_of("spec.ccManager.defaultMode", &section.default_mode, &["on", "off", "devtools", "ppcie"])?;
    let mut pod = selected_by_name(NAME);
    pod.runs(Some(&image), &program);
    pod.depends_on("defaultMode", mode);
    let mut main = Container::new(NAME, &image.reference, &with_default_resources(program))
        .writing_shared_files()
        .env_from("NODE_NAME", NODE_NAME)
        .env_from("OPERATOR_NAMESPACE", NAMESPACE)
        .envs([NO_DEVICES])
        .env_if_some("DEFAULT_CC_MODE", mode)
        .mounts([sys(), run_nvidia()]);
    let exec = exec(&["/bin/rm", "-f", "/run/nvidia/validations/.cc-manager-ctr-ready"]).exec;
    main.spec.lifecycle = Some(Lifecycle {
        pre_stop: Some(LifecycleHandler { exec, ..Default::default() }),
        ..Default::default()
    });
    pod.containers.push(main);

    let account = context.account(NAME).role(NAME, vec![rule("", "pods", READ)]);
    let account = account.cluster_role(NAME, vec![rule("", "nodes", "get list watch patch")]);
    Ok(Objects::new(context.daemon_set(pod)?, account.into_objects()))
}
