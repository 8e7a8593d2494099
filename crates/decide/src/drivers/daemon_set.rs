//! A driver DaemonSet that exists: whose it is, and whether it is as it should be.

use gpu_driver_api::keys;
use gpu_driver_model::{Pod, Scheduling, pod_spec};
use gpu_driver_placement::{Grip, Pool, Split, is_observed};
use gpu_driver_render::{
    Bundle, Currency, Live, Offers, PrePull, Record, adopt, companions, fingerprint_of, pool_label,
};
use gpu_driver_upgrade::Wait;
use k8s_openapi::api::apps::v1::DaemonSet;

use super::driver::{Driver, hold_of};
use super::index::{DriverIndex, PerDriver};
use super::memory::Memory;
use super::ownership::{Marks, owner};
use crate::objects::Reconciler;
use crate::store::Store;

#[derive(Clone, Debug)]
pub(crate) struct DriverDaemonSet {
    pub(crate) name: String,
    pub(crate) uid: String,
    /// The value of the pool label on its nodes.
    pub(crate) pool_label: String,
    /// `None` if none of our resources owns it.
    pub(crate) driver: Option<DriverIndex>,
    /// What the operator remembers in its annotation, such as the pool that it serves.
    pub(crate) record: Record,
    pub(super) memory: Memory,
    /// The owners and annotations that it should have. `None` leaves them as they are.
    pub(super) marks: Option<Marks>,
    pub(crate) image: String,
    pub(crate) service_account: Option<String>,
    /// Tells whether a pod is up to date with its template.
    pub(crate) currency: Currency,
    pub(crate) scheduling: Scheduling,
    pub(super) pre_pull_id: String,
    /// The same for the proven driver, during a trial.
    pub(super) proven_pre_pull_id: Option<String>,
    /// Whether it has builders.
    pub(super) shares_builds: bool,
    /// The ConfigMap that lists what they serve.
    pub(super) offers_name: String,
    /// The fingerprint of its template. Empty if NVIDIA's operator wrote that.
    pub(super) workload: String,
    /// What it must be replaced with, if it is not as it should be.
    pub(crate) replacement: Option<Box<DaemonSet>>,
    /// Whether that replacement will make its pods outdated.
    pub(crate) replacement_outdates_pods: bool,
    /// Why it cannot be rendered, though other pools of its driver may be.
    pub(crate) fault: Option<Wait>,
    /// Whether the DaemonSet controller has seen its current spec.
    pub(crate) is_observed: bool,
    pub(crate) is_deleting: bool,
    /// A companion that its pods need has yet to be created.
    pub(crate) lacks_companion: bool,
}

impl DriverDaemonSet {
    /// Reads `live`, and gives its bundle to `reconciler`.
    pub(super) fn new(
        live: &DaemonSet,
        drivers: &PerDriver<Driver>,
        store: &Store,
        reconciler: &mut Reconciler,
    ) -> Self {
        let name = live.metadata.name.clone().unwrap_or_default();
        let uid = live.metadata.uid.clone().unwrap_or_default();
        let mut record = Record::of(live);
        if !record.is_adopted() && record.pool.os_tag.is_empty() {
            record.pool.os_tag = os_tag_served(live, &uid, store);
        }
        let driver = owner(live, drivers, store);
        let mut daemon_set = Self {
            // A resource skips dry runs where the operator may make no pod.
            shares_builds: Offers(live).is_read() && driver.is_some_and(|it| !drivers[it].skips_dry_run),
            offers_name: Offers::name(&name),
            pool_label: pool_label(&name),
            driver,
            image: image(live).into(),
            service_account: pod_spec(live).and_then(|spec| spec.service_account_name.clone()),
            currency: Currency::of(Live::new(live, &record, &store.inherited_revisions(&uid))),
            scheduling: Scheduling::from(live),
            pre_pull_id: PrePull(live).id(),
            proven_pre_pull_id: record.trial.as_deref().map(|trial| PrePull(live).proven_id(trial)),
            workload: fingerprint_of(live).unwrap_or_default().into(),
            memory: Memory::of(live),
            marks: None,
            replacement: None,
            replacement_outdates_pods: false,
            fault: None,
            is_observed: is_observed(live),
            is_deleting: live.metadata.deletion_timestamp.is_some(),
            lacks_companion: false,
            name,
            uid,
            record,
        };
        if let Some(owner) = daemon_set.driver.filter(|_| !daemon_set.is_deleting) {
            daemon_set.reconcile(live, &drivers[owner], drivers, store, reconciler);
        }
        daemon_set
    }

