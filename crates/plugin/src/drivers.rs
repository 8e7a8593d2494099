//! The resources that run a driver, and choosing one by name.

use gpu_driver_api::{
    ClusterPolicy, DriverType, NvidiaDriver, Reason, Rollout, State, Status, UpgradePolicy, keys,
};
use gpu_driver_decide::{Resource, ResourceId, ResourceKind};
use gpu_driver_node::send;
use gpu_driver_placement::{active_policy, delegated_upgrade_policy};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta};
use kube::api::ListParams;
use kube::{Client, ResourceExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Error;

const NOT_INSTALLED: &str =
    "this cluster has no NVIDIADriver or ClusterPolicy CRD; check --context, or install the operator";

/// An NVIDIADriver or a ClusterPolicy, in what they have in common.
#[derive(Clone, Debug)]
pub(crate) struct Driver {
    pub(crate) id: ResourceId,
    pub(crate) meta: ObjectMeta,
    pub(crate) policy: UpgradePolicy,
    /// Whether that is the ClusterPolicy's, because it has none of its own.
    pub(crate) has_delegated_policy: bool,
    pub(crate) status: Option<Status>,
    /// The Secrets whose contents are part of its driver.
    pub(crate) secrets: Vec<String>,
    /// False for a ClusterPolicy that leaves drivers to others.
    pub(crate) runs_driver: bool,
    /// Whether it is for vGPU hosts, which get no components.
    pub(crate) is_for_hosts: bool,
}

fn named(names: [Option<&String>; 2]) -> Vec<String> {
    names.into_iter().flatten().filter(|name| !name.is_empty()).cloned().collect()
}

impl Driver {
    pub(crate) fn of_nvidia_driver<'a>(
        resource: &Resource<NvidiaDriver>,
        policies: impl Iterator<Item = &'a Resource<ClusterPolicy>>,
    ) -> Self {
        let delegated =
            active_policy(policies.map(|policy| &policy.object)).and_then(delegated_upgrade_policy);
        let (meta, spec) = (&resource.object.metadata, &resource.object.spec);
        let licence = spec.licensing_config.as_ref().and_then(|licence| licence.secret_name.as_ref());
        Self {
            id: ResourceId { kind: ResourceKind::NvidiaDriver, name: resource.object.name_any() },
            meta: meta.clone(),
            has_delegated_policy: spec.upgrade_policy.is_none() && delegated.is_some(),
            policy: spec.upgrade_policy.clone().or(delegated).unwrap_or_default(),
            status: resource.status.clone(),
            secrets: named([spec.secret_env.as_ref(), licence]),
            runs_driver: true,
            is_for_hosts: spec.driver_type == Some(DriverType::VgpuHostManager),
        }
    }
}

impl From<&Resource<ClusterPolicy>> for Driver {
    fn from(resource: &Resource<ClusterPolicy>) -> Self {
        let (meta, driver) =
            (&resource.object.metadata, resource.object.spec.driver.clone().unwrap_or_default());
        let licence = driver.licensing_config.as_ref().and_then(|licence| licence.secret_name.as_ref());
        let own = driver.use_nvidia_driver_crd != Some(true) && driver.enabled != Some(false);
        let status = resource.status.as_ref();
        Self {
            id: ResourceId { kind: ResourceKind::ClusterPolicy, name: resource.object.name_any() },
            meta: meta.clone(),
            secrets: if own { named([driver.secret_env.as_ref(), licence]) } else { Vec::new() },
            policy: driver.upgrade_policy.unwrap_or_default(),
            has_delegated_policy: false,
            status: status.cloned(),
            is_for_hosts: false,
            runs_driver: status.is_some_and(|status| status.nodes.is_some())
                || (own && status.is_none_or(|status| status.state != State::Ignored)),
        }
    }
}

impl Driver {
    pub(crate) fn rollout(&self) -> Option<&Rollout> {
        self.status.as_ref()?.rollout.as_ref()
    }

