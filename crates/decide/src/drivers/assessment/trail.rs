//! Which version of the driver a node runs, the label that says so, and what its last upgrade has cost.

use std::hash::{DefaultHasher, Hash, Hasher};

use gpu_driver_api::{UpgradeState, keys};
use gpu_driver_model::{Node, NodePatch, Pod};
use gpu_driver_upgrade::LastUpgrade;

use super::assessor::Assessor;

const LONGEST_LABEL: usize = 63;

/// Every decision sums these over all nodes, so texts are compared by their [`id_of`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Trail {
    /// The version of the driver that runs on it. Empty if none does.
    pub(crate) version: Box<str>,
    pub(crate) version_id: u64,
    /// The rest is from its [`LastUpgrade`].
    pub(crate) rollout_id: u64,
    pub(crate) upgraded: bool,
    pub(crate) evictions: u32,
    pub(crate) seconds: u32,
}

pub(crate) fn id_of(text: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    hasher.finish()
}

/// The tag of an image or, if it has none, its digest.
pub(crate) fn version_of(image: &str) -> &str {
    let (name, digest) = image.split_once('@').unwrap_or((image, ""));
    let file = name.rsplit('/').next().unwrap_or_default();
    file.split_once(':').map_or(digest, |(_, tag)| tag)
}

/// A tag may be longer than a label and end in a sign, and a digest has a colon.
fn as_label(version: &str) -> Option<String> {
    let allowed = |c: char| if c.is_ascii_alphanumeric() || "._".contains(c) { c } else { '-' };
    let label: String = version.chars().take(LONGEST_LABEL).map(allowed).collect();
    Some(label.trim_matches(['-', '.', '_']).to_owned()).filter(|label| !label.is_empty())
}

impl Trail {
    /// Adds the version label to a patch of the state machine's. It is off while the driver pod is replaced.
    pub(crate) fn add_label(&self, node: &Node, patch: &mut NodePatch) {
        let restarts =
            patch.new_label(keys::UPGRADE_STATE) == Some(UpgradeState::PodRestartRequired.as_str());
        patch.label(node, keys::VERSION, as_label(&self.version).filter(|_| !restarts).as_deref());
    }
}

impl Assessor<'_> {
    pub(super) fn read_trail(&mut self) {
        let node = self.node;
        let version = self.running_version().unwrap_or_default();
        let last = LastUpgrade::of(node, keys::LAST_UPGRADE).unwrap_or_default();
        self.found.trail = Trail {
            version_id: id_of(version),
            version: version.into(),
            rollout_id: id_of(&last.rollout),
            upgraded: last.upgraded,
            evictions: last.evictions,
            seconds: last.seconds,
        };
        // In an upgrade, each change of the driver pod brings a patch that the label can go with.
        let is_in_upgrade = self.found.standing.is_admitted() && self.found.upgraded_by.is_some();
        if !is_in_upgrade {
            self.patch.label(node, keys::VERSION, as_label(&self.found.trail.version).as_deref());
        }
    }
}

impl<'a> Assessor<'a> {
    /// A pod that has been ready keeps its label through a moment of not being so, such as a reboot.
    fn running_version(&self) -> Option<&'a str> {
        let label = self.node.labels.get(keys::VERSION);
        self.driver_pods.iter().filter(|(_, pod)| !pod.terminating).find_map(|(_, pod)| {
            let version = self.version_in(pod)?;
            (pod.ready || (label.is_some() && as_label(version).as_deref() == label)).then_some(version)
        })
    }

    /// As the spec gave it: without the suffix that picks the image of a pool.
    fn version_in(&self, pod: &'a Pod) -> Option<&'a str> {
        let driver = pod.driver.as_deref()?;
        let tag = version_of(&driver.image);
        let Some(index) = self.catalog.daemon_set_of_pod(pod) else { return Some(tag) };
        let daemon_set = &self.catalog.daemon_sets[index];
        let remembered = daemon_set.memory.driver_of(driver).and_then(|it| it.image.as_deref());
        let pool = &daemon_set.record.pool;
        let mut suffixes = [&pool.os_tag].into_iter().chain(&pool.kernel);
        let stripped =
            || suffixes.try_fold(tag, |rest, part| rest.strip_suffix(part.as_str())?.strip_suffix('-'));
        Some(remembered.map(version_of).or_else(stripped).unwrap_or(tag))
    }
}
