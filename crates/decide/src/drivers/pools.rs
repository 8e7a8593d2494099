//! Which driver DaemonSets are created, replaced and deleted.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_placement::{self as placement, Grip, Pool};
use gpu_driver_render::Record;
use gpu_driver_upgrade::Wait;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::DaemonSet;

use super::counts::InPool;
use super::daemon_set::DriverDaemonSet;
use super::driver::{Driver, hold_of};
use super::facts::Facts;
use super::index::{DaemonSetIndex, DriverIndex};
use super::ownership::Marks;
use super::trial;
use crate::decision::{Decision, Write};
use crate::objects::{self, Reconciler};

/// Time for the DaemonSet controller's cache of nodes to show the pool labels.
const CACHE_GRACE_SECONDS: i64 = 120;

pub(super) struct Objects {
    /// By driver, what keeps one of them from being written.
    pub(super) faults: BTreeMap<DriverIndex, Wait>,
    /// The drivers to look at in the next decision too.
    pub(super) unfinished: BTreeSet<DriverIndex>,
}

/// Writes the companions, and the DaemonSets of the drivers that are `due`.
pub(super) fn write_objects(facts: Facts, due: &BTreeSet<DriverIndex>, decision: &mut Decision) -> Objects {
    let catalog = facts.catalog;
    let mut objects = Objects { faults: refused_companions(facts), unfinished: BTreeSet::new() };
    let companions = catalog.object_writes.iter();
    decision.writes.extend(companions.map(|write| objects::at_present_version(write, facts.store)));

    for &driver in due {
        let pools: Vec<_> = facts.counts.new_pools(driver).collect();
        for pool in &pools {
            match create(facts, driver, pool, pools.len() == 1) {
                Ok(None) => {}
                Ok(Some(write)) => objects.add(facts, driver, write, true, decision),
                Err(fault) => _ = objects.faults.insert(driver, fault),
            }
        }
    }
    for (index, daemon_set) in catalog.daemon_sets.iter_enumerated() {
        if let Some(driver) =
            daemon_set.driver.filter(|driver| due.contains(driver) && !daemon_set.is_deleting)
        {
            objects.update(facts, index, driver, decision);
        }
    }
    objects
}

impl Objects {
    fn add(
        &mut self,
        facts: Facts,
        driver: DriverIndex,
        write: Write,
        reports_refusal: bool,
        decision: &mut Decision,
    ) {
        let refusal = facts.feedback.refusal(&write.target()).filter(|_| reports_refusal);
        self.faults.extend(refusal.map(|refusal| (driver, refusal)));
        self.unfinished.insert(driver);
        decision.writes.push(write);
    }

    fn update(&mut self, facts: Facts, index: DaemonSetIndex, owner: DriverIndex, decision: &mut Decision) {
        let (daemon_set, driver) = (&facts.catalog.daemon_sets[index], &facts.catalog.drivers[owner]);
        let Some(live) = facts.store.daemon_set(&daemon_set.name) else { return };
        let has = |what| facts.counts.daemon_sets.has(index, what);
        if !has(InPool::InUse) {
            self.unfinished.insert(owner);
            if is_stale(facts, live, driver) {
                return decision.writes.push(objects::delete_daemon_set(live));
            }
        }
        let (mut record, wake_at) =
            next_takeover_step(daemon_set, driver, has(InPool::Unlabelled), facts.now);
        self.unfinished.extend(wake_at.map(|_| owner));
        decision.wake(wake_at);
        let trial = trial::wanted(facts, daemon_set, live, driver, has(InPool::Works))
            .filter(|_| !trial::is_left_to_other_pools(facts, index, owner));
        let trial_changes = trial.as_ref() != daemon_set.record.trial.as_deref();
        if trial_changes {
            record.get_or_insert_with(|| daemon_set.record.clone()).trial = trial.map(Box::new);
        }
        let replacement = match record.and_then(|it| daemon_set.bundle(&it, driver, facts.store).ok()?) {
            Some(bundle) => Reconciler::new(facts.store).add(bundle),
            None => daemon_set.replacement.clone(),
        };
        let is_marked = daemon_set.marks.as_ref().is_none_or(|marks| marks.are_on(live));
        // The refusal of any other write holds the driver's nodes, and is reported that way.
        let holds_no_node = replacement.is_none() || (trial_changes && daemon_set.replacement.is_none());
        if let Some(mut wanted) = replacement.or_else(|| (!is_marked).then(|| objects::writable_copy(live))) {
            daemon_set.marks.iter().for_each(|marks| marks.put_on(&mut wanted));
            self.add(facts, owner, objects::replace_daemon_set(live, wanted), holds_no_node, decision);
        }
    }
}

