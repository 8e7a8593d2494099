//! The driver DaemonSets that exist: whose they are, and whether they are as they should be.

use std::collections::BTreeMap;

use gpu_driver_api::keys;
use gpu_driver_model::{Scheduling, pod_spec};
use gpu_driver_placement::{Grip, Pool, Split, is_observed, workload_fingerprint};
use gpu_driver_render::{Currency, Kind, Live, PrePull, Record, adopt, pool_label, render};
use gpu_driver_upgrade::Hold;
use k8s_openapi::api::apps::v1::DaemonSet;

use crate::cluster::{Entry, Objects};
use crate::units::{Unit, hold_of};

/// A driver DaemonSet that exists.
#[derive(Clone, Debug)]
pub(crate) struct LiveSet {
    pub(crate) name: String,
    pub(crate) uid: String,
    /// The pool label of its nodes.
    pub(crate) label: String,
    /// `None` if none of our resources owns it.
    pub(crate) unit: Option<usize>,
    pub(crate) record: Record,
    pub(crate) image: String,
    /// The ServiceAccount of its pods.
    pub(crate) account: Option<String>,
    pub(crate) currency: Currency,
    pub(crate) scheduling: Scheduling,
    pub(crate) pre_pull_id: String,
    /// What it must be replaced with.
    pub(crate) write: Option<Box<DaemonSet>>,
    /// Whether that write makes its pods outdated.
    pub(crate) outdates_pods: bool,
    /// Why it cannot be rendered, though other pools of its driver may.
    pub(crate) fault: Option<Hold>,
    pub(crate) observed: bool,
    pub(crate) deleting: bool,
    /// A companion that its pods need has yet to be created.
    pub(crate) lacks_companion: bool,
}

fn image(set: &DaemonSet) -> &str {
    pod_spec(set).and_then(|spec| spec.containers.first()?.image.as_deref()).unwrap_or_default()
}

fn workload(set: &DaemonSet) -> Option<&str> {
    workload_fingerprint(&set.spec.as_ref()?.template)
}

impl LiveSet {
    pub(crate) fn new(
        set: &DaemonSet,
        units: &[Unit],
        objects: &Objects,
        entries: &BTreeMap<String, Entry>,
    ) -> Self {
        let (name, uid) =
            (set.metadata.name.clone().unwrap_or_default(), set.metadata.uid.clone().unwrap_or_default());
        let owner =
            set.metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
        let is_vgpu_manager = name.starts_with(keys::POLICY_VGPU_MANAGER_APP);
        let unit = units.iter().position(|unit| {
            owner.is_some_and(|owner| owner.uid == unit.uid)
                && (!unit.kind.is_policy() || (unit.kind == Kind::PolicyVgpuManager) == is_vgpu_manager)
        });
        let mut record = Record::of(set);
        if !record.is_adopted() && record.pool.os_tag.is_empty() {
            record.pool.os_tag = os_tag_served(set, &uid, entries);
        }
        let revisions: Vec<_> =
            objects.revisions.values().filter(|revision| revision.owner_uid == uid).collect();
        let mut live = Self {
            label: pool_label(&name),
            unit,
            image: image(set).into(),
            account: pod_spec(set).and_then(|spec| spec.service_account_name.clone()),
            currency: Currency::of(Live::new(set, &record, &revisions)),
            scheduling: Scheduling::from(set),
            pre_pull_id: PrePull(set).id(),
            write: None,
            outdates_pods: false,
            fault: None,
            observed: is_observed(set),
            deleting: set.metadata.deletion_timestamp.is_some(),
            lacks_companion: false,
            name,
            uid,
            record,
        };
        let Some(unit) = unit.map(|index| &units[index]).filter(|_| !live.deleting) else { return live };
        let rivals = units.iter().any(|other| other.kind.is_policy() && other.claim.grip == Grip::Active);
        match live.render(&live.record, unit, objects) {
            Some(Ok(write)) => live.write = write,
            Some(Err(fault)) => live.fault = Some(fault),
            None if unit.driver.is_some()
                || unit.is_retired()
                || (unit.claim.grip == Grip::Dormant && rivals) =>
            {
                live.write = adopt(set, &live.record, unit.kind, &unit.id.name).map(Box::new);
            }
            None => {}
        }
        live.outdates_pods = live.write.as_deref().is_some_and(|write| {
            image(write) != image(set) || workload(set).is_some_and(|now| workload(write) != Some(now))
        });
        live
    }

    /// The write that gives it `record` and its driver's current pod. `None` if its driver is not
    /// rendered, or no longer has such a pool.
    pub(crate) fn render(
        &self,
        record: &Record,
        unit: &Unit,
        objects: &Objects,
    ) -> Option<Result<Option<Box<DaemonSet>>, Hold>> {
        let (driver, set) = unit.driver.as_ref().zip(objects.sets.get(&self.name))?;
        let unknown_os = record.pool.os_tag.is_empty() && !driver.recipe.suits_any_os();
        if unknown_os || record.pool.kernel.is_some() != (driver.recipe.split(&objects.site) == Split::Kernel)
        {
            return None;
        }
        let revisions: Vec<_> =
            objects.revisions.values().filter(|revision| revision.owner_uid == self.uid).collect();
        let rendered =
            render(driver, &record.pool, &objects.site, Some(Live::new(&set.0, record, &revisions)));
        Some(rendered.map(|rendered| rendered.write.map(Box::new)).map_err(|error| hold_of(&error)))
    }

    /// Whether its template, or the DaemonSet controller's idea of it, is about to change.
    pub(crate) fn is_settling(&self) -> bool {
        self.write.is_some() || !self.observed
    }

    /// Whether a change of a node's pool label now moves its pod.
    pub(crate) fn follows_labels(&self) -> bool {
        self.record.is_adopted() && self.observed && !self.deleting
    }
}

/// A ClusterPolicy's DaemonSet from NVIDIA's operator names no OS. Its image was built for that of one
/// of its nodes.
fn os_tag_served(set: &DaemonSet, uid: &str, entries: &BTreeMap<String, Entry>) -> String {
    let has_pod = |entry: &&Entry| {
        entry.own_pods.iter().any(|pod| pod.driver.as_ref().is_some_and(|driver| driver.owner_uid == uid))
    };
    let nodes = entries.values().filter(has_pod).filter_map(|entry| entry.node.as_ref());
    let tags: Vec<_> = nodes
        .filter_map(|node| Pool::of(node, Split::Os))
        .map(|pool| pool.os_tag)
        .filter(|tag| !tag.is_empty())
        .collect();
    let suffix =
        image(set).rsplit_once(':').and_then(|(_, tag)| tag.rsplit_once('-')).map(|(_, suffix)| suffix);
    let built_for = tags.iter().find(|tag| image(set).ends_with(&format!("-{tag}"))).or(tags.first());
    built_for.map(String::as_str).or(suffix).unwrap_or_default().into()
}
