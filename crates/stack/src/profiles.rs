//! Which pods an edit of the device plugin's ConfigMap concerns.
//!
//! A pod's fingerprint covers the whole ConfigMap, but the pod reads only the profile that its node names. So its
//! annotation [`PROFILES`](gpu_driver_api::keys::PROFILES) has words `NAME=FINGERPRINT`: `*` for all its other
//! settings, no name for the default, and one for each profile.

use gpu_driver_render::Content;

/// The node label that names a profile.
pub const LABEL: &str = "nvidia.com/device-plugin.config";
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

/// The annotation, but for the other settings. `None` if the profiles are not known one by one.
pub(crate) fn describe(content: &Content, default: &str) -> Option<String> {
    let profiles = || content.keys.iter().zip(&content.by_key);
    // Without a default, the config manager chooses by which keys there are.
    let of_default = profiles().find(|(key, _)| *key == default).map_or(&content.fingerprint, |(_, it)| it);
    let words = profiles().map(|(key, fingerprint)| format!(" {key}={fingerprint}"));
    (content.keys.len() == content.by_key.len())
        .then(|| format!("={of_default}{}", words.collect::<String>()))
}

pub(crate) fn annotation(other_settings: &str, described: &str) -> String {
    format!("{OTHER_SETTINGS}={other_settings} {described}")
}

/// Takes the two annotations, and the node's [`LABEL`]. Each is empty if absent.
pub fn compare(of_pod: &str, of_template: &str, profile: &str) -> Difference {
    fn find<'a>(annotation: &'a str, name: &str) -> Option<&'a str> {
        annotation.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }
    let is_same = |name| find(of_pod, name) == find(of_template, name);
    if of_template.is_empty() {
        Difference::OtherSettings
    } else if of_pod.is_empty() || !is_same(profile) {
        Difference::OwnProfile
    } else if is_same(OTHER_SETTINGS) {
        Difference::OtherProfiles
    } else {
        Difference::OtherSettings
    }
}
