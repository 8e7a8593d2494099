//! From resources to units: one for each NVIDIADriver, and two for each ClusterPolicy.

use gpu_driver_api::{
    ClusterPolicy, FieldError, NvidiaDriver, Reason, Rollout, Status, UpdateStrategy, UpgradePolicy,
    Workload, keys,
};
use gpu_driver_model::Scheduling;
use gpu_driver_placement::{Claimant, Gate, Grip, Rank, delegates};
use gpu_driver_render::{Driver, Error, Kind, Recipe, Site};
use gpu_driver_upgrade::{Hold, Mode, Policy, Release};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::Deserialize;

use crate::cluster::Objects;
use crate::resource::remove;
use crate::{Resource, ResourceId, ResourceKind};

/// One driver: what it runs, where, and how it is upgraded.
#[derive(Clone, Debug)]
pub(crate) struct Unit {
    pub(crate) id: ResourceId,
    pub(crate) uid: String,
    pub(crate) kind: Kind,
    pub(crate) claim: Claimant,
    /// What is to be rendered. `None` leaves its DaemonSets as they are.
    pub(crate) driver: Option<Driver>,
    pub(crate) policy: Policy,
    /// What is wrong with its spec, or why its gate is closed. No node starts meanwhile.
    pub(crate) fault: Option<Hold>,
    /// A pod selector of its policy cannot be read, so it is unknown what to wait for, evict or validate.
    pub(crate) lost_selector: bool,
    pub(crate) not_acted_on: Vec<String>,
    /// The recipe in the spec, which a rollback does not change.
    pub(crate) recipe: Option<Recipe>,
    revision: String,
    stored: Option<Rollout>,
    can_roll_back: bool,
    promote: Option<String>,
    retry: Option<String>,
}

pub(crate) fn hold_of(error: &Error) -> Hold {
    let reason =
        if matches!(error, Error::Missing(_)) { Reason::MissingReference } else { Reason::ReconcileFailed };
    Hold::new(reason, error.to_string())
}

impl Unit {
    fn new(id: ResourceId, meta: &ObjectMeta, status: Option<&Status>, kind: Kind, claim: Claimant) -> Self {
        let annotation = |key| meta.annotations.as_ref()?.get(key).cloned();
        Self {
            id,
            uid: meta.uid.clone().unwrap_or_default(),
            kind,
            claim,
            driver: None,
            policy: Policy::default(),
            fault: None,
            lost_selector: false,
            not_acted_on: Vec::new(),
            recipe: None,
            revision: String::new(),
            stored: status
                .and_then(|status| status.rollout.clone())
                .filter(|_| kind != Kind::PolicyVgpuManager),
            can_roll_back: false,
            promote: annotation(keys::PROMOTE),
            retry: annotation(keys::RETRY),
        }
    }

