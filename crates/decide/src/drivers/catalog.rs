//! All drivers and their DaemonSets: what follows from the resources, before any node is looked at.

use std::collections::{BTreeSet, HashMap};

use gpu_driver_api::{NvidiaDriver, keys};
use gpu_driver_model::{Node, Pod};
use gpu_driver_placement::{Claimant, Grip, Owners, Pool, Split};
use gpu_driver_render::{Companion, Kind, Site, companions};

use super::daemon_set::DriverDaemonSet;
use super::driver::Driver;
use super::index::{DaemonSetIndex, DriverIndex, PerDaemonSet, PerDriver};
use super::memory::with_rollout;
use crate::config::Config;
use crate::decision::Write;
use crate::objects::{Owner, Reconciler};
use crate::store::{Resource, ResourceKind, Store};

#[derive(Clone, Debug)]
pub(crate) struct Catalog {
    pub(crate) drivers: PerDriver<Driver>,
    pub(crate) daemon_sets: PerDaemonSet<DriverDaemonSet>,
    pub(crate) daemon_sets_by_driver: PerDriver<Vec<DaemonSetIndex>>,
    /// The DaemonSets that none of our resources owns.
    pub(super) unowned: Vec<DaemonSetIndex>,
    /// The driver of the ClusterPolicy in force, whether or not that runs one.
    pub(crate) policy_driver: Option<DriverIndex>,
    /// Chooses a node's driver.
    pub(super) owners: Owners,
    /// For the companions of all drivers.
    pub(super) object_writes: Vec<Write>,
    /// Some DaemonSet would still put its pod on a node that has no pool label.
    pub(super) takes_unlabelled_nodes: bool,
    /// What one resource names and others must know: startup taints, and the labels of `whileUpgrading`.
    pub(crate) startup_taints: BTreeSet<String>,
    labels_while_upgrading: BTreeSet<String>,
    by_pool_label: HashMap<String, DaemonSetIndex>,
    by_uid: HashMap<String, DaemonSetIndex>,
}

/// What one driver's edit must leave unchanged, or it concerns the other drivers too.
#[derive(PartialEq)]
struct SharedPart {
    uid: String,
    kind: Kind,
    claimant: Claimant,
    companions: Option<Vec<Companion>>,
    takes_unlabelled_nodes: bool,
}

fn read_nvidia_driver(resource: &Resource<NvidiaDriver>, config: &Config, store: &Store) -> Driver {
    Driver::of_nvidia_driver(&with_rollout(ResourceKind::NvidiaDriver, resource, store), config, store)
}

impl Catalog {
    pub(crate) fn new(config: &Config, store: &Store) -> Self {
        let own = store.nvidia_drivers.values().map(|it| read_nvidia_driver(it, config, store));
        let policies = store.policies.values().map(|it| with_rollout(ResourceKind::ClusterPolicy, it, store));
        let of_policies = policies.flat_map(|it| Driver::of_policy(&it, config, store));
        let drivers: PerDriver<_> = own.chain(of_policies).collect();

        let mut reconciler = Reconciler::new(store);
        let mut daemon_sets: PerDaemonSet<_> = store
            .daemon_sets()
            .map(|live| DriverDaemonSet::new(live, &drivers, store, &mut reconciler))
            .collect();
        let owners = drivers.iter().map(|it| Owner { uid: &it.uid, is_rendered: it.description.is_some() });
        let companions = reconciler.finish(&owners.collect::<Vec<_>>());

        let mut daemon_sets_by_driver: PerDriver<_> = drivers.iter().map(|_| Vec::new()).collect();
        let (mut by_pool_label, mut by_uid) = (HashMap::new(), HashMap::new());
        for (index, daemon_set) in daemon_sets.iter_mut_enumerated() {
            by_uid.insert(daemon_set.uid.clone(), index);
            if let Some(driver) = daemon_set.driver {
                daemon_set.lacks_companion = companions.incomplete.contains(&drivers[driver].uid);
                daemon_sets_by_driver[driver].push(index);
                by_pool_label.insert(daemon_set.pool_label.clone(), index);
            }
        }
        let claimants = drivers.iter().zip(&daemon_sets_by_driver).map(|(driver, daemon_sets)| {
            let mut claimant = driver.claimant.clone();
            // A faulty driver that has never run anything has nothing to give a node.
            if daemon_sets.is_empty() && claimant.grip != Grip::Active {
                claimant.grip = Grip::Retired;
            }
            claimant
        });
        let unowned = daemon_sets.iter_enumerated().filter(|(_, daemon_set)| daemon_set.driver.is_none());
        Self {
            unowned: unowned.map(|(index, _)| index).collect(),
            policy_driver: drivers
                .position(|it| it.kind == Kind::PolicyDriver && Some(&*it.id.name) == config.policy_name()),
            owners: Owners::new(claimants.collect()),
            takes_unlabelled_nodes: daemon_sets.iter().any(DriverDaemonSet::takes_unlabelled_nodes),
            object_writes: companions.writes,
            startup_taints: store.startup_taints(),
            labels_while_upgrading: store.labels_while_upgrading(),
            drivers,
            daemon_sets,
            daemon_sets_by_driver,
            by_pool_label,
            by_uid,
        }
    }