    pub(crate) fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.as_ref()?.conditions.iter().find(|condition| condition.type_ == kind)
    }

    /// Whether the operator has updated its status since the last change of its spec and the last retry.
    pub(crate) fn is_observed(&self) -> bool {
        let retry = self.meta.annotations.as_ref().and_then(|all| all.get(keys::RETRY));
        let retry_pending =
            retry.is_some() && self.rollout().is_some_and(|rollout| rollout.retried.as_ref() != retry);
        self.status.as_ref().is_some_and(|status| status.observed_generation == self.meta.generation)
            && (!retry_pending || self.fault().is_some())
    }

    /// Whether the operator remembers an upgrade policy for it that no resource has any more.
    pub(crate) fn keeps_former_policy(&self) -> bool {
        let mut notes = self.status.iter().flat_map(|status| &status.not_acted_on);
        notes.any(|note| note.starts_with("spec.upgradePolicy is unset and no ClusterPolicy delegates"))
    }

    pub(crate) fn is_disabled(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.state == State::Disabled)
    }

    /// What is wrong with the resource itself, so that no node can start until a person acts.
    pub(crate) fn fault(&self) -> Option<(Reason, &str)> {
        use Reason::*;
        let error = self.condition("Error").filter(|error| error.status == "True")?;
        if self.status.as_ref().and_then(component_fault).is_some() {
            return None;
        }
        let reason = if self.is_disabled() { NoConfiguration } else { Reason::parse(&error.reason)? };
        matches!(
            reason,
            NoConfiguration | ReconcileFailed | MissingReference | ConflictingNodeSelector | FieldsLost
        )
        .then_some((reason, &error.message))
    }
}

/// Whether a person means this resource by `name`: its own, or that with its kind in front.
pub(crate) fn answers_to(id: &ResourceId, name: &str) -> bool {
    let Some((kind, name)) = name.split_once('/') else { return id.name == name };
    let (api, kind) = (id.kind.api(), kind.split('.').next().unwrap_or(kind).to_lowercase());
    let short = id.kind == ResourceKind::NvidiaDriver && ["nvd", "nvdriver", "nvdrivers"].contains(&&*kind);
    id.name == name && (short || kind == api.plural || kind == api.kind.to_lowercase())
}

/// The reason of a resource's error, if that is a component's. Such an error holds no driver up.
pub(crate) fn component_fault(status: &Status) -> Option<Reason> {
    let error = status.conditions.iter().find(|it| it.type_ == "Error" && it.status == "True")?;
    let is_of_component = error.message.starts_with("Failed to reconcile ") && !status.components.is_empty();
    Reason::parse(&error.reason).filter(|_| is_of_component)
}

#[derive(Deserialize)]
pub(crate) struct List<T> {
    pub(crate) items: Vec<T>,
}

/// Every resource of a kind, or `None` if the cluster does not have the kind.
async fn list_kind<T: DeserializeOwned>(
    client: &Client,
    kind: ResourceKind,
) -> Result<Option<Vec<Resource<T>>>, Error> {
    match send::<List<_>>(client, kind.requests().list(&ListParams::default())).await {
        Ok(list) => Ok(Some(list.items)),
        Err(error) if error.code() == Some(404) => Ok(None),
        Err(error) => Err(Error::during(format!("list {}", kind.crd_name()))(error)),
    }
}

/// Every NVIDIADriver, then every ClusterPolicy.
pub(crate) async fn list(client: &Client) -> Result<Vec<Driver>, Error> {
    let (drivers, policies) = tokio::try_join!(
        list_kind::<NvidiaDriver>(client, ResourceKind::NvidiaDriver),
        list_kind::<ClusterPolicy>(client, ResourceKind::ClusterPolicy),
    )?;
    if drivers.is_none() && policies.is_none() {
        return Err(Error::NotFound(NOT_INSTALLED.into()));
    }
    Ok(drivers
        .iter()
        .flatten()
        .map(|driver| Driver::of_nvidia_driver(driver, policies.iter().flatten()))
        .chain(policies.iter().flatten().map(Driver::from))
        .collect())
}

fn names<'a>(drivers: impl Iterator<Item = &'a Driver>) -> String {
    drivers.map(|driver| driver.id.to_string()).collect::<Vec<_>>().join(", ")
}

/// The driver with this name or, without one, the only driver.
pub(crate) fn choose<'a>(all: &'a [Driver], name: Option<&str>) -> Result<&'a Driver, Error> {
    let running = || all.iter().filter(|driver| driver.runs_driver);
    let problem = match name {
        Some(name) => match all.iter().find(|driver| answers_to(&driver.id, name)) {
            Some(driver) if driver.runs_driver => return Ok(driver),
            Some(policy) => format!("{} runs no driver of its own", policy.id),
            None => format!("there is no driver {name:?}"),
        },
        None => match running().filter(|driver| !driver.is_disabled()).collect::<Vec<_>>()[..] {
            [only] => return Ok(only),
            [] => "no driver is in use".into(),
            _ => "there are several drivers".into(),
        },
    };
    Err(Error::NotFound(match running().next() {
        Some(_) => format!("{problem}; name one of: {}", names(running())),
        None => format!("{problem}; create an NVIDIADriver"),
    }))
}
