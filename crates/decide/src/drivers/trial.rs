//! Keeping a driver that is not proven yet to the nodes that have been given a slot.
//!
//! [`trial`] says how. Here is when a pool's trial begins and ends, and what is written for a node meanwhile.

use gpu_driver_placement::Pool;
use gpu_driver_render::{Trial, trial};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Pod;

use super::assessment::{AssessedNode, TrialChore};
use super::counts::InPool;
use super::daemon_set::DriverDaemonSet;
use super::driver::Driver;
use super::facts::Facts;
use super::index::{DaemonSetIndex, DriverIndex};
use crate::decision::Write;

/// Without automatic upgrades, deleting a pod is how a person gets the new driver. Dry runs are skipped where
/// admission lets the operator create no driver pod.
fn can_enforce(driver: &Driver) -> bool {
    driver.upgrades_automatically() && !driver.skips_dry_run
}

/// The trial that a DaemonSet should have on its record. One begins in the write that changes its driver.
/// `works` says whether a node is in service on its present template.
pub(super) fn wanted(
    daemon_set: &DriverDaemonSet,
    live: &DaemonSet,
    driver: &Driver,
    works: bool,
) -> Option<Trial> {
    let release = driver.release();
    let next = daemon_set.replacement.as_deref().filter(|_| daemon_set.replacement_outdates_pods);
    if driver.kind.is_vgpu_host() || release.is_proven(&driver.policy, works && next.is_none()) {
        return None;
    }
    let mut trial = daemon_set.record.trial.as_deref().cloned().or_else(|| {
        let last_ready = release.stored.and_then(|stored| stored.last_ready.as_ref());
        let has_worked =
            works || last_ready.is_some_and(|it| daemon_set.memory.was_made_from(&daemon_set.workload, it));
        next.filter(|_| has_worked).and_then(|_| Trial::after(live))
    })?;
    trial.is_enforced = can_enforce(driver);
    trial.differs_from(next.unwrap_or(live)).then_some(trial)
}

/// Whether no driver starts on any node of a pool, and another pool has proven the new one. Its nodes take no
/// slot, so its own trial would never end.
pub(super) fn is_left_to_other_pools(facts: Facts, index: DaemonSetIndex, driver: DriverIndex) -> bool {
    let (catalog, counts) = (facts.catalog, &facts.counts.daemon_sets);
    let works = |pool: &DaemonSetIndex| {
        counts.has(*pool, InPool::Works) && !catalog.daemon_sets[*pool].replacement_outdates_pods
    };
    let works_elsewhere = catalog.daemon_sets_by_driver[driver].iter().any(works);
    let (due, driver) = (counts.amount(index, InPool::Due), &catalog.drivers[driver]);
    due > 0
        && counts.amount(index, InPool::Hopeless) == due
        && driver.release().is_proven(&driver.policy, works_elsewhere)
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

/// The pod that is to follow a node's driver pod, if its DaemonSet would make one of the proven driver.
pub(super) fn successor(facts: Facts, assessed: AssessedNode) -> Option<Box<Pod>> {
    let assessment = assessed.assessment;
    let index = assessment.due_daemon_set().filter(|index| assessment.source == Some(*index))?;
    let daemon_set = Some(&facts.catalog.daemon_sets[index]).filter(|it| it.is_on_trial())?;
    let live = facts.store.daemon_set(&daemon_set.name)?;
    trial::successor(live, &assessed.node.name, &assessed.driver_pod()?.uid).map(Box::new)
}

pub(super) fn do_chore(facts: Facts, assessed: AssessedNode) -> Option<Write> {
    Some(match assessed.assessment.trial_chore? {
        TrialChore::MakeSuccessor => {
            Write::CreatePod(assessed.node.name.clone(), successor(facts, assessed)?)
        }
        TrialChore::DiscardHeldPod => Write::discard_pod(assessed.driver_pod()?),
    })
}
