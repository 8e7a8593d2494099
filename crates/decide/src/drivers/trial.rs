//! Keeping a driver that is not proven yet to the nodes that have been given a slot.
//!
//! [`trial`] says how. Here is when a pool's trial begins and ends, and what is written for a node meanwhile.

use gpu_driver_api::RolloutPhase;
use gpu_driver_placement::Pool;
use gpu_driver_render::{Live, Trial, trial};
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
    facts: Facts,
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
        let after_live = next.filter(|_| has_worked).and_then(|_| Trial::after(live));
        // A trial that has ended begins again only if the driver has since failed wherever it worked.
        let is_halted = release.stored.is_some_and(|stored| stored.phase == Some(RolloutPhase::Halted));
        after_live.or_else(|| {
            if next.is_none() && !is_halted {
                return None;
            }
            let revisions = facts.store.inherited_revisions(&daemon_set.uid);
            let live = Live::new(live, &daemon_set.record, &revisions);
            after_last_ready(facts, driver, &daemon_set.name, &daemon_set.record.pool, Some(live))
        })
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

/// A pool that appears before the driver is proven begins on trial, as when it was scaled to zero at the edit.
pub(super) fn for_new_pool(facts: Facts, index: DriverIndex, pool: &Pool, new: &DaemonSet) -> Option<Trial> {
    let driver = &facts.catalog.drivers[index];
    if driver.kind.is_vgpu_host() || !can_enforce(driver) || driver.release().is_proven(&driver.policy, false)
    {
        return None;
    }
    let mut trial = after_last_ready(facts, driver, new.metadata.name.as_ref()?, pool, None)?;
    trial.is_enforced = true;
    trial.differs_from(new).then_some(trial)
}

/// The trial in a pool that has no template which is known to work. The driver to roll back to stands in.
fn after_last_ready(
    facts: Facts,
    driver: &Driver,
    name: &str,
    pool: &Pool,
    live: Option<Live>,
) -> Option<Trial> {
    let site = &facts.store.site;
    let mut proven = driver.description.as_ref().filter(|_| driver.release().can_roll_back)?.clone();
    let split = proven.recipe.split(site);
    proven.recipe = driver.last_ready_recipe().filter(|recipe| recipe.split(site) == split)?;
    Trial::after(&proven.bundle(name, pool, site, live).ok()?.daemon_set)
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
