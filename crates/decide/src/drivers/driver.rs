//! From resources to drivers: one for each NVIDIADriver, and two for each ClusterPolicy.

use std::collections::BTreeMap;

use gpu_driver_api::{
    ClusterPolicy, FieldError, LastReady, NvidiaDriver, Reason, Rollout, UpdateStrategy, UpgradePolicy,
    Workload, keys,
};
use gpu_driver_model::Scheduling;
use gpu_driver_placement::{Claimant, Grip, Rank, delegated_upgrade_policy, delegates};
use gpu_driver_render::{Driver as Description, Error, Kind, Recipe, Record, Running, Site, fingerprint};
use gpu_driver_upgrade::{Mode, Policy, Release, Wait};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::Deserialize;

use super::asked::Asked;
use super::former::was_written_for;
use super::identity::Identity;
use super::memory::Memory;
use super::selection::selection;
use crate::config::Config;
use crate::store::{Loss, Resource, ResourceId, ResourceKind, Store, remove_field};

const DELEGATED_POLICY: &str = "ClusterPolicy spec.driver.upgradePolicy";
const KEPT_POLICY_NOTE: &str = "spec.upgradePolicy is unset and no ClusterPolicy delegates any more, so the \
    upgradePolicy that one last gave stays in force; set spec.upgradePolicy to replace it";

/// One driver: what it runs, where, and how it is upgraded.
#[derive(Clone, Debug)]
pub(crate) struct Driver {
    /// The resource that it comes from.
    pub(crate) id: ResourceId,
    pub(crate) uid: String,
    pub(crate) kind: Kind,
    /// Which nodes it asks for.
    pub(crate) claimant: Claimant,
    /// What its DaemonSets are rendered from. `None` leaves them as they are.
    pub(crate) description: Option<Description>,
    pub(crate) policy: Policy,
    /// What that was read from, if a ClusterPolicy gave it.
    pub(super) delegated_policy: Option<UpgradePolicy>,
    /// What is wrong with its spec, or why its gate is closed. No node starts meanwhile.
    pub(crate) fault: Option<Wait>,
    /// Some field of its policy is faulty or lost.
    pub(crate) has_unreadable_policy: bool,
    /// A pod selector or a check of its policy cannot be read, so it is unknown what to wait for, evict or validate.
    pub(crate) has_unreadable_pod_selector: bool,
    pub(crate) not_acted_on: Vec<String>,
    pub(crate) skips_dry_run: bool,
    /// The recipe in the spec. After a rollback, the description has an earlier one.
    pub(crate) spec_recipe: Option<Recipe>,
    /// The ConfigMaps and Secrets that its pods read, whether or not they exist.
    sources: Vec<(Source, String)>,
    /// The fingerprint of the spec's recipe, with the contents of those.
    revision: String,
    pub(crate) identity: Identity,
    /// The fingerprint of what selects its nodes, if it is an NVIDIADriver in force.
    selector: String,
    /// Fingerprints of what its pods take from OpenShift.
    pub(crate) platform: BTreeMap<String, String>,
    stored_rollout: Option<Rollout>,
    can_roll_back: bool,
    promote_annotation: Option<String>,
    retry_annotation: Option<String>,
    asked: Asked,
}

/// A kind of object that a driver pod reads files or variables from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    ConfigMap,
    Secret,
}

/// A failure to render, as a reason not to start an upgrade.
pub(super) fn hold_of(error: &Error) -> Wait {
    let reason =
        if matches!(error, Error::Missing(_)) { Reason::MissingReference } else { Reason::ReconcileFailed };
    Wait::new(reason, error.to_string())
}

/// The tag of an image or, if it has none, its digest.
pub(super) fn version_of(image: &str) -> &str {
    let (name, digest) = image.split_once('@').unwrap_or((image, ""));
    let file = name.rsplit('/').next().unwrap_or_default();
    file.split_once(':').map_or(digest, |(_, tag)| tag)
}

