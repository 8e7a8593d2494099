//! Trimmed copies of everything that is watched. Nothing here decides, or remembers a decision.

mod anchor;
mod at_risk;
mod change;
mod daemon_set;
mod input;
mod lost_fields;
mod nodes;
mod object;
mod openshift;
mod others;
mod outlines;
mod resource;
mod schema;

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_api::{ClusterPolicy, GpuCluster, NvidiaDriver, keys};
use gpu_driver_model::{
    BatchJob, BatchJobs, Claim, Claims, DaemonSetOutline, DisruptionBudget, Mirror, Named, NodeMaintenance,
    Update, pod_spec, syntax,
};
use gpu_driver_placement::{Revision, has_gpu};
use gpu_driver_render::components::Runtime;
use gpu_driver_render::{CompanionKind, Content, Site};
use k8s_openapi::api::apps::v1::DaemonSet;

pub(crate) use self::anchor::{
    ORPHAN_FINALIZER, anchor_name, anchored_resource, has_finalizer, resource_behind, witness_name,
};
pub(crate) use self::change::{Change, NodeName, id_of};
pub use self::daemon_set::WatchedDaemonSet;
pub use self::input::Input;
pub(crate) use self::lost_fields::{FIELDS_CONDITION, Fields, Loss};
pub(crate) use self::nodes::{NodeEntry, Nodes};
pub use self::object::Object;
pub(crate) use self::object::remove_field;
use self::openshift::OpenShiftObjects;
use self::others::hands_out_gpus;
pub(crate) use self::others::{Plugin, is_others_driver, plugin_of, runs_others_driver};
use self::outlines::Outlines;
pub(crate) use self::resource::MANAGED_CONDITION;
pub use self::resource::{Resource, ResourceId, ResourceKind};
pub use self::schema::Schema;

pub(crate) const SLICES: &str = "resourceslices";

#[derive(Clone, Debug, Default)]
pub(crate) struct Store {
    /// The operator's settings, with the ConfigMaps and Secrets of its namespace.
    pub(crate) site: Site,
    pub(crate) nodes: Nodes,
    pub(crate) claims: Claims,
    /// `None` until they have been listed.
    pub(crate) jobs: Option<BatchJobs>,
    /// The plurals of the kinds that may not be listed.
    pub(crate) forbidden: BTreeSet<String>,
    pub(crate) budgets: Vec<DisruptionBudget>,
    pub(crate) outlines: Outlines,
    /// `None` unless the cluster has the kind.
    pub(crate) node_maintenances: Option<Vec<NodeMaintenance>>,
    /// The DaemonSets of other people that hand GPUs out, and select a GPU node.
    pub(crate) granting_plugins: Vec<DaemonSetOutline>,
    pub(crate) dra_version: Option<&'static str>,
    pub(crate) nvidia_drivers: BTreeMap<String, Resource<NvidiaDriver>>,
    pub(crate) policies: BTreeMap<String, Resource<ClusterPolicy>>,
    pub(crate) gpu_clusters: BTreeMap<String, Resource<GpuCluster>>,
    pub(crate) namespace: Option<Object>,
    pub(crate) companions: BTreeMap<CompanionKind, BTreeMap<String, Object>>,
    pub(crate) openshift: OpenShiftObjects,
    daemon_sets: BTreeMap<String, WatchedDaemonSet>,
    component_daemon_sets: BTreeMap<String, WatchedDaemonSet>,
    revisions: BTreeMap<String, Revision>,
    schemas: BTreeMap<String, Schema>,
    /// The UIDs of the resources that were seen being deleted with `--cascade=orphan`.
    seen_orphaning: BTreeSet<String>,
    site_is_current: bool,
}

impl Store {
    pub(crate) fn new(site: Site) -> Self {
        Self { site, ..Self::default() }
    }

    /// The driver DaemonSets in the operator's namespace, by name.
    pub(crate) fn daemon_sets(&self) -> impl Iterator<Item = &DaemonSet> {
        self.daemon_sets.values().map(|watched| &*watched.0)
    }

    /// A DaemonSet of a driver or of a component.
    pub(crate) fn daemon_set(&self, name: &str) -> Option<&DaemonSet> {
        self.daemon_sets.get(name).or_else(|| self.component_daemon_sets.get(name)).map(|watched| &*watched.0)
    }

    /// The other DaemonSets there that have names like those of components.
    pub(crate) fn component_daemon_sets(&self) -> impl Iterator<Item = &DaemonSet> {
        self.component_daemon_sets.values().map(|watched| &*watched.0)
    }

