//! A DaemonSet whose template has yet to be proven, and the pods that stand in for its own meanwhile.
//!
//! A DaemonSet has one template, and its controller removes pods from the nodes that this does not select. So the
//! new template is held back by a rule that only the scheduler reads: a topology spread constraint, which rules
//! out every node that lacks its label. On such a node the DaemonSet's pod stays unscheduled. Given a second
//! pod there that is bound, the controller keeps that one and deletes its own.

use gpu_driver_api::keys;
use gpu_driver_placement::workload_fingerprint;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Pod, PodSpec, PodTemplateSpec, Toleration, TopologySpreadConstraint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::{Deserialize, Serialize};

use crate::takeover::settings;
use crate::{fingerprint, names};

/// A quarter of what Kubernetes allows for all annotations of an object.
const MOST_BYTES: usize = 64 * 1024;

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

/// The part of a [`Record`](crate::Record) that lasts from a change of the driver until that is proven.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Trial {
    /// The last template that has worked.
    proven: PodTemplateSpec,
    /// Whether the new template's pods are scheduled only on nodes with its [`Trial::node_label`].
    pub is_enforced: bool,
}

impl Trial {
    /// The trial of whatever replaces the template of `proven`. `None` if that is too large to keep.
    pub fn after(proven: &DaemonSet) -> Option<Self> {
        let mut proven = proven.spec.as_ref()?.template.clone();
        lift(&mut proven);
        let fits = serde_json::to_string(&proven).is_ok_and(|text| text.len() <= MOST_BYTES);
        fits.then_some(Self { proven, is_enforced: false })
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

    /// The label that a node needs for a pod whose [`keys::TRIAL`] label has this value.
    pub fn node_label(workload: &str) -> String {
        format!("{}{workload}", keys::TRIAL_NODE_PREFIX)
    }

    /// The proven driver's pod for `node`, in place of the pod of `set` that waits there and has the UID `held`.
    /// It is placed, and runs under the account, as `set` now says.
    pub fn stand_in(&self, set: &DaemonSet, node: &str, held: &str) -> Option<Pod> {
        let (name, present) = (set.metadata.name.as_ref()?, gpu_driver_model::pod_spec(set)?);
        let PodTemplateSpec { metadata, spec } = self.proven.clone();
        let ObjectMeta { labels, mut annotations, .. } = metadata?;
        // Without a fingerprint or a revision, a pod of NVIDIA's template could pass for a current one.
        let workload = annotations.get_or_insert_default().entry(keys::WORKLOAD_FINGERPRINT.into());
        workload.or_insert_with(|| "inherited".into());
        let owner = OwnerReference {
            api_version: "apps/v1".into(),
            kind: "DaemonSet".into(),
            name: name.clone(),
            uid: set.metadata.uid.clone()?,
            controller: Some(true),
            block_owner_deletion: None,
        };
        let built_in = TOLERATED.map(|(key, effect)| Toleration {
            key: Some(key.into()),
            operator: Some("Exists".into()),
            effect: Some(effect.into()),
            ..Toleration::default()
        });
        let mut affinity = present.affinity.clone();
        affinity.iter_mut().for_each(|affinity| affinity.node_affinity = None);
        Some(Pod {
            metadata: ObjectMeta {
                // The same request twice makes one pod.
                name: Some(names::safe(&format!("{name}-{}", fingerprint(&held).get(..8)?))),
                namespace: set.metadata.namespace.clone(),
                labels,
                annotations,
                owner_references: Some(vec![owner]),
                ..ObjectMeta::default()
            },
            spec: Some(PodSpec {
                node_name: Some(node.into()),
                node_selector: present.node_selector.clone(),
                affinity,
                tolerations: Some(present.tolerations.iter().flatten().cloned().chain(built_in).collect()),
                service_account_name: present.service_account_name.clone(),
                service_account: None,
                ..spec?
            }),
            status: None,
        })
    }
}

/// Keeps the pods of `template` off the nodes that lack its label.
pub(crate) fn enforce(template: &mut PodTemplateSpec) {
    let workload = workload_fingerprint(template).unwrap_or_default().to_owned();
    // With no selector it counts no pods, so all that it asks of a node is the label.
    let constraint = TopologySpreadConstraint {
        topology_key: Trial::node_label(&workload),
        max_skew: 1,
        when_unsatisfiable: "DoNotSchedule".into(),
        ..TopologySpreadConstraint::default()
    };
    template.spec.get_or_insert_default().topology_spread_constraints = Some(vec![constraint]);
    template
        .metadata
        .get_or_insert_default()
        .labels
        .get_or_insert_default()
        .insert(keys::TRIAL.into(), workload);
}

/// Undoes [`enforce`].
pub(crate) fn lift(template: &mut PodTemplateSpec) {
    let labels = template.metadata.as_mut().and_then(|metadata| metadata.labels.as_mut());
    if labels.and_then(|labels| labels.remove(keys::TRIAL)).is_some() {
        template.spec.get_or_insert_default().topology_spread_constraints = None;
    }
}
