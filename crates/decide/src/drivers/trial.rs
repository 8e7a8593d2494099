//! Keeping a driver that is not proven yet to the nodes that have been given a slot.
//!
//! [`Trial`] says how. Here is when a pool's trial begins and ends, and what is written for a node meanwhile.

use gpu_driver_api::{UpgradeState, keys};
use gpu_driver_model::NodePatch;
use gpu_driver_placement::Pool;
use gpu_driver_render::Trial;
use gpu_driver_upgrade::{Action, Step};
use k8s_openapi::api::apps::v1::DaemonSet;

use super::assessment::{AssessedNode, HeldPod};
use super::counts::{Counts, DaemonSetCounts};
use super::daemon_set::DriverDaemonSet;
use super::driver::Driver;
use super::facts::Facts;
use super::index::{DaemonSetIndex, DriverIndex};
use crate::decision::Write;

/// Without automatic upgrades, deleting a pod is how a person gets the new driver. Dry runs are skipped where
/// admission lets the operator create no driver pod, and so no stand-in either.
fn can_enforce(driver: &Driver) -> bool {
    driver.upgrades_automatically() && !driver.skips_dry_run
}

/// The trial that a DaemonSet should have on its record. One begins in the write that changes its driver.
pub(super) fn wanted(
    daemon_set: &DriverDaemonSet,
    live: &DaemonSet,
    driver: &Driver,
    counts: &DaemonSetCounts,
) -> Option<Trial> {
    let release = driver.release();
    let next = daemon_set.replacement.as_deref().filter(|_| daemon_set.replacement_outdates_pods);
    if driver.kind.is_vgpu_host() || release.is_proven(&driver.policy, counts.works && next.is_none()) {
        return None;
    }
    let mut trial = daemon_set.record.trial.as_deref().cloned().or_else(|| {
        let last_ready = release.stored.and_then(|stored| stored.last_ready.as_ref());
        let has_worked = counts.works
            || last_ready.is_some_and(|it| daemon_set.memory.was_made_from(&daemon_set.workload, it));
        next.filter(|_| has_worked).and_then(|_| Trial::after(live))
    })?;
    trial.is_enforced = can_enforce(driver);
    trial.differs_from(next.unwrap_or(live)).then_some(trial)
}

/// Whether no driver starts on any node of a pool, and another pool has proven the new one. Its nodes take no
/// slot, so its own trial would never end.
pub(super) fn is_left_to_other_pools(
    facts: Facts,
    all: &Counts,
    daemon_set: &DriverDaemonSet,
    driver: &Driver,
    counts: &DaemonSetCounts,
) -> bool {
    let catalog = facts.catalog;
    let mut pools = daemon_set.driver.iter().flat_map(|index| &catalog.daemon_sets_by_driver[*index]);
    let works = |pool: &DaemonSetIndex| {
        all.daemon_sets[*pool].works && !catalog.daemon_sets[*pool].replacement_outdates_pods
    };
    counts.due > 0
        && counts.hopeless_installs == counts.due
        && driver.release().is_proven(&driver.policy, pools.any(works))
}

/// A pool that appears while another is on trial begins on trial too, with the driver to roll back to.
pub(super) fn for_new_pool(facts: Facts, index: DriverIndex, pool: &Pool, new: &DaemonSet) -> Option<Trial> {
    let (driver, site) = (&facts.catalog.drivers[index], &facts.store.site);
    let release = driver.release();
    let others_are_on_trial = facts.catalog.daemon_sets_of(index).any(DriverDaemonSet::is_on_trial);
    if !others_are_on_trial || !can_enforce(driver) || release.is_proven(&driver.policy, false) {
        return None;
    }
    let mut proven = driver.description.clone()?;
    let split = proven.recipe.split(site);
    proven.recipe = serde_json::from_str(release.stored?.last_ready.as_ref()?.pod.as_ref()?).ok()?;
    let bundle = proven.bundle(new.metadata.name.as_ref()?, pool, site, None).ok()?;
    Trial::after(&bundle.daemon_set)
        .filter(|trial| proven.recipe.split(site) == split && trial.differs_from(new))
}

fn daemon_set_of<'a>(facts: Facts<'a>, assessed: AssessedNode) -> Option<&'a DriverDaemonSet> {
    Some(&facts.catalog.daemon_sets[assessed.assessment.due_daemon_set()?])
}

/// The change to a node's trial label that can go with `step`, and so needs no request of its own.
pub(super) fn label_with(facts: Facts, assessed: AssessedNode, step: &Step) -> NodePatch {
    let mut patch = NodePatch::default();
    let Some(daemon_set) = daemon_set_of(facts, assessed) else { return patch };
    let Action::Patch { patch: of_step, transition, .. } = &step.action else { return patch };
    let finishes = transition.as_ref().is_some_and(|to| to.state == UpgradeState::Done);
    let backs_out = of_step.new_label(keys::UPGRADE_STATE) == Some(UpgradeState::Required.as_str());
    if daemon_set.is_on_trial() && step.takes_slot {
        patch.label(assessed.node, &daemon_set.trial_label, Some("true"));
    } else if backs_out || (finishes && !daemon_set.is_on_trial()) {
        patch.label(assessed.node, &daemon_set.trial_label, None);
    }
    patch
}

/// Gets a driver to a node whose pod the scheduler holds back.
pub(super) fn serve(facts: Facts, assessed: AssessedNode) -> Option<Write> {
    let (held, node) = (assessed.driver_pod()?, &assessed.node.name);
    match assessed.assessment.held_pod? {
        HeldPod::NeedsStandIn => {
            let daemon_set = daemon_set_of(facts, assessed)?;
            let live = facts.store.daemon_set(&daemon_set.name)?;
            let pod = daemon_set.record.trial.as_ref()?.stand_in(live, node, &held.uid)?;
            Some(Write::CreatePod(node.clone(), Box::new(pod)))
        }
        HeldPod::Obsolete => Some(Write::DeletePod(held.into(), Some(held.resource_version.clone()))),
    }
}
