//! A DaemonSet whose driver has yet to be proven.
//!
//! What Kubernetes does by itself must give a node the proven driver. So the API server has the proven template, and
//! the new one waits in the record; the operator makes that one's pods. [`as_stored`] and [`as_meant`] convert where
//! a DaemonSet is written and read, and everything in between sees the new template in its usual place.

use gpu_driver_api::keys;
use gpu_driver_placement::workload_fingerprint;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorTerm, Pod, PodSpec, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use crate::pod::placement::{requirement, toleration};
use crate::template::settings;
use crate::{Record, Trial, fingerprint, names, restart};

/// What the DaemonSet controller adds to each of its pods.
const TOLERATED: [(&str, &str); 7] = [
    ("node.kubernetes.io/not-ready", "NoExecute"),
    ("node.kubernetes.io/unreachable", "NoExecute"),
    ("node.kubernetes.io/disk-pressure", "NoSchedule"),
    ("node.kubernetes.io/memory-pressure", "NoSchedule"),
    ("node.kubernetes.io/pid-pressure", "NoSchedule"),
    ("node.kubernetes.io/unschedulable", "NoSchedule"),
    ("node.kubernetes.io/network-unavailable", "NoSchedule"),
];

impl Trial {
    /// The trial of whatever replaces the template of `proven`.
    pub fn after(proven: &DaemonSet) -> Option<Self> {
        Some(Self { proven: proven.spec.as_ref()?.template.clone(), is_enforced: false, next: None })
    }

    /// Whether `set` runs another driver than the proven one. New contents of a ConfigMap or Secret make none,
    /// because a pod of the proven template would read them too.
    pub fn differs_from(&self, set: &DaemonSet) -> bool {
        set.spec.as_ref().is_some_and(|spec| {
            let (new, old) = (&spec.template, &self.proven);
            let same_settings = settings(new).is_some() && settings(new) == settings(old);
            workload_fingerprint(new) != workload_fingerprint(old) && !same_settings
        })
    }

    /// The proven template, placed and under the account as `next` says.
    fn in_place_of(&self, next: &PodTemplateSpec) -> PodTemplateSpec {
        let mut template = self.proven.clone();
        let annotations = template.metadata.get_or_insert_default().annotations.get_or_insert_default();
        // Without a fingerprint, a pod of NVIDIA's template could pass for a current one.
        annotations.entry(keys::WORKLOAD_FINGERPRINT.into()).or_insert_with(|| "inherited".into());
        // With this, every change to the new template is a new generation.
        annotations.insert(keys::TRIAL.into(), fingerprint(next));
        annotations.remove(keys::RESTARTED_AT);
        let PodSpec { node_selector, affinity, tolerations, service_account_name, .. } =
            next.spec.clone().unwrap_or_default();
        template.spec = template.spec.map(|proven| PodSpec {
            node_selector,
            affinity,
            tolerations,
            service_account_name,
            service_account: None,
            ..proven
        });
        template
    }
}

/// What the API server is to be given for `set`.
pub fn as_stored(meant: &DaemonSet) -> DaemonSet {
    let mut set = meant.clone();
    if let Some(mut record) = Record::read(&set)
        && let Some(trial) = record.trial.as_mut().filter(|trial| trial.is_enforced)
        && let Some(spec) = &mut set.spec
    {
        let mut proven = trial.in_place_of(&spec.template);
        restart::carry_over(meant, &mut proven);
        trial.next = Some(std::mem::replace(&mut spec.template, proven));
        record.write(&mut set);
    }
    set
}

/// Undoes [`as_stored`].
pub fn as_meant(mut set: DaemonSet) -> DaemonSet {
    if let Some(mut record) = Record::read(&set)
        && let Some(mut next) = record.trial.as_mut().and_then(|trial| trial.next.take())
    {
        restart::carry_over(&set, &mut next);
        set.spec.get_or_insert_default().template = next;
        record.write(&mut set);
    }
    set
}

/// A pod of `set` as its controller would make one, to follow the pod on `node` that has the UID `predecessor`. It
/// can be scheduled once that has gone. The controller makes none for a node that has one, terminating or not.
pub fn successor(set: &DaemonSet, node: &str, predecessor: &str) -> Option<Pod> {
    let name = set.metadata.name.as_ref()?;
    let PodTemplateSpec { metadata, spec } = set.spec.as_ref()?.template.clone();
    let (ObjectMeta { labels, annotations, .. }, mut spec) = (metadata?, spec?);
    spec.tolerations
        .get_or_insert_default()
        .extend(TOLERATED.map(|(key, effect)| toleration(key, Some(effect))));
    let pinned = NodeSelectorTerm {
        match_fields: Some(vec![requirement("metadata.name", "In", &[node])]),
        match_expressions: None,
    };
    let affinity = spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    affinity.required_during_scheduling_ignored_during_execution =
        Some(NodeSelector { node_selector_terms: vec![pinned] });
    let owner = OwnerReference {
        api_version: "apps/v1".into(),
        kind: "DaemonSet".into(),
        name: name.clone(),
        uid: set.metadata.uid.clone()?,
        controller: Some(true),
        block_owner_deletion: None,
    };
    let metadata = ObjectMeta {
        // The same request twice makes one pod.
        name: Some(names::safe(&format!("{name}-{}", fingerprint(&predecessor).get(..8)?))),
        namespace: set.metadata.namespace.clone(),
        labels,
        annotations,
        owner_references: Some(vec![owner]),
        ..ObjectMeta::default()
    };
    Some(Pod { metadata, spec: Some(spec), status: None })
}

/// Takes out the rule by which the second release kept a template's pods from being scheduled.
pub(crate) fn lift(template: &mut PodTemplateSpec) {
    let labels = template.metadata.as_mut().and_then(|metadata| metadata.labels.as_mut());
    if labels.and_then(|labels| labels.remove(keys::TRIAL)).is_some() {
        template.spec.get_or_insert_default().topology_spread_constraints = None;
    }
}
