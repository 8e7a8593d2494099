//! A copy of the cluster that the operator's decision code can be asked about.

use std::collections::BTreeSet;

use gpu_driver_api::Status;
use gpu_driver_decide::{Input, ResourceId, ResourceKind, Site};
use gpu_driver_sim::{Objects, Sim};

use crate::drivers::Driver;

/// The cluster at one moment. Changing it changes nothing outside.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub(crate) cluster: Sim,
    /// The plurals of the kinds that the user may not list.
    pub(crate) hidden: BTreeSet<String>,
    /// The operator's settings could not be read, and were taken from its DaemonSets.
    pub(crate) site_guessed: bool,
    /// What else could not be read, and what follows from that.
    pub(crate) notes: Vec<String>,
}

impl Snapshot {
    /// An empty cluster.
    pub fn new(site: Site) -> Self {
        Self { cluster: Sim::new(site), hidden: BTreeSet::new(), site_guessed: false, notes: Vec::new() }
    }

    /// Takes in what a watch has seen.
    pub fn apply(&mut self, input: Input) {
        self.cluster.apply(input);
    }

    pub(crate) fn objects(&self) -> &Objects {
        self.cluster.objects()
    }

    pub(crate) fn hides(&self, plural: &str) -> bool {
        self.hidden.contains(plural)
    }

    /// The status of each resource that can have components.
    pub(crate) fn stacks(&self) -> impl Iterator<Item = (ResourceId, &Status)> {
        let Objects { policies, gpu_clusters, .. } = self.objects();
        let policies = policies.iter().map(|(name, it)| (ResourceKind::ClusterPolicy, name, &it.status));
        let clusters = gpu_clusters.iter().map(|(name, it)| (ResourceKind::GpuCluster, name, &it.status));
        let all = policies.chain(clusters);
        all.filter_map(|(kind, name, status)| {
            Some((ResourceId { kind, name: name.clone() }, status.as_ref()?))
        })
    }

    pub(crate) fn drivers(&self) -> impl Iterator<Item = Driver> {
        let Objects { drivers, policies, .. } = self.objects();
        let own = drivers.values().map(|it| Driver::of_nvidia_driver(it, policies.values()));
        own.chain(policies.values().map(Driver::from))
    }

    pub(crate) fn driver(&self, id: &ResourceId) -> Option<Driver> {
        self.drivers().find(|driver| driver.id == *id)
    }
}
