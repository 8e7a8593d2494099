//! Which pods an edit of a ConfigMap concerns, where a node label picks one profile from it: the device plugin's
//! configuration, or the MIG manager's layout.
//!
//! A pod's fingerprint covers the whole ConfigMap, but the pod reads only the profile that its node names. So its
//! annotation [`keys::PROFILES`] has words `NAME=FINGERPRINT`: `*` for all its other settings, no name for a node
//! without the label, and one for each profile.

use std::collections::BTreeMap;

use gpu_driver_api::keys::{self, deploy};
use gpu_driver_model::{Node, pod_spec};
use k8s_openapi::api::apps::v1::DaemonSet;

use crate::template;

/// The node label that names a profile of the device plugin.
pub(crate) const PLUGIN_LABEL: &str = "nvidia.com/device-plugin.config";
const OTHER_SETTINGS: &str = "*";

/// How a pod compares with a template that has another fingerprint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference {
    /// Only profiles that its node does not use have changed.
    OtherProfiles,
    /// Its node's profile has, or may have.
    OwnProfile,
    /// Only something else has.
    OtherSettings,
}

/// The profiles of a DaemonSet's template.
#[derive(Clone, Debug)]
pub struct Profiles {
    annotation: String,
    are_mig_layouts: bool,
    /// Whether the MIG manager makes them up from its GPUs.
    are_generated: bool,
}

impl Profiles {
    /// Reads them. A template may have none.
    pub fn of(daemon_set: &DaemonSet) -> Self {
        let selector = pod_spec(daemon_set).and_then(|pod| pod.node_selector.as_ref());
        let containers = || pod_spec(daemon_set).into_iter().flat_map(|pod| &pod.containers);
        let sets = |variable| containers().flat_map(template::literal_env).any(|(name, _)| name == variable);
        Self {
            are_generated: sets("DEFAULT_CONFIG_FILE") && !sets("CONFIG_FILE"),
            annotation: template::annotation(daemon_set, keys::PROFILES).unwrap_or_default().into(),
            are_mig_layouts: selector.is_some_and(|it| it.contains_key(deploy::MIG_MANAGER)),
        }
    }

    /// Whether these are MIG layouts, and none is known to have this name.
    pub fn lacks_layout(&self, name: &str) -> bool {
        let is_unlisted = !self.annotation.is_empty() && find(&self.annotation, name).is_none();
        self.are_mig_layouts && (is_unlisted || (self.are_generated && !can_be_generated(name)))
    }

    /// Takes a pod's annotation, which is empty if absent, and its node.
    pub fn compare(&self, of_pod: &str, node: &Node) -> Difference {
        let is_same = |name| find(of_pod, name) == find(&self.annotation, name);
        let label = if self.are_mig_layouts { keys::MIG_CONFIG } else { PLUGIN_LABEL };
        let granted = node.annotations.get(keys::MIG_GRANTED).filter(|_| self.are_mig_layouts);
        let own = granted.or(node.labels.get(label)).unwrap_or_default();
        // The MIG manager reads the file anew when its layout changes, and must not be stopped while it partitions.
        let has_read_it = self.are_mig_layouts
            && match node.labels.get(keys::MIG_CONFIG_STATE) {
                Some("pending" | "rebooting") => true,
                Some("failed") => false,
                _ => find(of_pod, own).is_none(),
            };
        if self.annotation.is_empty() {
            Difference::OtherSettings
        } else if of_pod.is_empty() || !(is_same(own) || has_read_it) {
            Difference::OwnProfile
        } else if is_same(OTHER_SETTINGS) {
            Difference::OtherProfiles
        } else {
            Difference::OtherSettings
        }
    }
}

/// Such as `all-balanced`, `all-1g.10gb` or `all-1g.10gb.me`.
fn can_be_generated(layout: &str) -> bool {
    let Some(profile) = layout.strip_prefix("all-") else { return false };
    let parts = profile.split_once("g.").and_then(|(slices, rest)| Some((slices, rest.split_once("gb")?)));
    let is_profile = parts.is_some_and(|(slices, (memory, extras))| {
        [slices, memory].iter().all(|it| it.parse::<u16>().is_ok())
            && (extras.is_empty() || extras.starts_with(['.', '-']))
    });
    is_profile || ["disabled", "enabled", "balanced"].contains(&profile)
}

fn find<'a>(annotation: &'a str, name: &str) -> Option<&'a str> {
    annotation.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

/// The annotation, but for the other settings. `unlabelled` stands for what a node without the label gets.
pub(crate) fn describe(profiles: &BTreeMap<String, String>, unlabelled: &str) -> String {
    let words = profiles.iter().map(|(name, fingerprint)| format!(" {name}={fingerprint}"));
    format!("={unlabelled}{}", words.collect::<String>())
}

pub(crate) fn annotation(other_settings: &str, described: &str) -> String {
    format!("{OTHER_SETTINGS}={other_settings} {described}")
}
