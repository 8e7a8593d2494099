//! The driver and the DaemonSet that a node belongs to.

use gpu_driver_api::{Reason, Workload};
use gpu_driver_model::Scheduling;
use gpu_driver_placement::{Pool, Split, workload};

use super::assessor::Assessor;
use super::result::Destination;
use crate::drivers::index::{DaemonSetIndex, DriverIndex};

impl Assessor<'_> {
    pub(super) fn choose_owner(&mut self) {
        if !self.found.has_gpu {
            return;
        }
        let (node, catalog) = (self.node, self.catalog);
        let present = catalog.driver_of(self.current).or_else(|| catalog.driver_labelled_on(node));
        let workload = workload(node, self.config.policy.as_ref()).unwrap_or(Workload::Container);
        let choice = catalog.owners.choose(node, workload, present.map(usize::from));
        self.found.owner = choice.owner.map(DriverIndex::from);
        self.found.contested_by = choice.contested.into_iter().map(DriverIndex::from).collect();
    }

    pub(super) fn choose_destination(&mut self) {
        let Some(owner) = self.found.owner else { return };
        let driver = &self.catalog.drivers[owner];
        let split = self.catalog.split(owner, &self.store.site);
        let suits_any_os = || driver.description.as_ref().is_none_or(|it| it.recipe.suits_any_os());
        let pool = Pool::of(self.node, split).filter(|pool| !pool.os_tag.is_empty() || suits_any_os());

        let kept = self.current.filter(|current| self.may_stay_in(*current, owner, pool.as_ref(), split));
        let existing = kept.or_else(|| self.catalog.daemon_set_for_pool(owner, pool.as_ref()?));
        match (existing, pool) {
            (Some(index), _) => self.found.destination = Destination::DaemonSet(index),
            (None, Some(pool)) if driver.description.is_some() => {
                self.found.destination = Destination::NewPool(Box::new(pool));
            }
            (None, Some(_)) => {
                let detail = format!("driver {} has no DaemonSet for this node", driver.id);
                self.hold(Reason::DriverUnavailable, detail);
            }
            (None, None) => {
                let os = &self.node.os_image;
                let detail =
                    format!("the node has no discovery labels, and its kubelet reports the OS {os:?}");
                self.hold(Reason::UnknownOs, detail);
            }
        }
    }

    /// A node stays in its owner's DaemonSet unless it is known to belong in another `pool`.
    fn may_stay_in(
        &self,
        index: DaemonSetIndex,
        owner: DriverIndex,
        pool: Option<&Pool>,
        split: Split,
    ) -> bool {
        let daemon_set = &self.catalog.daemon_sets[index];
        let served = &daemon_set.record.pool;
        if daemon_set.driver != Some(owner) || daemon_set.is_deleting {
            return false;
        }
        if pool == Some(served) || self.catalog.drivers[owner].description.is_none() {
            return true;
        }
        // While the discovery labels are away, what the kubelet reports counts only after a reboot.
        let kubelet_tells =
            self.has_rebooted() && served.rhcos.is_none() && pool.is_some_and(|pool| !pool.os_tag.is_empty());
        let pool_is_unknown = !served.is_discovered_on(self.node) && !kubelet_tells;
        pool_is_unknown && served.kernel.is_some() == (split == Split::Kernel)
    }

    /// Holds the node back if the DaemonSet that it belongs in could not give it a new pod.
    pub(super) fn hold_unless_destination_can_serve(&mut self) {
        let Some(index) = self.found.due_daemon_set() else { return };
        let destination = &self.catalog.daemon_sets[index];
        // Kubernetes' own taints mark conditions of the node, which have their own reasons.
        let taint = destination.scheduling.untolerated(self.node);
        let taint = taint.filter(|taint| !taint.key.starts_with("node.kubernetes.io/"));
        if let Some(fault) = &destination.fault {
            self.hold(fault.reason, &*fault.detail);
        } else if self.node.is_being_removed() {
            self.hold(Reason::NodeBeingRemoved, "");
        } else if let Some(taint) = taint {
            let detail = format!("the driver pod does not tolerate the taint {}", Scheduling::show(taint));
            self.hold(Reason::UntoleratedTaint, detail);
        }
    }
}