    /// Reads one NVIDIADriver and its DaemonSets again. Returns false if that is not enough, because the
    /// edit changes who owns which node or what drivers share; the catalog must then be made anew.
    pub(crate) fn refresh(&mut self, index: DriverIndex, config: &Config, store: &Store) -> bool {
        let before = self.shared_part(index, &store.site);
        let Some(resource) = store.nvidia_drivers.get(&self.drivers[index].id.name) else { return false };
        self.drivers[index] = read_nvidia_driver(resource, config, store);
        for &daemon_set in &self.daemon_sets_by_driver[index] {
            let old = &self.daemon_sets[daemon_set];
            let Some(live) = store.daemon_set(&old.name) else { return false };
            let new = DriverDaemonSet::new(live, &self.drivers, store, &mut Reconciler::new(store));
            if new.uid != old.uid || new.driver != old.driver || new.service_account != old.service_account {
                return false;
            }
            self.daemon_sets[daemon_set] = DriverDaemonSet { lacks_companion: old.lacks_companion, ..new };
        }
        self.shared_part(index, &store.site) == before
            && self.startup_taints == store.startup_taints()
            && self.labels_while_upgrading == store.labels_while_upgrading()
    }

    fn shared_part(&self, index: DriverIndex, site: &Site) -> SharedPart {
        let driver = &self.drivers[index];
        let pools = self.daemon_sets_of(index).filter(|it| !it.is_deleting).map(|it| &it.record.pool);
        SharedPart {
            uid: driver.uid.clone(),
            kind: driver.kind,
            claimant: driver.claimant.clone(),
            companions: driver.description.as_ref().map(|it| companions(pools.map(|pool| (it, pool)), site)),
            takes_unlabelled_nodes: self.daemon_sets.iter().any(DriverDaemonSet::takes_unlabelled_nodes),
        }
    }

    pub(crate) fn daemon_sets_of(&self, driver: DriverIndex) -> impl Iterator<Item = &DriverDaemonSet> {
        self.daemon_sets_by_driver[driver].iter().map(|index| &self.daemon_sets[*index])
    }

    /// The driver that a DaemonSet belongs to.
    pub(crate) fn driver_of(&self, daemon_set: Option<DaemonSetIndex>) -> Option<DriverIndex> {
        self.daemon_sets[daemon_set?].driver
    }

    /// The driver of the NVIDIADriver with this name.
    pub(crate) fn nvidia_driver(&self, name: &str) -> Option<DriverIndex> {
        self.drivers.position(|driver| driver.owner_label() == Some(name))
    }

    /// The driver that a node's owner label names.
    pub(super) fn driver_labelled_on(&self, node: &Node) -> Option<DriverIndex> {
        self.nvidia_driver(node.labels.get(keys::OWNER)?)
    }

    pub(crate) fn daemon_set_named(&self, name: &str) -> Option<DaemonSetIndex> {
        self.daemon_sets.position(|daemon_set| daemon_set.name == name)
    }

    /// The DaemonSet of ours whose nodes have this pool label.
    pub(super) fn daemon_set_labelled(&self, pool_label: &str) -> Option<DaemonSetIndex> {
        self.by_pool_label.get(pool_label).copied()
    }

    pub(super) fn daemon_set_of_pod(&self, pod: &Pod) -> Option<DaemonSetIndex> {
        self.by_uid.get(&pod.driver.as_ref()?.owner_uid).copied()
    }

    pub(super) fn daemon_set_for_pool(&self, driver: DriverIndex, pool: &Pool) -> Option<DaemonSetIndex> {
        self.daemon_sets_by_driver[driver].iter().copied().find(|index| {
            let daemon_set = &self.daemon_sets[*index];
            daemon_set.record.pool == *pool && !daemon_set.is_deleting
        })
    }

    /// What divides a driver's nodes into pools: what its spec says or, while that is unusable, what its
    /// DaemonSets show.
    pub(super) fn split(&self, driver: DriverIndex, site: &Site) -> Split {
        let pools = || self.daemon_sets_of(driver).map(|daemon_set| &daemon_set.record.pool);
        match &self.drivers[driver].description {
            Some(description) => description.recipe.split(site),
            None if pools().any(|pool| pool.kernel.is_some()) => Split::Kernel,
            None if pools().any(|pool| pool.rhcos.is_some()) => Split::Rhcos,
            None => Split::Os,
        }
    }

    /// The names of these drivers, for a message.
    pub(crate) fn names(&self, drivers: &[DriverIndex]) -> String {
        drivers.iter().map(|driver| self.drivers[*driver].id.name.as_str()).collect::<Vec<_>>().join(" ")
    }
}