    /// The templates that NVIDIA's operator gave the DaemonSet with this UID.
    pub(crate) fn inherited_revisions(&self, uid: &str) -> Vec<&Revision> {
        self.revisions.values().filter(|revision| revision.owner_uid == uid).collect()
    }

    pub(crate) fn companion(&self, kind: CompanionKind, name: &str) -> Option<&Object> {
        self.companions.get(&kind)?.get(name)
    }

    /// The fields of ours that the installed CRD of `kind` would drop.
    pub(crate) fn fields_missing_from_crd(&self, kind: ResourceKind) -> &[String] {
        self.schemas.get(kind.crd_name()).map_or(&[], |schema| &schema.lacks)
    }

    /// Whether a resource of this kind still has the fields that its owner wrote.
    pub(crate) fn fields_of<T: kube::Resource>(&self, kind: ResourceKind, resource: &Resource<T>) -> Fields {
        resource.fields(kind, self.schemas.get(kind.crd_name()).map(|schema| &*schema.lacks))
    }

    /// Updates what rendering takes from nodes and other objects, and returns whether that has changed.
    pub(crate) fn refresh_site(&mut self) -> bool {
        if std::mem::replace(&mut self.site_is_current, true) {
            return false;
        }
        let has_policies = self.companions.contains_key(&CompanionKind::ValidatingAdmissionPolicy);
        let now = (self.runs_cri_o(), has_policies, self.runs_other_manager());
        let site = &mut self.site;
        let before = (site.cri_o, site.has_admission_policies, site.has_other_manager);
        (site.cri_o, site.has_admission_policies, site.has_other_manager) = now;
        let granting: Vec<_> =
            self.outlines.others_components.iter().filter(|it| self.grants_gpus(it)).cloned().collect();
        let granted_before = std::mem::replace(&mut self.granting_plugins, granting);
        now != before || self.granting_plugins != granted_before
    }

    /// A plugin that is parked on no node gives no pod a GPU.
    fn grants_gpus(&self, plugin: &DaemonSetOutline) -> bool {
        let mut gpu_nodes = self.nodes.iter().map(|(node, _)| node).filter(|node| has_gpu(node));
        hands_out_gpus(plugin) && gpu_nodes.any(|node| plugin.scheduling.selects(&node.name, &node.labels))
    }

    /// The validator's image is ours, whichever manager the installation has chosen. A pod keeps the manager that
    /// it started with when the operator is upgraded.
    fn runs_other_manager(&self) -> bool {
        let containers =
            self.daemon_sets().filter_map(pod_spec).flat_map(|pod| pod.init_containers.iter().flatten());
        let mut images =
            containers.filter(|it| it.name == keys::MANAGER_CONTAINER).filter_map(|it| it.image.as_ref());
        self.nodes.runs_other_manager() || images.any(|image| *image != self.site.validator_image)
    }

    /// Whether some GPU node runs CRI-O, and none containerd.
    fn runs_cri_o(&self) -> bool {
        let runtimes = self.nodes.runtimes();
        runtimes.contains_key(&Runtime::CriO)
            && runtimes.keys().all(|it| matches!(it, Runtime::CriO | Runtime::Docker))
    }

    /// Takes in what a watch has seen.
    pub(crate) fn apply(&mut self, input: Input) -> Change {
        let is_node = matches!(input, Input::Nodes(_) | Input::NodeReadBack(_));
        let listed = match &input {
            Input::Slices(Update::Listed(_)) => SLICES,
            Input::Companions(kind, Update::Listed(_)) => kind.resource().1,
            _ => "",
        };
        let change = self.fold(input);
        let change = if self.forbidden.remove(listed) { Change::Configuration } else { change };
        self.site_is_current &= match change {
            Change::Configuration | Change::DaemonSet(_) => false,
            // Someone else's plugin may come to select the node.
            Change::Node(_) | Change::AllNodes if is_node => {
                !self.outlines.others_components.iter().any(hands_out_gpus)
            }
            _ => true,
        };
        change
    }