impl Driver {
    fn new<T: kube::Resource>(resource: &Resource<T>, kind: Kind, rank: Rank) -> Self {
        let meta = resource.meta();
        let annotation = |key| meta.annotations.as_ref()?.get(key).cloned();
        let resource_kind =
            if kind.is_policy() { ResourceKind::ClusterPolicy } else { ResourceKind::NvidiaDriver };
        // A ClusterPolicy's status has room for one rollout, which is its driver's.
        let status = resource.status.as_ref().filter(|_| kind != Kind::PolicyVgpuManager);
        let has_unreadable_policy =
            resource.all_unreadable.iter().any(|it| it.field.contains(".upgradePolicy"));
        Self {
            id: ResourceId { kind: resource_kind, name: meta.name.clone().unwrap_or_default() },
            uid: meta.uid.clone().unwrap_or_default(),
            kind,
            claimant: Claimant::new(rank, Scheduling::default()),
            description: None,
            policy: Policy::default(),
            delegated_policy: None,
            fault: None,
            has_unreadable_policy,
            has_unreadable_pod_selector: false,
            not_acted_on: Vec::new(),
            skips_dry_run: annotation(keys::SKIP_DRY_RUN).is_some_and(|value| value == "true"),
            spec_recipe: None,
            sources: Vec::new(),
            revision: String::new(),
            identity: Identity::default(),
            selector: String::new(),
            platform: BTreeMap::new(),
            stored_rollout: status.and_then(|status| status.rollout.clone()),
            can_roll_back: false,
            promote_annotation: annotation(keys::PROMOTE),
            retry_annotation: annotation(keys::RETRY),
            asked: Asked::of(meta, kind),
        }
    }

    pub(super) fn of_nvidia_driver(
        resource: &Resource<NvidiaDriver>,
        config: &Config,
        store: &Store,
    ) -> Self {
        let spec = &resource.object.spec;
        let rank = if spec.default == Some(true) { Rank::Default } else { Rank::Selector };
        let mut driver = Self::new(resource, Kind::of(&resource.object), rank);
        if resource.meta().deletion_timestamp.is_some() {
            driver.claimant.grip = Grip::Retired;
        } else if let Some(cause) = config.gate.closed_because() {
            driver.fail(Grip::Dormant, Wait::new(Reason::NoConfiguration, cause));
        } else {
            match selection(&resource.object, store) {
                Ok(selects) => {
                    driver.claimant.selects = selects;
                    driver.selector =
                        fingerprint(&(&spec.node_selector, &spec.node_affinity, rank == Rank::Default));
                }
                Err(hold) => driver.fail(Grip::Blind, hold),
            }
        }

        driver.hold_for(store.fields_of(ResourceKind::NvidiaDriver, resource).loss().as_ref());
        driver.hold_for(config.loss.as_ref());
        driver.check_asked(store);

        let (path, given) = match &spec.upgrade_policy {
            Some(own) => ("spec.upgradePolicy", own.clone()),
            None => {
                driver.delegated_policy = driver.find_delegated_policy(config, store);
                (DELEGATED_POLICY, driver.delegated_policy.clone().unwrap_or_default())
            }
        };
        let is_vgpu_host = driver.kind.is_vgpu_host();
        if is_vgpu_host && spec.upgrade_policy.is_some() && given.auto_upgrade != Some(false) {
            let note = "spec.upgradePolicy.autoUpgrade: a vGPU host manager is replaced only when its pod is deleted";
            driver.not_acted_on.push(note.into());
        }
        driver.read_policy(path, &given, is_vgpu_host.then_some(Mode::Manual));
        driver.describe(resource, store, |object, running| {
            Description::of_resource(object, &config.host_root, &store.site, running)
        });
        driver.apply_defaults(&given);
        driver
    }