/// A DaemonSet that no node is in, or waiting to move to, is deleted once it has no pod and selects no node. While
/// its driver's spec is faulty, it is unknown which nodes should, so it stays.
fn is_stale(facts: Facts, live: &DaemonSet, driver: &Driver) -> bool {
    let spec_is_faulty = matches!(driver.claimant.grip, Grip::Frozen | Grip::Blind);
    !spec_is_faulty && placement::is_stale(live, facts.store.nodes.iter().map(|(node, _)| node))
}

/// The drivers that own a companion which the API server keeps refusing.
fn refused_companions(facts: Facts) -> BTreeMap<DriverIndex, Wait> {
    let mut faults = BTreeMap::new();
    for write in &facts.catalog.object_writes {
        let Write::ApplyCompanion(companion) = write else { continue };
        let Some(refusal) = facts.feedback.refusal(&write.target()) else { continue };
        for uid in objects::owner_uids(companion) {
            let owner = facts.catalog.drivers.position(|it| it.uid == uid && it.description.is_some());
            faults.extend(owner.map(|driver| (driver, refusal.clone())));
        }
    }
    faults
}

/// Creates the DaemonSet of a pool. A ClusterPolicy's first and only one gets NVIDIA's plain name for it.
fn create(
    facts: Facts,
    driver: DriverIndex,
    pool: &Pool,
    is_only_new_pool: bool,
) -> Result<Option<Write>, Wait> {
    let (catalog, store) = (facts.catalog, facts.store);
    let Some(description) = &catalog.drivers[driver].description else { return Ok(None) };
    let is_only_pool = is_only_new_pool && catalog.daemon_sets_by_driver[driver].is_empty();
    let is_plain = is_only_pool && pool.kernel.is_none() && pool.rhcos.is_none();
    let name = match description.plain_name() {
        Some(plain) if is_plain && store.daemon_set(plain).is_none() => plain.into(),
        _ => description.daemon_set_name(pool),
    };
    let mut bundle = description.bundle(&name, pool, &store.site, None).map_err(|error| hold_of(&error))?;
    if let Some(trial) = trial::for_new_pool(facts, driver, pool, &bundle.daemon_set) {
        bundle = bundle.on_trial(trial);
    }
    let marks = Marks::new(&catalog.drivers[driver], None, Some(&bundle.daemon_set), store);
    let mut write = objects::create_daemon_set(bundle);
    if let (Some(marks), Some(Write::PutDaemonSet(daemon_set))) = (marks, &mut write) {
        marks.put_on(daemon_set);
    }
    Ok(write)
}

/// A DaemonSet of NVIDIA's operator or an earlier release keeps its old selector until just its nodes have had
/// the pool label for so long that the DaemonSet controller must have seen it. Returns the record to store next:
/// first the time since when they have, then none of the old selector. Also returns when that is due.
fn next_takeover_step(
    daemon_set: &DriverDaemonSet,
    driver: &Driver,
    has_unlabelled_node: bool,
    now: Timestamp,
) -> (Option<Record>, Option<Timestamp>) {
    let is_labelled = !daemon_set.is_changing() && !has_unlabelled_node;
    let is_done = daemon_set.record.inherited.is_empty() && daemon_set.record.ignores_deploy_label;
    if is_done || !is_labelled || driver.description.is_none() {
        return (None, None);
    }
    let mut record = daemon_set.record.clone();
    let narrow_at = record.labelled_since.get_or_insert(now.as_second()).saturating_add(CACHE_GRACE_SECONDS);
    if now.as_second() >= narrow_at {
        record.inherited.clear();
        record.ignores_deploy_label = true;
        record.labelled_since = None;
    }
    let wake_at = Timestamp::from_second(narrow_at).ok().filter(|at| now < *at);
    ((record != daemon_set.record).then_some(record), wake_at)
}
