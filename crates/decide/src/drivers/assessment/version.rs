//! Which version of the driver a node runs, and the label that says so.

use gpu_driver_api::{UpgradeState, keys};
use gpu_driver_model::{NodePatch, Pod};

use super::assessor::Assessor;
use super::result::AssessedNode;
use crate::drivers::driver::version_of;

const LONGEST_LABEL: usize = 63;

/// A tag may be longer than a label and end in a sign, and a digest has a colon.
fn as_label(version: &str) -> Option<String> {
    let allowed = |c: char| if c.is_ascii_alphanumeric() || "._".contains(c) { c } else { '-' };
    let label: String = version.chars().take(LONGEST_LABEL).map(allowed).collect();
    Some(label.trim_matches(['-', '.', '_']).to_owned()).filter(|label| !label.is_empty())
}

/// Adds the version label to a patch of the state machine's. It is off while the driver pod is replaced.
pub(crate) fn add_version_label(assessed: AssessedNode, patch: &mut NodePatch) {
    let restarts = patch.new_label(keys::UPGRADE_STATE) == Some(UpgradeState::PodRestartRequired.as_str());
    let label = as_label(&assessed.assessment.version).filter(|_| !restarts);
    patch.label(assessed.node, keys::VERSION, label.as_deref());
}

impl<'a> Assessor<'a> {
    pub(super) fn read_version(&mut self) {
        self.found.version = self.running_version().unwrap_or_default().into();
        // In an upgrade, each change of the driver pod brings a patch that the label can go with.
        let is_in_upgrade = self.found.standing.is_admitted() && self.found.upgraded_by.is_some();
        if !is_in_upgrade {
            self.patch.label(self.node, keys::VERSION, as_label(&self.found.version).as_deref());
        }
    }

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
        let memory = &daemon_set.memory;
        let remembered = memory.template_of(driver).and_then(|it| memory.driver_at(it)?.image.as_deref());
        let pool = &daemon_set.record.pool;
        let mut suffixes = [&pool.os_tag].into_iter().chain(&pool.kernel);
        let stripped =
            || suffixes.try_fold(tag, |rest, part| rest.strip_suffix(part.as_str())?.strip_suffix('-'));
        Some(remembered.map(version_of).or_else(stripped).unwrap_or(tag))
    }
}
