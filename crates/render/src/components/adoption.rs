//! Whether the pods that NVIDIA's operator started can stay.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_api::keys::MANAGER_CONTAINER;
use k8s_openapi::api::core::v1::{Container, PodSecurityContext, PodSpec, PodTemplateSpec};

use crate::components::handover;
use crate::components::helper::LAUNCHER_CONTAINER;
use crate::components::parts::toolkit;
use crate::components::policy::NRI_ANNOTATION;
use crate::fields::DEFAULT_PULL_POLICY;
use crate::pod::launcher::VALIDATOR;
use crate::quantity;
use crate::template::{containers, literal_env};

/// What the two validators are told in different ways. The paths among it are compared as volumes.
const VALIDATOR_WIRING: &[&str] = &[
    "COMPONENT",
    "WITH_WAIT",
    "WITH_WORKLOAD",
    "WAIT_FOR_TOOLKIT",
    "WAIT_FOR_CC_MANAGER",
    "WATCH_GPUS",
    "DEFAULT_GPU_WORKLOAD_CONFIG",
    "MIG_STRATEGY",
    "NVIDIA_VISIBLE_DEVICES",
    "NVIDIA_DRIVER_CAPABILITIES",
    "DRIVER_INSTALL_DIR",
    "DRIVER_INSTALL_DIR_CTR_PATH",
    "VALIDATOR_IMAGE",
    "VALIDATOR_IMAGE_PULL_POLICY",
    "VALIDATOR_IMAGE_PULL_SECRETS",
    "VALIDATOR_RUNTIME_CLASS",
];

/// Whether pods of `live`, a template that NVIDIA's operator wrote, run what `wanted` asks for.
///
/// Only what a user sets is compared: images, arguments, variables, resources, ConfigMaps and paths. Left out are
/// the validator's image, driver-manager, the runtime's paths, the [device lists](gpu_driver_model::device_list), which the caller
/// compares pod by pod, and all that restarts no pod, such as labels and tolerations.
pub fn has_same_settings(live: &PodTemplateSpec, wanted: &PodTemplateSpec) -> bool {
    let (Some(live_pod), Some(wanted_pod)) = (&live.spec, &wanted.spec) else { return false };
    let namespaces = |pod: &PodSpec| [pod.host_network, pod.host_pid].map(|it| it == Some(true));
    // Under a GPUCluster, NVIDIA's operator sets no security context.
    let security = live_pod.security_context.as_ref().filter(|it| **it != PodSecurityContext::default());
    uses_nri(live) == uses_nri(wanted)
        && live_pod.runtime_class_name == wanted_pod.runtime_class_name
        && namespaces(live_pod) == namespaces(wanted_pod)
        && security.is_none_or(|live| Some(live) == wanted_pod.security_context.as_ref())
        && config_maps(live_pod) == config_maps(wanted_pod)
        && has_same_paths(live_pod, wanted_pod)
        && has_same_containers(live_pod, wanted_pod)
}

fn uses_nri(template: &PodTemplateSpec) -> bool {
    let annotations = template.metadata.as_ref().and_then(|meta| meta.annotations.as_ref());
    annotations.into_iter().flat_map(BTreeMap::keys).any(|key| key.starts_with(NRI_ANNOTATION))
}

fn config_maps(pod: &PodSpec) -> BTreeSet<&str> {
    let volumes = pod.volumes.iter().flatten().filter(|volume| !volume.name.ends_with("-entrypoint"));
    volumes.filter_map(|volume| Some(volume.config_map.as_ref()?.name.as_str())).collect()
}

fn has_same_paths(live: &PodSpec, wanted: &PodSpec) -> bool {
    fn paths(pod: &PodSpec) -> BTreeMap<&str, &str> {
        let volumes = pod.volumes.iter().flatten().filter(|volume| !toolkit::is_runtime_volume(&volume.name));
        volumes
            .filter_map(|it| Some((it.name.as_str(), it.host_path.as_ref()?.path.trim_end_matches('/'))))
            .collect()
    }
    let live = paths(live);
    paths(wanted).iter().all(|(name, path)| live.get(name).is_none_or(|it| it == path))
}

fn has_same_containers(live: &PodSpec, wanted: &PodSpec) -> bool {
    fn by_name(pod: &PodSpec) -> BTreeMap<&str, &Container> {
        containers(pod).filter(|it| it.name != LAUNCHER_CONTAINER).map(|it| (it.name.as_str(), it)).collect()
    }
    // In another component's pod, the validator's settings are not that component's own.
    let is_validators_pod = wanted.containers.iter().all(is_validator);
    let (live, wanted) = (by_name(live), by_name(wanted));
    live.keys().eq(wanted.keys())
        && live.values().zip(wanted.values()).all(|(live, wanted)| {
            (is_validator(wanted) && !is_validators_pod)
                || wanted.name == MANAGER_CONTAINER
                || is_same_container(live, wanted)
        })
}

fn is_validator(container: &Container) -> bool {
    container.command.as_deref().is_some_and(|command| command == [VALIDATOR])
}

fn is_same_container(live: &Container, wanted: &Container) -> bool {
    fn pull_policy(container: &Container) -> &str {
        container.image_pull_policy.as_deref().unwrap_or(DEFAULT_PULL_POLICY)
    }
    let is_ours = is_validator(wanted);
    (is_ours || (live.image == wanted.image && pull_policy(live) == pull_policy(wanted)))
        && arguments(live) == arguments(wanted)
        && variables(live, is_ours) == variables(wanted, is_ours)
        && amounts(live) == amounts(wanted)
}

/// Those that reach the program. What follows `sh -c` is a script.
fn arguments(container: &Container) -> &[String] {
    let is_shell = container.command.iter().flatten().any(|word| word == "-c");
    container.args.as_deref().filter(|_| !is_shell).unwrap_or_default()
}

fn variables(container: &Container, is_validator: bool) -> BTreeMap<&str, &str> {
    let mut all: BTreeMap<_, _> =
        literal_env(container).map(|(name, value)| (name, value.trim_end_matches('/'))).collect();
    all.retain(|name, _| {
        let is_wiring = ["HOST_ROOT", "PROCESS_TO_SIGNAL"].contains(name)
            || (is_validator && VALIDATOR_WIRING.contains(name));
        !is_wiring && !toolkit::is_path_variable(name) && !handover::VARIABLES.contains(name)
    });
    all
}

fn amounts(container: &Container) -> [BTreeMap<String, Option<u128>>; 2] {
    let resources = container.resources.clone().unwrap_or_default();
    [resources.limits, resources.requests].map(|all| {
        all.into_iter().flatten().map(|(name, amount)| (name, quantity::thousandths(&amount))).collect()
    })
}