    /// The upgrade policy of an NVIDIADriver that has none of its own. It outlasts the ClusterPolicy that gave
    /// it, because the default would evict the jobs that it may have been protecting.
    fn find_delegated_policy(&mut self, config: &Config, store: &Store) -> Option<UpgradePolicy> {
        let remembered = Memory::latest(&self.id, store).delegated_policy;
        let Some(policy) = config.policy.as_ref().filter(|policy| delegates(policy)) else {
            if remembered.is_some() {
                self.not_acted_on.push(KEPT_POLICY_NOTE.into());
            }
            return remembered;
        };
        if config.loss.is_some() && remembered.is_some() {
            return remembered;
        }
        let stored = config.policy_name().and_then(|name| store.policies.get(name));
        let unreadable = stored.and_then(|stored| stored.unreadable_for_driver());
        if let Some(error) = unreadable.filter(|error| error.field.starts_with("spec.driver.upgradePolicy")) {
            self.has_unreadable_policy = true;
            self.fail(Grip::Frozen, Wait::new(Reason::ReconcileFailed, format!("ClusterPolicy {error}")));
            return remembered.or_else(|| delegated_upgrade_policy(policy));
        }
        delegated_upgrade_policy(policy)
    }

    /// The driver and the vGPU manager of a ClusterPolicy. One that it does not run is retired.
    pub(super) fn of_policy(resource: &Resource<ClusterPolicy>, config: &Config, store: &Store) -> [Self; 2] {
        let spec = &resource.object.spec;
        let is_in_force = config.policy.is_some() && config.policy_name() == resource.meta().name.as_deref();
        let has_sandboxes =
            spec.sandbox_workloads.as_ref().is_some_and(|sandbox| sandbox.enabled == Some(true));
        let runs_own = is_in_force && !delegates(&resource.object);
        let runs_driver = runs_own && spec.driver.as_ref().is_none_or(|driver| driver.enabled != Some(false));
        let runs_manager = runs_own
            && has_sandboxes
            && spec.vgpu_manager.as_ref().is_some_and(|manager| manager.enabled == Some(true));
        let part = |kind, runs: bool, workloads| {
            let mut driver = Self::new(resource, kind, Rank::Policy);
            driver.claimant.workloads = workloads;
            driver.claimant.grip = if runs { Grip::Active } else { Grip::Retired };
            driver.hold_for(config.loss.as_ref());
            driver.check_asked(store);
            driver
        };

        let workloads =
            if runs_manager { &[Workload::Container, Workload::VmPassthrough] } else { Workload::ALL };
        let mut driver = part(Kind::PolicyDriver, runs_driver, workloads);
        let given = spec.driver.as_ref().and_then(|driver| driver.upgrade_policy.clone()).unwrap_or_default();
        let is_automatic = given.auto_upgrade == Some(true);
        let forced_mode = (!is_automatic).then_some(Mode::Manual);
        driver.read_policy("spec.driver.upgradePolicy", &given, forced_mode);
        driver.describe(resource, store, |policy, running| {
            Description::of_policy(policy, Kind::PolicyDriver, &config.host_root, &store.site, running)
        });
        driver.apply_defaults(&given);

        let mut manager = part(Kind::PolicyVgpuManager, runs_manager, &[Workload::VmVgpu]);
        let (rolling, mode) = vgpu_manager_policy(&resource.object);
        manager.read_policy("spec.daemonsets.rollingUpdate", &rolling, Some(mode));
        manager.describe(resource, store, |policy, running| {
            Description::of_policy(policy, Kind::PolicyVgpuManager, &config.host_root, &store.site, running)
        });
        [driver, manager]
    }