    pub(crate) fn release(&self) -> Release<'_> {
        let mut release = Release::default();
        release.revision = &self.revision;
        release.stored = self.stored.as_ref();
        release.can_roll_back = self.can_roll_back;
        release.promote = self.promote.as_deref();
        release.retry = self.retry.as_deref();
        release
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.claim.grip == Grip::Retired
    }

    /// The value of the owner label on its nodes.
    pub(crate) fn owner_label(&self) -> Option<&str> {
        (!self.kind.is_policy()).then_some(&self.id.name)
    }

    /// Records the first fault. A driver that is already dormant or retired stays so.
    fn fail(&mut self, grip: Grip, hold: Hold) {
        self.fault.get_or_insert(hold);
        if matches!(self.claim.grip, Grip::Active | Grip::Frozen) {
            self.claim.grip = grip;
        }
    }

    /// A field that cannot be read is a fault, so no node starts. Those in flight finish under the rest.
    fn set_policy(&mut self, path: &str, given: &UpgradePolicy, mode: Option<Mode>) {
        let mut readable = serde_json::to_value(given).unwrap_or_default();
        while let Ok(given) = UpgradePolicy::deserialize(&readable) {
            let error = match Policy::new(&given) {
                Ok(policy) => {
                    self.policy = mode.into_iter().fold(policy, Policy::with_mode);
                    break;
                }
                Err(error) => error,
            };
            self.lost_selector |= error.field.ends_with("podSelector");
            let removed =
                error.field.split(['.', '[']).next().and_then(|field| remove(&mut readable, &[field]));
            self.fail(Grip::Frozen, hold_of(&error.under(path).into()));
            if removed.is_none() {
                break;
            }
        }
        if self.kind.is_vgpu_host() {
            self.policy = std::mem::take(&mut self.policy).for_vgpu_hosts();
        }
    }

    /// Describes an active driver, or what it has been rolled back to.
    fn set_driver(
        &mut self,
        unreadable: &Option<FieldError>,
        site: &Site,
        describe: impl FnOnce() -> Result<Driver, FieldError>,
    ) {
        if self.claim.grip != Grip::Active {
            return;
        }
        let described = unreadable.clone().map_or_else(describe, Err).map_err(Error::from);
        match described.and_then(|driver| Ok((driver.recipe.revision(site)?, driver))) {
            Ok((revision, mut driver)) => {
                self.revision = revision;
                self.not_acted_on.append(&mut driver.not_acted_on);
                self.recipe = Some(driver.recipe.clone());
                let last_ready = self.stored.as_ref().and_then(|stored| {
                    serde_json::from_str::<Recipe>(stored.last_ready.as_ref()?.pod.as_ref()?).ok()
                });
                self.can_roll_back = last_ready.as_ref().is_some_and(|recipe| *recipe != driver.recipe);
                if let Some(recipe) = last_ready.filter(|_| self.release().is_rolled_back()) {
                    driver.recipe = recipe;
                }
                self.driver = Some(driver);
            }
            Err(error) => self.fail(Grip::Frozen, hold_of(&error)),
        }
    }

    pub(crate) fn of_nvidia_driver(
        resource: &Resource<NvidiaDriver>,
        gate: Gate,
        host_root: &str,
        objects: &Objects,
    ) -> Self {
        let (meta, spec) = (resource.meta(), &resource.object.spec);
        let id = ResourceId { kind: ResourceKind::NvidiaDriver, name: meta.name.clone().unwrap_or_default() };
        let rank = if spec.default == Some(true) { Rank::Default } else { Rank::Selector };
        let mut unit = Self::new(
            id,
            meta,
            resource.status.as_ref(),
            Kind::of(&resource.object),
            Claimant::new(rank, Scheduling::default()),
        );
        if meta.deletion_timestamp.is_some() {
            unit.claim.grip = Grip::Retired;
        } else if let Some(cause) = gate.closed_because() {
            unit.fail(Grip::Dormant, Hold::new(Reason::NoConfiguration, cause));
        } else {
            match selection(&resource.object, objects) {
                Ok(selects) => unit.claim.selects = selects,
                Err(hold) => unit.fail(Grip::Blind, hold),
            }
        }
        let given = spec.upgrade_policy.clone().unwrap_or_default();
        let host = unit.kind.is_vgpu_host();
        if host && spec.upgrade_policy.is_some() && given.auto_upgrade != Some(false) {
            unit.not_acted_on.push("spec.upgradePolicy.autoUpgrade: a vGPU host manager is replaced only when its pod is deleted".into());
        }
        unit.set_policy("spec.upgradePolicy", &given, host.then_some(Mode::Manual));
        unit.set_driver(&resource.unreadable, &objects.site, || {
            Driver::of_nvidia_driver(&resource.object, host_root)
        });
        unit
    }

    /// The driver and the vGPU manager of a ClusterPolicy. One that it does not run is retired.
    pub(crate) fn of_policy(
        resource: &Resource<ClusterPolicy>,
        in_force: bool,
        host_root: &str,
        site: &Site,
    ) -> [Self; 2] {
        let (policy, spec) = (&resource.object, &resource.object.spec);
        let id = ResourceId {
            kind: ResourceKind::ClusterPolicy,
            name: policy.metadata.name.clone().unwrap_or_default(),
        };
        let sandbox = spec.sandbox_workloads.as_ref().is_some_and(|sandbox| sandbox.enabled == Some(true));
        let runs_own = in_force && !delegates(policy);
        let runs_manager = runs_own
            && sandbox
            && spec.vgpu_manager.as_ref().is_some_and(|manager| manager.enabled == Some(true));
        let runs_driver = runs_own && spec.driver.as_ref().is_none_or(|driver| driver.enabled != Some(false));
        let unit = |kind, runs: bool, workloads| {
            let mut claim = Claimant::new(Rank::Policy, Scheduling::default());
            (claim.workloads, claim.grip) = (workloads, if runs { Grip::Active } else { Grip::Retired });
            Self::new(id.clone(), resource.meta(), resource.status.as_ref(), kind, claim)
        };

        let workloads =
            if runs_manager { &[Workload::Container, Workload::VmPassthrough] } else { Workload::ALL };
        let mut driver = unit(Kind::PolicyDriver, runs_driver, workloads);
        let given = spec.driver.as_ref().and_then(|driver| driver.upgrade_policy.clone()).unwrap_or_default();
        let automatic = given.auto_upgrade == Some(true);
        if automatic && sandbox && runs_driver {
            driver.not_acted_on.push(
                "spec.driver.upgradePolicy.autoUpgrade: automatic upgrades are off with sandbox workloads"
                    .into(),
            );
        }
        driver.set_policy(
            "spec.driver.upgradePolicy",
            &given,
            (!automatic || sandbox).then_some(Mode::Manual),
        );
        driver.set_driver(&resource.unreadable, site, || {
            Driver::of_policy_driver(policy, host_root, &site.fallbacks)
        });

        let mut manager = unit(Kind::PolicyVgpuManager, runs_manager, &[Workload::VmVgpu]);
        let shared = spec.daemonsets.clone().unwrap_or_default();
        let limit =
            shared.rolling_update.and_then(|update| update.max_unavailable).filter(|limit| !limit.is_empty());
        let mut rolling = UpgradePolicy::default();
        rolling.max_parallel_upgrades = Some(0);
        rolling.max_unavailable = Some(limit.map_or(IntOrString::Int(1), IntOrString::String));
        let mode = if shared.update_strategy == Some(UpdateStrategy::OnDelete) {
            Mode::Manual
        } else {
            Mode::WhenIdle
        };
        manager.set_policy("spec.daemonsets.rollingUpdate", &rolling, Some(mode));
        manager.set_driver(&resource.unreadable, site, || {
            Driver::of_policy_vgpu_manager(policy, host_root, &site.fallbacks)
        });
        [driver, manager]
    }
}

