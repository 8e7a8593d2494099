//! A component's DaemonSet, given the one that is there.

use gpu_driver_api::keys;
use gpu_driver_placement::is_observed;
use k8s_openapi::api::apps::v1::DaemonSet;

use super::{Workload, has_same_settings};
use crate::pod::placement::{narrowed, require, required_terms, requirement, term};
use crate::{fingerprint_of, template_generation};

impl Workload {
    /// The DaemonSet to create, or to replace `live` with. A plugin's keeps off the nodes of other people's plugins.
    pub fn in_place_of(self, live: Option<&DaemonSet>, is_plugin: bool) -> DaemonSet {
        let Self { daemon_set: mut wanted, runtime } = self;
        let adopted_as = live.and_then(|live| adopted_as(live, &wanted));
        let pod = wanted.spec.get_or_insert_default().template.spec.get_or_insert_default();
        match runtime.map(|it| it.as_str()) {
            // One that was taken over also keeps the nodes that have no runtime label yet, or their pods would be deleted.
            Some(runtime) if adopted_as.is_some() => {
                require(
                    pod,
                    vec![term(keys::RUNTIME, "In", &[runtime]), term(keys::RUNTIME, "DoesNotExist", &[])],
                );
            }
            Some(runtime) => {
                _ = pod.node_selector.get_or_insert_default().insert(keys::RUNTIME.into(), runtime.into())
            }
            None if is_plugin => {
                require(
                    pod,
                    narrowed(required_terms(pod), &[requirement(keys::OTHER_PLUGIN, "DoesNotExist", &[])]),
                );
            }
            None => {}
        }
        let annotations = wanted.metadata.annotations.get_or_insert_default();
        annotations.extend(adopted_as.map(|it| (keys::DAEMON_SET_ADOPTED.into(), it)));
        annotations.extend(runtime.map(|it| (keys::RUNTIME.into(), it.as_str().into())));
        wanted
    }
}

/// At a takeover, running pods are current if they have the settings of the spec, however they were rendered.
/// If NVIDIA's operator has left a rollout unfinished, that holds only for the pods of its last template.
fn adopted_as(live: &DaemonSet, wanted: &DaemonSet) -> Option<String> {
    if fingerprint_of(live).is_some() {
        return live.metadata.annotations.as_ref()?.get(keys::DAEMON_SET_ADOPTED).cloned();
    }
    let fingerprint = fingerprint_of(wanted).unwrap_or_default();
    let is_same = has_same_settings(&live.spec.as_ref()?.template, &wanted.spec.as_ref()?.template);
    let is_rolled_out = live.status.as_ref().is_none_or(|status| {
        !is_observed(live) || status.updated_number_scheduled.unwrap_or(0) >= status.current_number_scheduled
    });
    Some(match template_generation(live) {
        _ if !is_same => "outdated".into(),
        Some(generation) if !is_rolled_out => format!("{fingerprint}/{generation}"),
        _ => fingerprint.into(),
    })
}