    fn reconcile(
        &mut self,
        live: &DaemonSet,
        driver: &Driver,
        drivers: &PerDriver<Driver>,
        store: &Store,
        reconciler: &mut Reconciler,
    ) {
        let bundle = self.bundle(&self.record, driver, store);
        let rendered = bundle.as_ref().ok().and_then(Option::as_ref).map(|bundle| &bundle.daemon_set);
        self.marks = Marks::new(driver, Some(live), rendered, store);
        match bundle {
            Ok(Some(bundle)) => self.replacement = reconciler.add(bundle),
            unrendered => {
                // Its pods keep running, and need their ServiceAccount.
                let served = driver.description.as_ref().map(|description| (description, &self.record.pool));
                reconciler.add_companions(companions(served, &store.site));
                self.fault = unrendered.err();
                if self.fault.is_none() && nodes_may_leave(driver, drivers) {
                    self.replacement = adopt(live, &self.record, driver.kind, &driver.id.name).map(Box::new);
                }
            }
        }
        self.replacement_outdates_pods = self.replacement.as_deref().is_some_and(|replacement| {
            let changes_workload =
                fingerprint_of(live).is_some_and(|now| fingerprint_of(replacement) != Some(now));
            changes_workload || image(replacement) != image(live)
        });
    }

    /// What it should be, with `record` on it. `None` if its driver has no description, or no longer has
    /// such a pool.
    pub(super) fn bundle(
        &self,
        record: &Record,
        driver: &Driver,
        store: &Store,
    ) -> Result<Option<Bundle>, Wait> {
        let (Some(description), Some(live)) = (&driver.description, store.daemon_set(&self.name)) else {
            return Ok(None);
        };
        let os_is_unknown = record.pool.os_tag.is_empty() && !description.recipe.suits_any_os();
        let splits_by_kernel = description.recipe.split(&store.site) == Split::Kernel;
        if os_is_unknown || record.pool.kernel.is_some() != splits_by_kernel {
            return Ok(None);
        }
        let revisions = store.inherited_revisions(&self.uid);
        let live = Live::new(live, record, &revisions);
        let bundle = description.bundle(&self.name, &record.pool, &store.site, Some(live));
        bundle.map(Some).map_err(|error| hold_of(&error))
    }

    /// Whether a pre-pull pod is for its present template.
    pub(super) fn is_prepared_by(&self, pod: &Pod) -> bool {
        pod.labels.get(keys::PRE_PULL) == Some(&self.pre_pull_id)
    }

    /// Whether its template is about to change, or the DaemonSet controller has yet to see that it has.
    pub(crate) fn is_changing(&self) -> bool {
        self.replacement.is_some() || !self.is_observed
    }

    /// Whether its controller makes pods of the proven driver, and only the operator those of the new one.
    pub(super) fn is_on_trial(&self) -> bool {
        self.record.trial.as_ref().is_some_and(|trial| trial.is_enforced)
    }

    /// Whether a change of a node's pool label now moves its pod.
    pub(super) fn follows_labels(&self) -> bool {
        self.record.is_adopted() && self.is_observed && !self.is_deleting
    }

    /// Whether it still has the selector that NVIDIA's operator gave it, which needs no pool label.
    pub(super) fn takes_unlabelled_nodes(&self) -> bool {
        self.driver.is_some() && !(self.record.is_adopted() && self.record.inherited.is_empty())
    }
}

/// Whether a DaemonSet that is not rendered must still be made to follow our labels, so that its nodes
/// can move out one by one. Behind a closed gate, that is only so if a ClusterPolicy's driver wants them.
fn nodes_may_leave(driver: &Driver, drivers: &PerDriver<Driver>) -> bool {
    let policy_runs_driver =
        || drivers.iter().any(|other| other.kind.is_policy() && other.claimant.grip == Grip::Active);
    driver.description.is_some()
        || driver.is_retired()
        || (driver.claimant.grip == Grip::Dormant && policy_runs_driver())
}

fn image(daemon_set: &DaemonSet) -> &str {
    pod_spec(daemon_set).and_then(|spec| spec.containers.first()?.image.as_deref()).unwrap_or_default()
}

/// A ClusterPolicy's DaemonSet from NVIDIA's operator names no OS. Its image was built for that of one
/// of its nodes or, if it has none, for the one at the end of the image's tag.
fn os_tag_served(live: &DaemonSet, uid: &str, store: &Store) -> String {
    let pools = store.nodes.with_driver_pod_of(uid).filter_map(|node| Pool::of(node, Split::Os));
    let os_tags: Vec<_> = pools.map(|pool| pool.os_tag).filter(|tag| !tag.is_empty()).collect();

    let image = image(live);
    let of_a_node = os_tags.iter().find(|tag| image.ends_with(&format!("-{tag}"))).or(os_tags.first());
    let of_the_image = image.rsplit_once(':').and_then(|(_, tag)| Some(tag.rsplit_once('-')?.1));
    of_a_node.map(String::as_str).or(of_the_image).unwrap_or_default().into()
}