/// The nodes that an NVIDIADriver selects.
fn selection(driver: &NvidiaDriver, objects: &Objects) -> Result<Scheduling, Hold> {
    let (name, spec) = (driver.metadata.name.as_deref().unwrap_or_default(), &driver.spec);
    let invalid = |field: &'static str| move |error| hold_of(&FieldError::new(field, error).into());
    let selector =
        Scheduling::new(spec.node_selector.as_ref(), None).map_err(invalid("spec.nodeSelector"))?;
    let selects = Scheduling::new(spec.node_selector.as_ref(), spec.node_affinity.as_ref())
        .map_err(invalid("spec.nodeAffinity"))?;
    let conflict = |message: String| Err(Hold::new(Reason::ConflictingNodeSelector, message));
    // Selecting on what the operator writes would move nodes back and forth.
    if let Some(key) = selects.keys().find(|key| [keys::OWNER, keys::POOL, keys::UPGRADE_STATE].contains(key))
    {
        return conflict(format!(
            "NVIDIADriver {name:?} nodeSelector cannot use reserved label {key:?}; select on a label of your own"
        ));
    }
    if spec.default != Some(true) {
        return Ok(selects);
    }
    if !selector.selector().is_empty() {
        return conflict(format!(
            "default NVIDIADriver {name:?} cannot use nodeSelector; remove it, or unset spec.default"
        ));
    }
    let defaults = objects.drivers.iter().filter(|(_, other)| {
        other.object.spec.default == Some(true) && other.meta().deletion_timestamp.is_none()
    });
    match defaults.clone().min_by_key(|(name, other)| (&other.meta().creation_timestamp, *name)) {
        Some((oldest, _)) if oldest != name => {
            let names = defaults.map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(" ");
            let message = format!(
                "multiple default NVIDIADrivers found: [{names}]; {oldest} is the oldest and stays in force, so unset spec.default here"
            );
            Err(Hold::new(Reason::ReconcileFailed, message))
        }
        _ => Ok(selects),
    }
}
