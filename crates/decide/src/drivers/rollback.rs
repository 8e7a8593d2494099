//! The driver to roll back to: what healthy nodes ran when the rollout began.

use gpu_driver_api::LastReady;

use super::counts::InPool;
use super::facts::Facts;
use super::index::DriverIndex;

/// The target that status should have, if it has another. It is chosen when a rollout begins or, if no node was
/// healthy then, as soon as one is.
pub(super) fn new_target<'a>(facts: Facts<'a>, index: DriverIndex) -> Option<&'a LastReady> {
    let driver = &facts.catalog.drivers[index];
    // Nodes start once status has the target, which under NVIDIA's CRDs it never would.
    let missing = facts.store.fields_missing_from_crd(driver.id.kind);
    if missing.iter().any(|path| ["status.rollout", "status.rollout.lastReady"].contains(&&**path)) {
        return None;
    }
    let release = driver.release();
    let stored = release.stored.and_then(|rollout| rollout.last_ready.as_ref());
    let has_begun = release.stored.is_some_and(|it| it.revision.as_deref() == Some(release.revision));
    let is_in_spec = |target: &LastReady| target.revision.as_deref() == Some(release.revision);
    // After a revert, the driver that the spec has just left is no place to go back to.
    if driver.spec_recipe.is_none() || stored.is_some_and(|stored| has_begun || is_in_spec(stored)) {
        return None;
    }
    let target = most_common_driver(facts, index, stored)?;
    (Some(target) != stored && (stored.is_some() || !is_in_spec(target))).then_some(target)
}

/// The driver on the most healthy nodes. `stored` wins a tie, and stands for any that is not remembered.
fn most_common_driver<'a>(
    facts: Facts<'a>,
    driver: DriverIndex,
    stored: Option<&'a LastReady>,
) -> Option<&'a LastReady> {
    let mut counts: Vec<(&LastReady, usize)> = stored.map(|stored| (stored, 0)).into_iter().collect();
    for &index in &facts.catalog.daemon_sets_by_driver[driver] {
        for (what, sum) in facts.counts.daemon_sets.of(index) {
            let InPool::HealthyOn(template) = what else { continue };
            let remembered = template.and_then(|it| facts.catalog.daemon_sets[index].memory.driver_at(it));
            let Some(runs) = remembered.or(stored) else { continue };
            match counts.iter_mut().find(|(known, _)| known.revision == runs.revision) {
                Some((_, count)) => *count += sum.amount,
                None => counts.push((runs, sum.amount)),
            }
        }
    }
    // Of equals, `max_by_key` gives the last.
    counts.into_iter().rev().max_by_key(|(_, count)| *count).map(|(driver, _)| driver)
}
