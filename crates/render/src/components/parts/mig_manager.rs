//! The MIG manager, which partitions GPUs as their node's label says.

use gpu_driver_api::keys::deploy;
use gpu_driver_api::{ClusterPolicySpec, FieldError};

use crate::access::rule;
use crate::components::context::{Context, Gpus, Identity};
use crate::components::parts::mig_layouts;
use crate::components::policy::Policy;
use crate::components::{Objects, profiles};
use crate::pod::{Container, Mount, NAMESPACE, NODE_NAME, POD_NAME, Pod};
use crate::program::{image, program};

pub(crate) const IDENTITY: Identity = Identity {
    name: "migManager",
    state: "state-mig-manager",
    deploy_label: Some(deploy::MIG_MANAGER),
    gpus: Gpus::FromToolkit,
};
const PATH: &str = "spec.migManager";
const NAME: &str = "nvidia-mig-manager";
/// Layouts for GPUs whose profiles the manager cannot find out.
pub(crate) const FALLBACK_LAYOUTS: &str = "default-mig-parted-config";
const DEFAULT_CLIENTS: &str = "default-gpu-clients";
/// The services of a host that keep its GPUs open.
const HOST_SERVICES: &[&str] = &[
    "nvsm",
    "nvsm-mqtt",
    "nvsm-core",
    "nvsm-api-gateway",
    "nvsm-notifier",
    "nv_peer_mem",
    "nvidia-dcgm",
    "dcgm",
    "dcgm-exporter",
];

/// The user's own ConfigMaps of layouts and of clients.
pub(crate) fn config_maps(spec: &ClusterPolicySpec) -> [Option<&str>; 2] {
    let section = spec.mig_manager.as_ref();
    let layouts = section.and_then(|it| it.config.as_ref()?.name.as_deref());
    let clients = section.and_then(|it| it.gpu_clients_config.as_ref()?.name.as_deref());
    [(layouts, FALLBACK_LAYOUTS), (clients, DEFAULT_CLIENTS)]
        .map(|(name, default)| name.filter(|it| !["", default].contains(it)))
}

pub(crate) fn objects(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    let section = policy.spec.mig_manager.clone().unwrap_or_default();
    let (image, program) = (image!(PATH, section, context.site(), mig_manager)?, program!(PATH, section)?);
    let (root, driver_dir) = (context.host_root()?, context.driver_dir()?);
    let [layouts, clients] = config_maps(policy.spec);

    let mut pod = Pod::new(NAME, NAME);
    (pod.spec.host_pid, pod.spec.host_ipc) = (Some(true), Some(true));
    pod.runs(Some(&image), &program);
    pod.depends_on("hostRoot", root.custom());
    pod.depends_on("driverDir", driver_dir.custom());
    policy.give_gpus(context, &mut pod, &[NAME])?;
    pod.init_containers.push(policy.toolkit_wait(context)?.providing_launcher());

    let main = Container::new(NAME, &image.reference, &program)
        .launched("mig-manager")
        .env_from("NODE_NAME", NODE_NAME)
        .env_from("POD_NAME", POD_NAME)
        .env_from("POD_NAMESPACE", NAMESPACE)
        .env_from("DEFAULT_GPU_CLIENTS_NAMESPACE", NAMESPACE)
        .env("GPU_CLIENTS_FILE", "/gpu-clients/clients.yaml")
        .env_if_some("HOST_ROOT", root.custom())
        .mounts([
            Mount::validations(),
            Mount::host("host-sys", "/sys").required(),
            Mount::host_root(&root.path),
            Mount::driver_root(&driver_dir),
            Mount::config_map("gpu-clients", clients.unwrap_or(DEFAULT_CLIENTS), "/gpu-clients"),
        ]);
    let volume =
        Mount::config_map("mig-parted-config", layouts.unwrap_or(FALLBACK_LAYOUTS), "/mig-parted-config");
    let main = match layouts {
        Some(name) => {
            let content = context.config_map("spec.migManager.config.name", name, "config.yaml")?;
            pod.depends_on("layouts", [name, &content.fingerprint]);
            pod.profiles = content.by_layout.as_ref().map(|all| ("layouts", profiles::describe(all, "")));
            main.env("CONFIG_FILE", "/mig-parted-config/config.yaml").mount(volume)
        }
        None => main
            .env("DEFAULT_CONFIG_FILE", "/mig-parted-config/config-default.yaml")
            .mount(volume.only(&[("config.yaml", "config-default.yaml")]).optional()),
    };
    let main = policy.writing_cdi_specs(context, &mut pod, main)?;
    pod.containers.push(main);

    let mut companions = context
        .account(NAME)
        .role(
            NAME,
            vec![
                rule("", "pods", "get list watch delete"),
                rule("", "configmaps", "create get list update patch"),
            ],
        )
        .cluster_role(NAME, vec![rule("", "nodes", "get list watch update patch"), rule("", "pods", "list")])
        .into_objects();
    match clients {
        Some(name) => {
            let content =
                context.config_map("spec.migManager.gpuClientsConfig.name", name, "clients.yaml")?;
            pod.depends_on("clients", [name, &content.fingerprint]);
        }
        None => companions.push(context.meta.config_map(DEFAULT_CLIENTS, "clients.yaml", &default_clients())),
    }
    // Nodes may be partitioned by someone else's, such as NVIDIA's operator's, so that stays.
    if layouts.is_none() && !context.platform().others_config_maps.contains(FALLBACK_LAYOUTS) {
        companions.push(context.meta.config_map(FALLBACK_LAYOUTS, "config.yaml", &mig_layouts::file()));
    }
    Ok(Objects::new(context.daemon_set(pod)?, companions))
}

fn default_clients() -> String {
    let services: String = HOST_SERVICES.iter().map(|name| format!("  - {name}.service\n")).collect();
    format!("version: v1\nsystemd-services:\n{services}")
}
