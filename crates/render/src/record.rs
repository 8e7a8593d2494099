//! What the operator remembers on a DaemonSet.

use std::collections::BTreeMap;

use gpu_driver_api::keys;
use gpu_driver_placement::Pool;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{NodeSelectorTerm, PodSpec, PodTemplateSpec};
use serde::{Deserialize, Serialize};

use crate::fingerprint;
use crate::pod::placement::{narrowed, required_terms, requirement};

/// The value of [`keys::DAEMON_SET_RECORD`]. Fields may be added, with defaults, but never changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Record {
    /// The pool that the DaemonSet serves.
    pub pool: Pool,
    /// The placement that it had when it was taken over. It also selects nodes that match this and have
    /// no pool label, because the DaemonSet controller may see its change before the nodes' labels.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inherited: Vec<NodeSelectorTerm>,
    /// Whether it does without the deploy label. Earlier releases selected on that too, and left the pool label
    /// on nodes where it is off. Those would get a pod if it were dropped before they have left the pool.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ignores_deploy_label: bool,
    /// Since when just its nodes have had the pool label, in Unix seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub labelled_since: Option<i64>,
    /// Set while the driver of its template is not proven.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trial: Option<Box<Trial>>,
    /// Maps our install fingerprint to the `DRIVER_CONFIG_DIGEST` that NVIDIA's operator gave the same install.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) digests: BTreeMap<String, String>,
    /// The fingerprint of the ConfigMaps and Secrets at takeover, which inherited pods are taken to have.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) inherited_contents: String,
    pub(crate) contents: String,
    /// The fingerprint of the first module parameters that it had. Any others are a part of its digest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) first_parameters: Option<String>,
    /// Whether the spec names the manager's image.
    pub(crate) names_manager: bool,
    /// By container, the image that its resource got when it last named no version for it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) default_images: BTreeMap<String, String>,
    /// The fingerprint of what was last written, and the generation that it made.
    applied: String,
    generation: i64,
}

/// The part of a [`Record`] that lasts from a change of the driver until that is proven.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Trial {
    /// The last template that has worked.
    pub(crate) proven: PodTemplateSpec,
    /// Whether the API server is given the proven template.
    pub is_enforced: bool,
    /// Only as stored: the template that is on trial.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) next: Option<PodTemplateSpec>,
}

impl Record {
    /// The record on a DaemonSet, if the operator has written it.
    pub fn read(set: &DaemonSet) -> Option<Self> {
        serde_json::from_str(set.metadata.annotations.as_ref()?.get(keys::DAEMON_SET_RECORD)?).ok()
    }

    /// The record on a DaemonSet, or the one with which to take it over.
    pub fn of(set: &DaemonSet) -> Self {
        let spec = gpu_driver_model::pod_spec(set);
        let record = Self::read(set).unwrap_or_else(|| Self {
            pool: spec
                .and_then(|spec| spec.node_selector.as_ref())
                .map(Pool::selected_by)
                .unwrap_or_default(),
            ..Self::default()
        });
        let ours = spec
            .map(gpu_driver_model::Scheduling::from)
            .is_some_and(|placement| placement.keys().any(|key| key == keys::POOL));
        // A selector is inherited only at the takeover. Later edits by hand are undone.
        if ours || !record.applied.is_empty() {
            record
        } else {
            Self { inherited: spec.map(terms).unwrap_or_default(), labelled_since: None, ..record }
        }
    }

    /// The record of a DaemonSet that is to be created.
    pub(crate) fn new() -> Self {
        Self { ignores_deploy_label: true, ..Self::default() }
    }

    /// Whether the DaemonSet follows the operator's labels.
    pub fn is_adopted(&self) -> bool {
        !self.applied.is_empty()
    }

    pub(crate) fn disowned(mut self) -> Self {
        // The next owner may change the images, and a takeover keeps what runs.
        self.default_images.clear();
        self.trial = None;
        self.ignores_deploy_label = false;
        Self { applied: String::new(), generation: 0, inherited: Vec::new(), labelled_since: None, ..self }
    }

    pub(crate) fn write(&self, set: &mut DaemonSet) {
        let text = serde_json::to_string(self).unwrap_or_default();
        set.metadata.annotations.get_or_insert_default().insert(keys::DAEMON_SET_RECORD.into(), text);
    }

    /// `wanted` with this record on it, or `None` if `live` is that already.
    ///
    /// The API server fills in defaults, so objects cannot be compared. Instead the record holds the
    /// generation that our write made: any other means that someone has edited the spec.
    pub(crate) fn stamp(mut self, mut wanted: DaemonSet, live: Option<&DaemonSet>) -> Option<DaemonSet> {
        let generation = live.and_then(|live| live.metadata.generation).unwrap_or(0);
        let applied = fingerprint(&(&wanted.spec, &wanted.metadata.labels, &wanted.metadata.annotations));
        // A write that changes only metadata does not raise the generation, so the recorded one may be too high.
        let same_spec = self.applied == applied && self.generation >= generation;
        self.generation = if same_spec { generation } else { generation + 1 };
        self.applied = applied;
        self.write(&mut wanted);

        let Some(live) = live else { return Some(wanted) };
        let holds = |live: &Option<BTreeMap<String, String>>, wanted: &Option<BTreeMap<String, String>>| {
            wanted
                .iter()
                .flatten()
                .all(|(key, value)| live.as_ref().and_then(|live| live.get(key)) == Some(value))
        };
        if holds(&live.metadata.labels, &wanted.metadata.labels)
            && holds(&live.metadata.annotations, &wanted.metadata.annotations)
        {
            return None;
        }
        wanted.metadata.resource_version.clone_from(&live.metadata.resource_version);
        wanted.metadata.finalizers.clone_from(&live.metadata.finalizers);
        Some(wanted)
    }
}

/// A pod's node selector and required affinity, as affinity terms alone.
fn terms(spec: &PodSpec) -> Vec<NodeSelectorTerm> {
    let selector = spec.node_selector.iter().flatten().map(|(key, value)| requirement(key, "In", &[value]));
    narrowed(required_terms(spec), &selector.collect::<Vec<_>>())
}