    fn fold(&mut self, input: Input) -> Change {
        let configuration = |_| Change::Configuration;
        match input {
            Input::Nodes(update) => self.nodes.update_nodes(update),
            Input::NodeReadBack(node) => self.nodes.read_back(node),
            Input::Pods(update) => self.nodes.update_pods(update, &self.site),
            Input::Fenced { node, token } => self.nodes.pass_fence(&node, token),
            Input::Claims(update) => self.update_claims(update),
            Input::Jobs(update) => self.update_jobs(update),
            Input::Forbidden(plural) => {
                if self.forbidden.insert(plural) {
                    Change::Configuration
                } else {
                    Change::Nothing
                }
            }
            Input::Budgets(update) => fold_as(Change::DisruptionBudget, update, &mut self.budgets),
            Input::Outlines(update) => self.outlines.update(update, &self.site.namespace),
            Input::NodeMaintenances(Some(update)) => {
                fold_as(Change::OtherTool, update, self.node_maintenances.get_or_insert_default())
            }
            Input::NodeMaintenances(None) => {
                self.node_maintenances.take().map_or(Change::Nothing, |_| Change::OtherTool)
            }
            Input::Namespace(update) => fold_as(Change::Configuration, update, &mut self.namespace),
            Input::Schemas(Update::Listed(schemas)) => {
                // Each CRD has a watch of its own, so one list says nothing about the others.
                schemas.into_iter().for_each(|schema| self.schemas.put(schema));
                Change::Configuration
            }
            Input::Schemas(update) => fold_as(Change::Configuration, update, &mut self.schemas),
            Input::Drivers(update) => {
                self.update_resources(update, |it| &mut it.nvidia_drivers, Change::NvidiaDriver)
            }
            Input::Policies(update) => self.update_resources(update, |it| &mut it.policies, configuration),
            Input::GpuClusters(update) => {
                self.update_resources(update, |it| &mut it.gpu_clusters, configuration)
            }
            Input::Sets(update) => self.update_daemon_sets(update),
            Input::SetReadBack(answer) if self.same_daemon_set(&answer).is_some() => {
                self.update_daemon_sets(Update::Applied(answer))
            }
            Input::SetReadBack(_) => Change::Nothing,
            Input::Revisions(update) => {
                let same_owner = |one: &Revision, other: &Revision| one.owner_uid == other.owner_uid;
                fold_edit(
                    update.only(daemon_set::is_inherited),
                    &mut self.revisions,
                    same_owner,
                    configuration,
                )
                .unwrap_or(Change::Nothing)
            }
            Input::ConfigMaps(update) => {
                fold_edit(update, &mut self.site.config_maps, same_contents, Change::ConfigMap)
                    .unwrap_or(Change::Nothing)
            }
            Input::Secrets(update) => {
                fold_edit(update, &mut self.site.secrets, same_contents, Change::Secret)
                    .unwrap_or(Change::Nothing)
            }
            Input::Companions(kind, update) => {
                let update = update.only(|object| may_be_companion(kind, object));
                fold_edit(update, self.companions.entry(kind).or_default(), Object::eq, configuration)
                    .unwrap_or(Change::Nothing)
            }
            Input::NotServed(kind) => {
                self.companions.remove(&kind).map_or(Change::Nothing, |_| Change::Configuration)
            }
            Input::DraVersion(version) => {
                self.dra_version = Some(version);
                Change::Configuration
            }
            Input::Slices(update) => self.nodes.update_slices(update),
            Input::ClusterVersion(update) => self.update_openshift(update, |all| &mut all.cluster_version),
            Input::Proxy(update) => self.update_openshift(update, |all| &mut all.proxy),
            Input::ImageStream(update) => self.update_openshift(update, |all| &mut all.image_stream),
        }
    }

    fn update_resources<T: kube::Resource>(
        &mut self,
        update: Update<Resource<T>>,
        which: fn(&mut Self) -> &mut BTreeMap<String, Resource<T>>,
        edit: fn(String) -> Change,
    ) -> Change {
        let name =
            if let Update::Applied(resource) = &update { resource.key().1.into() } else { String::new() };
        let change = fold_edit(update, which(self), Resource::same_intent, edit);
        self.note_orphaning();
        change.unwrap_or(Change::Status(name))
    }

    fn update_claims(&mut self, update: Update<Claim>) -> Change {
        let devices = |claim: &Claim| (claim.allocated, claim.gpu, claim.gpu_admin);
        let change = match &update {
            _ if !update.changes(&self.claims, |one, other| devices(one) == devices(other)) => {
                Change::Nothing
            }
            Update::Listed(_) => Change::AllNodes,
            Update::Applied(claim) | Update::Deleted(claim) => Change::UsedByPods(id_of(claim.key())),
        };
        update.fold_into(&mut self.claims);
        change
    }

    fn update_jobs(&mut self, update: Update<BatchJob>) -> Change {
        let jobs = self.jobs.get_or_insert_default();
        let change = match &update {
            Update::Listed(_) => Change::AllNodes,
            _ if !update.changes(jobs, BatchJob::is_as_fragile_as) => Change::Nothing,
            Update::Applied(job) | Update::Deleted(job) => Change::UsedByPods(id_of(job.key())),
        };
        update.fold_into(jobs);
        change
    }

