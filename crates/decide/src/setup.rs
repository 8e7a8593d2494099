//! What follows from the resources and the DaemonSets, before any node is looked at.

use std::collections::{BTreeMap, HashMap};

use gpu_driver_api::{ClusterPolicy, keys};
use gpu_driver_placement::{Gate, Grip, Owners, Pool, Split, active_policy, has_gpu, host_root};
use gpu_driver_upgrade::Hold;
use k8s_openapi::api::apps::v1::DaemonSet;

use crate::cluster::{Entry, Objects};
use crate::sets::LiveSet;
use crate::units::{Unit, hold_of};
use crate::{Write, companions};

#[derive(Clone, Debug)]
pub(crate) struct Setup {
    pub(crate) gate: Gate,
    pub(crate) host_root: String,
    /// The ClusterPolicy in force.
    pub(crate) policy: Option<ClusterPolicy>,
    pub(crate) has_gpu_cluster: bool,
    pub(crate) units: Vec<Unit>,
    pub(crate) owners: Owners,
    pub(crate) sets: Vec<LiveSet>,
    pub(crate) companion_writes: Vec<Write>,
    /// Some DaemonSet still takes nodes that have no pool label.
    pub(crate) takes_unlabelled_nodes: bool,
    set_by_label: HashMap<String, usize>,
    set_by_uid: HashMap<String, usize>,
    /// The DaemonSets of each unit.
    pub(crate) sets_of: Vec<Vec<usize>>,
}

pub(crate) fn runs_cri_o(entries: &BTreeMap<String, Entry>) -> bool {
    let runs = |runtime| {
        let mut nodes = entries.values().filter_map(|entry| entry.node.as_ref());
        nodes.any(|node| node.runtime.starts_with(runtime) && has_gpu(node))
    };
    !runs("containerd") && runs("cri-o")
}

pub(crate) fn takes_unlabelled_nodes(sets: &[LiveSet]) -> bool {
    sets.iter().any(|set| set.unit.is_some() && !(set.record.inherited.is_empty() && set.record.is_adopted()))
}

impl Setup {
    pub(crate) fn new(objects: &mut Objects, entries: &BTreeMap<String, Entry>) -> Self {
        objects.site.cri_o = runs_cri_o(entries);
        let objects = &*objects;

        let policy = active_policy(objects.policies.values().map(|policy| &policy.object));
        let cluster = objects
            .gpu_clusters
            .values()
            .map(|cluster| &cluster.object)
            .find(|cluster| cluster.metadata.deletion_timestamp.is_none());
        let (gate, root) = (Gate::new(policy, cluster), host_root(policy, cluster));
        let mut units: Vec<_> = objects
            .drivers
            .values()
            .map(|driver| Unit::of_nvidia_driver(driver, gate, root, objects))
            .collect();
        for resource in objects.policies.values() {
            let in_force = policy.is_some_and(|policy| policy.metadata.name == resource.meta().name);
            units.extend(Unit::of_policy(resource, in_force, root, &objects.site));
        }

        let mut sets: Vec<_> =
            objects.sets.values().map(|set| LiveSet::new(&set.0, &units, objects, entries)).collect();
        let companion_writes = companions::reconcile(&units, &mut sets, objects);
        let sets_of: Vec<Vec<_>> = (0..units.len())
            .map(|unit| (0..sets.len()).filter(|set| sets[*set].unit == Some(unit)).collect())
            .collect();
        let claimants = units.iter().zip(&sets_of).map(|(unit, sets)| {
            let mut claim = unit.claim.clone();
            // A faulty driver that has never run anything has nothing to give a node.
            if sets.is_empty() && claim.grip != Grip::Active {
                claim.grip = Grip::Retired;
            }
            claim
        });
        Self {
            gate,
            host_root: root.into(),
            policy: policy.cloned(),
            has_gpu_cluster: cluster.is_some(),
            owners: Owners::new(claimants.collect()),
            takes_unlabelled_nodes: takes_unlabelled_nodes(&sets),
            set_by_label: sets
                .iter()
                .enumerate()
                .filter(|(_, set)| set.unit.is_some())
                .map(|(index, set)| (set.label.clone(), index))
                .collect(),
            set_by_uid: sets.iter().enumerate().map(|(index, set)| (set.uid.clone(), index)).collect(),
            units,
            sets,
            sets_of,
            companion_writes,
        }
    }

    pub(crate) fn set_labelled(&self, label: &str) -> Option<usize> {
        self.set_by_label.get(label).copied()
    }

    pub(crate) fn set_of(&self, pod: &gpu_driver_model::Pod) -> Option<usize> {
        self.set_by_uid.get(&pod.driver.as_ref()?.owner_uid).copied()
    }

    pub(crate) fn set_for(&self, unit: usize, pool: &Pool) -> Option<usize> {
        self.sets_of[unit]
            .iter()
            .copied()
            .find(|set| self.sets[*set].record.pool == *pool && !self.sets[*set].deleting)
    }

    pub(crate) fn unit_named(&self, node: &gpu_driver_model::Node) -> Option<usize> {
        let name = node.labels.get(keys::OWNER)?;
        self.units.iter().position(|unit| unit.owner_label() == Some(name))
    }

    /// What divides a unit's nodes: what its spec says or, while that is unusable, what its DaemonSets show.
    pub(crate) fn split(&self, unit: usize, objects: &Objects) -> Split {
        let pools = || self.sets_of[unit].iter().map(|set| &self.sets[*set].record.pool);
        match &self.units[unit].driver {
            Some(driver) => driver.recipe.split(&objects.site),
            None if pools().any(|pool| pool.kernel.is_some()) => Split::Kernel,
            None if pools().any(|pool| pool.rhcos.is_some()) => Split::Rhcos,
            None => Split::Os,
        }
    }

    /// The DaemonSet for a pool that has none. `alone` if its unit needs no other.
    pub(crate) fn create(
        &self,
        unit: usize,
        pool: &Pool,
        alone: bool,
        objects: &Objects,
    ) -> Option<Result<DaemonSet, Hold>> {
        let driver = self.units[unit].driver.as_ref()?;
        let is_plain =
            alone && self.sets_of[unit].is_empty() && pool.kernel.is_none() && pool.rhcos.is_none();
        let plain = driver.plain_name().filter(|name| is_plain && !objects.sets.contains_key(*name));
        let name = plain.map_or_else(|| driver.daemon_set_name(pool), Into::into);
        driver
            .render_as(&name, pool, &objects.site, None)
            .map(|rendered| rendered.write)
            .map_err(|error| hold_of(&error))
            .transpose()
    }
}
