//! Each node's share in the totals of the cluster, of drivers and of DaemonSets.

use gpu_driver_api::{UpgradeState, keys};
use gpu_driver_placement::{Pool, has_discovery_labels};
use gpu_driver_upgrade::{LastUpgrade, Need};

use super::assessment::AssessedNode;
use super::builder_pods::{self, Class, Fitness};
use super::catalog::Catalog;
use super::index::{DaemonSetIndex, DriverIndex};
use crate::store::{NodeName, id_of};
use crate::totals::{Share, Totals};

#[derive(Clone, Debug, Default)]
pub(crate) struct Counts {
    pub(crate) cluster: Totals<(), InCluster>,
    pub(crate) drivers: Totals<DriverIndex, OfDriver>,
    pub(crate) daemon_sets: Totals<DaemonSetIndex, InPool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum InCluster {
    HasGpu,
    HasDiscoveryLabels,
    /// It needs labels, a repair or a clean-up, whatever the state machine does.
    NeedsUpkeep,
    /// It has lost its last driver, and is still out of service.
    BeingReleased,
    /// One of its pods has the claim, or belongs to the Job, with this [`id_of`].
    Uses(u64),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum OfDriver {
    /// It falls under the driver's upgrade policy.
    Governed,
    /// That, or someone else's driver keeps this one off it.
    Reported,
    Desired,
    Ready,
    Updated,
    /// Other drivers select it too.
    Contested,
    /// It has the condition of a sick GPU.
    Unhealthy,
    GpusInService,
    /// As many as it had when its upgrade began.
    GpusOutOfService,
    /// It belongs in a pool that has no DaemonSet.
    NewPool(Box<Pool>),
    State(UpgradeState),
    Version(Box<str>),
    /// These three are what the rollout with this [`id_of`] has cost there.
    Upgraded(u64),
    Evictions(u64),
    SecondsOut(u64),
    /// And these are the phases of that time.
    SecondsEmptying(u64),
    SecondsStartingDriver(u64),
    SecondsValidating(u64),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum InPool {
    /// It is in the DaemonSet, or on the way to it.
    InUse,
    /// It should run its pod.
    Due,
    Missing,
    /// It has no pod, because of a taint.
    KeptOff,
    Misplaced,
    Outdated,
    Unready,
    /// It has yet to get the pool label, or to lose it.
    Unlabelled,
    /// It is in service, with a ready pod of the present template.
    Works,
    /// Its first driver cannot be pulled, or crashes.
    Hopeless,
    /// It is to get a pod, in place of the one that it has or lacks.
    IsOwedPod,
    LacksOwedPod,
    /// It is owed one, and a device plugin offers this many GPUs on it.
    OwedWithGpus(u32),
    /// It is in service, with a ready pod of the remembered template at this position, or of an unknown one.
    HealthyOn(Option<usize>),
    HasBuilder,
    /// It could become the builder of its class.
    CanBuild(Class, Fitness),
}

impl Counts {
    /// `None` for a node that is gone.
    pub(crate) fn set(&mut self, name: &NodeName, assessed: Option<AssessedNode>, catalog: &Catalog) {
        self.cluster.set(name, assessed.map(in_cluster).unwrap_or_default());
        self.drivers.set(name, assessed.map(|it| of_drivers(it, catalog)).unwrap_or_default());
        self.daemon_sets.set(name, assessed.map(|it| in_pools(it, catalog)).unwrap_or_default());
    }

    pub(crate) fn new_pools(&self, driver: DriverIndex) -> impl Iterator<Item = &Pool> {
        let all = self.drivers.of(driver);
        all.filter_map(|(what, _)| if let OfDriver::NewPool(pool) = what { Some(&**pool) } else { None })
    }

    /// How many of a driver's nodes run each version.
    pub(crate) fn versions(&self, driver: DriverIndex) -> impl Iterator<Item = (&str, usize)> {
        self.drivers.of(driver).filter_map(|(what, sum)| {
            if let OfDriver::Version(version) = what { Some((&**version, sum.amount)) } else { None }
        })
    }
}

fn in_cluster(AssessedNode { node, entry, assessment }: AssessedNode) -> Share<(), InCluster> {
    let mut share = Share::default();
    share.count((), InCluster::HasGpu, assessment.has_gpu);
    share.count((), InCluster::HasDiscoveryLabels, has_discovery_labels(node));
    let needs_upkeep = assessment.patch.is_some()
        || assessment.is_abandoned
        || assessment.has_passing_pod
        || assessment.joining.as_ref().is_some_and(|joining| joining.test.is_some())
        || assessment.trial_chore.is_some();
    share.list((), InCluster::NeedsUpkeep, needs_upkeep);
    let is_released = assessment.governed_by().is_none() && assessment.standing.is_admitted();
    share.list((), InCluster::BeingReleased, needs_upkeep && is_released);
    for pod in &entry.pods {
        for name in pod.claims.iter().map(String::as_str).chain(pod.batch_job().map(|(job, _)| job)) {
            share.list((), InCluster::Uses(id_of((&*pod.namespace, name))), true);
        }
    }
    share
}

fn of_drivers(assessed: AssessedNode, catalog: &Catalog) -> Share<DriverIndex, OfDriver> {
    let (assessment, mut share) = (assessed.assessment, Share::default());
    for &driver in &assessment.contested_by {
        share.list(driver, OfDriver::Contested, true);
    }
    if let Some(owner) = assessment.owner {
        if let Some(pool) = assessment.destination.new_pool() {
            share.count(owner, OfDriver::NewPool(Box::new(pool.clone())), true);
        }
        share.count(owner, OfDriver::Desired, assessment.is_due_pod);
        if let Some(index) = assessment.due_daemon_set().filter(|_| assessment.is_in_place()) {
            share.count(owner, OfDriver::Ready, assessment.is_ready());
            share.count(owner, OfDriver::Updated, is_current(assessed, index, catalog));
        }
    }
    if let Some(driver) = assessment.upgraded_by {
        share.count(driver, OfDriver::Governed, true);
        if assessment.standing.is_admitted() {
            let gpus = assessment.standing.gpus_before().unwrap_or(assessment.gpus);
            share.add(driver, OfDriver::GpusOutOfService, gpus);
        } else {
            share.add(driver, OfDriver::GpusInService, assessment.gpus);
        }
    }
    if let Some(driver) = assessment.reported_by() {
        add_reported(assessed, driver, &mut share);
    }
    share
}

fn add_reported(assessed: AssessedNode, driver: DriverIndex, share: &mut Share<DriverIndex, OfDriver>) {
    let assessment = assessed.assessment;
    share.count(driver, OfDriver::Reported, assessment.caretaker.is_none());
    share.list(driver, OfDriver::Unhealthy, assessed.node.sickness.as_ref().is_some_and(|it| it.is_certain));
    share.count(driver, OfDriver::Version(assessment.version.clone()), !assessment.version.is_empty());
    if let Some(state) = assessment.standing.state() {
        // The label of a node that has joined the queue may not have been written yet.
        let is_queued = state == UpgradeState::Done && assessment.need() != Need::None;
        share.count(driver, OfDriver::State(if is_queued { UpgradeState::Required } else { state }), true);
    }
    if let Some(last) = LastUpgrade::of(assessed.node, keys::LAST_UPGRADE) {
        let rollout = id_of(&*last.rollout);
        share.count(driver, OfDriver::Upgraded(rollout), last.upgraded);
        share.add(driver, OfDriver::Evictions(rollout), last.evictions);
        share.add(driver, OfDriver::SecondsOut(rollout), last.seconds);
        share.add(driver, OfDriver::SecondsEmptying(rollout), last.emptying);
        share.add(driver, OfDriver::SecondsStartingDriver(rollout), last.starting_driver);
        share.add(driver, OfDriver::SecondsValidating(rollout), last.validating);
    }
}

fn is_current(assessed: AssessedNode, index: DaemonSetIndex, catalog: &Catalog) -> bool {
    assessed.assessment.need() == Need::None && !catalog.daemon_sets[index].replacement_outdates_pods
}

fn in_pools(assessed: AssessedNode, catalog: &Catalog) -> Share<DaemonSetIndex, InPool> {
    let (AssessedNode { node, assessment, .. }, mut share) = (assessed, Share::default());
    let (pod, destination) = (assessed.driver_pod(), assessment.destination.daemon_set());
    if let Some(source) = assessment.source {
        share.count(source, InPool::InUse, destination != Some(source));
        share.count(source, InPool::Misplaced, assessment.due_daemon_set() != Some(source) && pod.is_some());
        share.count(
            source,
            InPool::Unlabelled,
            assessment.patch.iter().any(|it| it.changes_label(keys::POOL)),
        );
    }
    if let Some(destination) = destination {
        share.count(destination, InPool::InUse, true);
    }
    if let Some(index) = assessment.owing_daemon_set() {
        share.count(index, InPool::IsOwedPod, true);
        share.count(index, InPool::OwedWithGpus(node.allocatable_gpus), node.allocatable_gpus > 0);
        share.count(index, InPool::LacksOwedPod, pod.is_none());
    }
    let is_in_service = !assessment.standing.is_admitted() && !node.not_ready;
    if let Some(pod) = pod.filter(|pod| pod.ready && !pod.terminating && is_in_service)
        && let Some(index) = catalog.daemon_set_of_pod(pod)
        && catalog.driver_of(Some(index)) == assessment.upgraded_by
    {
        let template =
            pod.driver.as_deref().and_then(|pod| catalog.daemon_sets[index].memory.template_of(pod));
        share.count(index, InPool::HealthyOn(template), true);
    }

    let Some(index) = assessment.due_daemon_set() else { return share };
    share.count(index, InPool::Due, true);
    if catalog.daemon_sets[index].shares_builds {
        share.list(index, InPool::HasBuilder, builder_pods::pods(assessed).next().is_some());
        if let Some(fitness) = builder_pods::fitness(assessed, &catalog.daemon_sets[index]) {
            share.list(index, InPool::CanBuild(builder_pods::class_of(node), fitness), true);
        }
    }
    if assessment.is_in_place() {
        let is_ready = assessment.is_ready();
        let cannot_start = pod.and_then(|pod| pod.driver.as_deref());
        let cannot_start = cannot_start.is_some_and(|it| it.pull_failed || it.is_crash_looping());
        share.count(index, InPool::Works, is_ready && assessment.need() == Need::None && is_in_service);
        share.count(
            index,
            InPool::Hopeless,
            cannot_start && !is_ready && assessment.standing.state().is_none(),
        );
        share.count(index, InPool::Outdated, !is_current(assessed, index, catalog));
        share.count(index, InPool::Unready, !is_ready);
    } else {
        let is_kept_off = catalog.daemon_sets[index].scheduling.untolerated(node).is_some();
        share.list(index, InPool::KeptOff, is_kept_off);
        share.count(index, InPool::Missing, !is_kept_off);
    }
    share
}