    /// The keys that resources name as `startupTaint`.
    pub(crate) fn startup_taints(&self) -> BTreeSet<String> {
        let own = self.nvidia_drivers.values().map(|it| &it.object.spec.startup_taint);
        let of_policies =
            self.policies.values().filter_map(|it| Some(&it.object.spec.driver.as_ref()?.startup_taint));
        own.chain(of_policies).flatten().filter(|key| syntax::is_label_key(key)).cloned().collect()
    }

    /// The keys of the node labels that resources name in `whileUpgrading`.
    pub(crate) fn labels_while_upgrading(&self) -> BTreeSet<String> {
        let own = self.nvidia_drivers.values().map(|it| &it.object.spec.upgrade_policy);
        let of_policies =
            self.policies.values().filter_map(|it| Some(&it.object.spec.driver.as_ref()?.upgrade_policy));
        let labels =
            own.chain(of_policies).filter_map(|it| it.as_ref()?.while_upgrading.as_ref()?.labels.as_ref());
        labels.flat_map(BTreeMap::keys).cloned().collect()
    }

    /// The stored copy of this DaemonSet, and not of an earlier one of the same name.
    fn same_daemon_set(&self, other: &WatchedDaemonSet) -> Option<&WatchedDaemonSet> {
        self.daemon_sets
            .copy_of(other)
            .or_else(|| self.component_daemon_sets.copy_of(other))
            .filter(|known| known.0.metadata.uid == other.0.metadata.uid)
    }

    /// Keeps the later of two copies. The watch can be behind the answer to our own write, and the old
    /// template that it shows could then be taken for the current one.
    fn update_daemon_sets(&mut self, update: Update<WatchedDaemonSet>) -> Change {
        let latest = |seen: WatchedDaemonSet| match self.same_daemon_set(&seen) {
            Some(known) if nodes::is_ahead(known, &seen) => known.clone(),
            _ => seen,
        };
        let update = match update.only(|it| it.runs_driver() || it.runs_component()) {
            Update::Listed(all) => Update::Listed(all.into_iter().map(latest).collect()),
            Update::Applied(seen) => Update::Applied(latest(seen)),
            deleted @ Update::Deleted(_) => deleted,
        };
        let components = update.clone().only(WatchedDaemonSet::runs_component);
        let of_component =
            fold_edit(components, &mut self.component_daemon_sets, WatchedDaemonSet::same_intent, |_| {
                Change::Configuration
            });
        let of_driver = fold_edit(
            update.only(WatchedDaemonSet::runs_driver),
            &mut self.daemon_sets,
            WatchedDaemonSet::same_intent,
            Change::DaemonSet,
        );
        of_component.or(of_driver).unwrap_or(Change::DaemonSetCounts)
    }

    fn update_openshift(
        &mut self,
        update: Update<Object>,
        which: fn(&mut OpenShiftObjects) -> &mut Option<Object>,
    ) -> Change {
        update.fold_into(which(&mut self.openshift));
        let before = std::mem::replace(&mut self.site.openshift, self.openshift.settings());
        if before == self.site.openshift { Change::Nothing } else { Change::Configuration }
    }
}

/// Some kinds are watched without a label selector, since other people's objects may have the names of ours.
fn may_be_companion(kind: CompanionKind, object: &Object) -> bool {
    kind == CompanionKind::RuntimeClass
        || object.key().1.contains("nvidia")
        || object.label(keys::MANAGED.0).is_some()
}

fn same_contents(one: &Content, other: &Content) -> bool {
    one.fingerprint == other.fingerprint && one.keys == other.keys
}

/// Folds an update of a kind whose objects need not be told apart.
fn fold_as<T>(change: Change, update: Update<T>, mirror: &mut impl Mirror<T>) -> Change {
    update.fold_into(mirror);
    change
}

/// Folds an update, and gives the `change` for the name of its object. `None` if that is still the `same`.
fn fold_edit<T: Named>(
    update: Update<T>,
    mirror: &mut impl Mirror<T>,
    same: impl Fn(&T, &T) -> bool,
    change: impl FnOnce(String) -> Change,
) -> Option<Change> {
    let edit = update.changes(mirror, same).then(|| match &update {
        Update::Listed(_) => Change::Configuration,
        Update::Applied(object) | Update::Deleted(object) => change(object.key().1.into()),
    });
    update.fold_into(mirror);
    edit
}
