//! What the steps of one assessment share.

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::{Node, NodePatch, Phase, Pod};
use gpu_driver_placement::has_gpu;
use gpu_driver_upgrade::{Need, Standing, Wait};

use super::result::{Assessment, OwnPodIndex};
use crate::config::Config;
use crate::drivers::catalog::Catalog;
use crate::drivers::driver::Driver;
use crate::drivers::index::DaemonSetIndex;
use crate::store::{NodeEntry, SLICES, Store};

pub(super) struct Assessor<'a> {
    pub(super) node: &'a Node,
    pub(super) entry: &'a NodeEntry,
    pub(super) config: &'a Config,
    pub(super) catalog: &'a Catalog,
    pub(super) store: &'a Store,
    /// The node's driver pods, the one most likely to be serving first.
    pub(super) driver_pods: Vec<(OwnPodIndex, &'a Pod)>,
    /// The DaemonSet that the node's pool label names or, before it has that label, that has a pod on it.
    pub(super) current: Option<DaemonSetIndex>,
    pub(super) found: Assessment,
    pub(super) patch: NodePatch,
}

impl<'a> Assessor<'a> {
    pub(super) fn new(
        node: &'a Node,
        entry: &'a NodeEntry,
        config: &'a Config,
        catalog: &'a Catalog,
        store: &'a Store,
    ) -> Self {
        let own_pods = entry.own_pods.iter().enumerate().map(|(index, pod)| (OwnPodIndex(index), pod));
        let mut driver_pods: Vec<_> = own_pods.filter(|(_, pod)| pod.is_driver()).collect();
        driver_pods.sort_by_key(|(_, pod)| (pod.terminating, pod.phase != Phase::Running, pod.unscheduled));
        let current = match node.labels.get(keys::POOL) {
            Some(label) => catalog.daemon_set_labelled(label),
            None => {
                let mut with_a_pod = driver_pods.iter().filter_map(|(_, pod)| catalog.daemon_set_of_pod(pod));
                with_a_pod.find(|index| catalog.daemon_sets[*index].driver.is_some())
            }
        };
        let mut standing = Standing::of(node);
        if store.outlines.rebooting.contains(&node.name) {
            standing.note_reboot_lock();
        }
        let may_have_slices = node.labels.contains(keys::deploy::DRA_DRIVER)
            || (node.allocatable_gpus == 0 && !node.labels.contains(keys::deploy::DEVICE_PLUGIN));
        let found = Assessment {
            standing,
            has_gpu: has_gpu(node),
            has_unknown_gpus: may_have_slices && store.forbidden.contains(SLICES),
            gpus: entry.gpus_offered(),
            has_passing_pod: driver_pods.len() < entry.own_pods.len(),
            ..Assessment::default()
        };
        Self { node, entry, config, catalog, store, driver_pods, current, found, patch: NodePatch::default() }
    }

    pub(super) fn finish(mut self) -> Assessment {
        self.read_version();
        let would_start = self.found.need() != Need::None && !self.found.standing.is_admitted();
        if let Some(unknown) = self.found.unknown_gpus().filter(|_| would_start) {
            self.hold(unknown.reason, unknown.detail);
        }
        Assessment { patch: (!self.patch.is_empty()).then(|| Box::new(self.patch)), ..self.found }
    }

    pub(super) fn owner(&self) -> Option<&'a Driver> {
        Some(&self.catalog.drivers[self.found.owner?])
    }

    pub(super) fn upgraded_by(&self) -> Option<&'a Driver> {
        Some(&self.catalog.drivers[self.found.upgraded_by?])
    }

    /// Whether the node has rebooted since it joined its pool.
    pub(super) fn has_rebooted(&self) -> bool {
        self.node.annotations.get(keys::POOL_BOOT_ID).is_some_and(|boot| boot != self.node.boot_id)
    }

    /// Keeps the node's driver pod from being removed. The first reason given is the one reported.
    pub(super) fn hold(&mut self, reason: Reason, detail: impl Into<String>) {
        self.found.hold.get_or_insert_with(|| Box::new(Wait::new(reason, detail)));
    }
}