    /// What the state machine must know of its rollout.
    pub(crate) fn release(&self) -> Release<'_> {
        let mut release = Release::default();
        release.revision = &self.revision;
        release.selector = &self.selector;
        release.is_retired = self.is_retired();
        release.stored = self.stored_rollout.as_ref();
        release.can_roll_back = self.can_roll_back;
        release.promote = self.promote_annotation.as_deref();
        release.retry = self.retry_annotation.as_deref();
        release.version = version_of(self.spec_recipe.as_ref().map_or("", Recipe::image));
        release.version_in_force = version_of(self.description.as_ref().map_or("", |it| it.recipe.image()));
        self.asked.steer(&mut release);
        release
    }

    /// The driver in the spec, as one to roll back to.
    pub(crate) fn as_target(&self) -> Option<LastReady> {
        let recipe = self.spec_recipe.as_ref()?;
        let mut target = LastReady::default();
        target.revision = Some(self.revision.clone());
        target.image = Some(recipe.image().into());
        target.pod = serde_json::to_string(recipe).ok();
        target.parameters.clone_from(&self.identity.parameters);
        Some(target)
    }

    /// The same for the driver that nodes get now.
    pub(super) fn in_force(&self) -> Option<LastReady> {
        let release = self.release();
        if release.is_rolled_back() { release.stored?.last_ready.clone() } else { self.as_target() }
    }

    pub(crate) fn asked_in_vain(&self) -> Option<String> {
        self.asked.in_vain().filter(|_| self.kind.is_policy())
    }

    fn check_asked(&mut self, store: &Store) {
        self.not_acted_on.extend(self.asked.drop_unrecordable(store.fields_missing_from_crd(self.id.kind)));
    }

    /// Whether it is being deleted or has been switched off, and so gives up its nodes.
    pub(crate) fn is_retired(&self) -> bool {
        self.claimant.grip == Grip::Retired
    }

    pub(crate) fn upgrades_automatically(&self) -> bool {
        self.policy.mode() == Mode::Automatic
    }

    /// The value of the owner label on its nodes. A ClusterPolicy's drivers have none.
    pub(crate) fn owner_label(&self) -> Option<&str> {
        (!self.kind.is_policy()).then_some(&self.id.name)
    }

    /// Whether its pods read this ConfigMap or Secret.
    pub(crate) fn reads(&self, source: Source, name: &str) -> bool {
        self.sources.iter().any(|(kind, known)| *kind == source && known == name)
    }

    /// Records the first fault. A driver that is already dormant or retired stays so.
    fn fail(&mut self, grip: Grip, hold: Wait) {
        self.fault.get_or_insert(hold);
        if matches!(self.claimant.grip, Grip::Active | Grip::Frozen) {
            self.claimant.grip = grip;
        }
    }

    /// A field that is lost must not count as unset, or a paused rollout would go at full speed.
    fn hold_for(&mut self, loss: Option<&Loss>) {
        if let Some(loss) = loss {
            self.has_unreadable_policy = true;
            self.has_unreadable_pod_selector |= loss.concerns_started_nodes();
            self.fail(Grip::Frozen, loss.hold());
        }
    }

    /// A field that cannot be read is a fault, so no node starts. It is dropped, and nodes that have
    /// already started finish under the rest of the policy.
    fn read_policy(&mut self, path: &str, given: &UpgradePolicy, forced_mode: Option<Mode>) {
        let mut readable = serde_json::to_value(given).unwrap_or_default();
        while let Ok(given) = UpgradePolicy::deserialize(&readable) {
            let error = match Policy::new(&given) {
                Ok(policy) => {
                    let mode = forced_mode.unwrap_or(policy.mode());
                    self.policy = policy.with_mode(mode);
                    break;
                }
                Err(error) => error,
            };
            self.has_unreadable_pod_selector |= error.field.ends_with("podSelector")
                || error.field.starts_with("podDeletion")
                || error.field.starts_with("validation");
            self.has_unreadable_policy = true;
            let top_field = error.field.split(['.', '[']).next().unwrap_or_default();
            let removed = remove_field(&mut readable, &[top_field]);
            self.fail(Grip::Frozen, hold_of(&error.under(path).into()));
            if removed.is_none() {
                break;
            }
        }
        if self.kind.is_vgpu_host() {
            self.policy = std::mem::take(&mut self.policy).for_vgpu_hosts();
        }
    }

    /// The defaults that depend on more than the policy. A resource skips dry runs where the operator may make no pod.
    fn apply_defaults(&mut self, given: &UpgradePolicy) {
        let policy = std::mem::take(&mut self.policy);
        self.policy = match self.release().has_earlier_defaults() {
            true => policy.with_earlier_defaults(given),
            false if self.skips_dry_run || policy.mode() != Mode::Automatic => policy,
            false => policy.pre_pulling_by_default(given),
        };
    }

    /// Works out what an active driver's pods run.
    fn describe<T>(
        &mut self,
        resource: &Resource<T>,
        store: &Store,
        read: impl FnOnce(&T, Running) -> Result<Description, FieldError>,
    ) {
        if self.claimant.grip != Grip::Active {
            return;
        }
        let site = &store.site;
        let daemon_sets: Vec<_> = store.daemon_sets().filter(|set| was_written_for(set, &self.id)).collect();
        let mut description = match resource.unreadable_for_driver() {
            Some(error) => Err(error.clone()),
            None => read(
                &resource.object,
                Running { daemon_sets: &daemon_sets, last_ready: self.last_ready_recipe().as_ref() },
            ),
        };
        if let Ok(description) = &mut description {
            for set in &daemon_sets {
                let uid = set.metadata.uid.as_deref().unwrap_or_default();
                description.keep_needed_tolerations(set, store.nodes.with_driver_pod_of(uid));
            }
            let builds = daemon_sets.iter().filter_map(|set| Record::of(set).pool.rhcos);
            self.set_platform(description.recipe.platform(site, builds));
        }
        if let Err(error) = description.map_err(Error::from).and_then(|it| self.set_description(it, site)) {
            self.fail(Grip::Frozen, hold_of(&error));
        }
    }

    /// Ends the stored rollout if OpenShift has changed the pods since it began. Only what both know is compared:
    /// pools come and go, and a rollout that an earlier release stored knows nothing.
    fn set_platform(&mut self, platform: BTreeMap<String, String>) {
        if let Some(stored) = &mut self.stored_rollout {
            let mut before = stored.platform.iter().flatten();
            if before.any(|(part, then)| platform.get(part).is_some_and(|now| now != then)) {
                stored.revision = None;
            }
        }
        self.platform = platform;
    }

    /// While a rollback is in force, the recipe that worked before replaces the spec's.
    fn set_description(&mut self, mut description: Description, site: &Site) -> Result<(), Error> {
        self.note_sources(&description.recipe);
        self.revision = description.recipe.revision(site)?;
        self.not_acted_on.append(&mut description.not_acted_on);
        self.spec_recipe = Some(description.recipe.clone());
        self.identity = Identity::of(&description.recipe, site);
        let last_ready = self.last_ready_recipe();
        if let Some(stored) = &mut self.stored_rollout
            && self.identity.continues(stored, &description.recipe, last_ready.as_ref(), &self.asked)
        {
            stored.revision = Some(self.revision.clone());
        }
        if let Some(last_ready) = last_ready {
            self.can_roll_back = last_ready != description.recipe;
            if self.release().is_rolled_back() {
                self.note_sources(&last_ready);
                description.recipe = last_ready;
                // Going back waits for no window and no canary, which new parameters must.
                description.pinned_parameters = self.in_force().and_then(|target| target.parameters);
            }
        }
        let path = self.kind.path();
        self.not_acted_on
            .extend(description.why_no_build_cache(site).map(|why| format!("{path}.buildCache: {why}")));
        self.description = Some(description);
        Ok(())
    }

    pub(super) fn last_ready_recipe(&self) -> Option<Recipe> {
        let last_ready = self.stored_rollout.as_ref()?.last_ready.as_ref()?;
        serde_json::from_str(last_ready.pod.as_ref()?).ok()
    }

    fn note_sources(&mut self, recipe: &Recipe) {
        self.sources.extend(recipe.config_maps().map(|name| (Source::ConfigMap, name.into())));
        self.sources.extend(recipe.secrets().map(|name| (Source::Secret, name.into())));
    }
}

/// A vGPU manager has no upgrade policy. It follows `spec.daemonsets`, on nodes without virtual machines.
fn vgpu_manager_policy(policy: &ClusterPolicy) -> (UpgradePolicy, Mode) {
    let shared = policy.spec.daemonsets.clone().unwrap_or_default();
    let limit = shared.rolling_update.and_then(|update| update.max_unavailable).filter(|it| !it.is_empty());
    let mut rolling = UpgradePolicy::default();
    rolling.max_parallel_upgrades = Some(0);
    rolling.max_unavailable = Some(limit.map_or(IntOrString::Int(1), IntOrString::String));
    let is_on_delete = shared.update_strategy == Some(UpdateStrategy::OnDelete);
    (rolling, if is_on_delete { Mode::Manual } else { Mode::WhenIdle })
}
