//! Reading a DaemonSet's template.

use gpu_driver_api::keys;
use gpu_driver_placement::workload_fingerprint;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Container, PodSpec, PodTemplateSpec};

/// The fingerprint of what its pods run. `None` if NVIDIA's operator wrote the template.
pub fn fingerprint_of(set: &DaemonSet) -> Option<&str> {
    workload_fingerprint(&set.spec.as_ref()?.template)
}

/// Counts the changes to its template. Kubernetes labels each pod with it.
pub fn template_generation(set: &DaemonSet) -> Option<&str> {
    set.metadata.annotations.as_ref()?.get("deprecated.daemonset.template.generation").map(String::as_str)
}

pub(crate) fn containers(pod: &PodSpec) -> impl Iterator<Item = &Container> {
    pod.init_containers.iter().flatten().chain(&pod.containers)
}

/// The variables whose values are written out.
pub(crate) fn literal_env(container: &Container) -> impl Iterator<Item = (&str, &str)> {
    let literal = container.env.iter().flatten().filter(|it| it.value_from.is_none());
    literal.map(|it| (it.name.as_str(), it.value.as_deref().unwrap_or_default()))
}

pub(crate) fn annotation<'a>(set: &'a DaemonSet, key: &str) -> Option<&'a str> {
    set.spec.as_ref()?.template.metadata.as_ref()?.annotations.as_ref()?.get(key).map(String::as_str)
}

pub(crate) fn settings(template: &PodTemplateSpec) -> Option<&str> {
    template.metadata.as_ref()?.labels.as_ref()?.get(keys::SETTINGS_FINGERPRINT).map(String::as_str)
}
