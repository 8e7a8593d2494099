use std::collections::BTreeMap;

use gpu_driver_api::keys::GPU_UNHEALTHY;
use k8s_openapi::api::core::v1::Taint;
use serde_json::{Value, json};

use crate::taint::{self, RawTaint};
use crate::{Labels, Node, Sickness};

type Edits = BTreeMap<String, Option<String>>;

/// Changes to one node that are made together or not at all.
///
/// Every setter takes the node as it was read and drops a change that is known to do nothing, so an
/// empty patch means that there is nothing to write.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodePatch {
    labels: Edits,
    annotations: Edits,
    unschedulable: Option<bool>,
    taints: Option<Vec<Taint>>,
    /// The keys of the taints that were added or removed.
    taint_keys: Vec<String>,
    far_dated_taints: Vec<RawTaint>,
    sickness: Option<Option<Box<Sickness>>>,
}

fn edit(edits: &mut Edits, current: &Labels, key: &str, value: Option<&str>) {
    if current.get(key) == value {
        edits.remove(key);
    } else {
        edits.insert(key.into(), value.map(Into::into));
    }
}

fn edited(current: &Labels, edits: &Edits) -> Labels {
    let set = edits.iter().filter_map(|(key, value)| Some((key.as_str(), value.as_deref()?)));
    current.iter().filter(|(key, _)| !edits.contains_key(*key)).chain(set).collect()
}

impl NodePatch {
    /// Sets or removes the node's [`Sickness`]. That is a patch of its status, and so goes with no other change.
    pub fn of_sickness(sickness: Option<Sickness>) -> Self {
        Self { sickness: Some(sickness.map(Box::new)), ..Self::default() }
    }

    /// What it says of the node's GPUs, if it was made by [`Self::of_sickness`].
    pub fn sickness(&self) -> Option<Option<&Sickness>> {
        self.sickness.as_ref().map(Option::as_deref)
    }

    /// Sets a label, or removes it.
    pub fn label(&mut self, node: &Node, key: &str, value: Option<&str>) {
        edit(&mut self.labels, &node.labels, key, value);
    }

    /// Sets an annotation, or removes it.
    ///
    /// A [`Node`] does not show every annotation ([`Node::keeps_annotation`]). A change to one that it hides
    /// cannot be known to do nothing, so it is always written.
    pub fn annotate(&mut self, node: &Node, key: &str, value: Option<&str>) {
        if Node::keeps_annotation(key) || node.annotations.contains(key) {
            edit(&mut self.annotations, &node.annotations, key, value);
        } else {
            self.annotations.insert(key.into(), value.map(Into::into));
        }
    }

    /// Gives the node a taint with this key and effect, or removes those with the key.
    pub fn taint(&mut self, node: &Node, key: &str, effect: Option<&str>) {
        let current = self.taints.as_ref().unwrap_or(&node.taints);
        if current.iter().any(|taint| taint.key == key) != effect.is_some() {
            let added =
                effect.map(|effect| Taint { key: key.into(), effect: effect.into(), ..Taint::default() });
            self.taints =
                Some(current.iter().filter(|taint| taint.key != key).cloned().chain(added).collect());
            self.taint_keys.push(key.into());
            self.far_dated_taints = node.far_dated_taints.to_vec();
        }
    }

    /// Only [`crate::cordon`] may do this, so that no cordon changes without its record.
    pub(crate) fn set_unschedulable(&mut self, node: &Node, value: bool) {
        self.unschedulable = (node.unschedulable != value).then_some(value);
    }

    /// Adds the changes of `later`, which win over this patch's.
    pub fn merge(&mut self, later: Self) {
        self.labels.extend(later.labels);
        self.annotations.extend(later.annotations);
        self.unschedulable = later.unschedulable.or(self.unschedulable);
        self.taints = later.taints.or(self.taints.take());
        self.taint_keys.extend(later.taint_keys);
        self.far_dated_taints.extend(later.far_dated_taints);
    }

    /// Whether it changes nothing.
    pub fn is_empty(&self) -> bool {
        self.labels.is_empty()
            && self.annotations.is_empty()
            && self.unschedulable.is_none()
            && self.taints.is_none()
            && self.sickness.is_none()
    }

    /// Whether it changes nothing but labels, annotations and taints with these keys.
    pub fn changes_only(&self, keys: &[&str]) -> bool {
        let mut changed = self.labels.keys().chain(self.annotations.keys()).chain(&self.taint_keys);
        self.unschedulable.is_none()
            && self.sickness.is_none()
            && changed.all(|key| keys.contains(&key.as_str()))
    }

    /// Whether it sets or removes this label.
    pub fn changes_label(&self, key: &str) -> bool {
        self.labels.contains_key(key)
    }

    /// The value that it gives a label, if it sets one.
    pub fn new_label(&self, key: &str) -> Option<&str> {
        self.labels.get(key)?.as_deref()
    }

    /// Changes a copy of the node as the API server would.
    pub fn apply(&self, node: &mut Node) {
        node.labels = edited(&node.labels, &self.labels);
        node.annotations = edited(&node.annotations, &self.annotations);
        let untouched = node.other_annotations.iter().filter(|(key, _)| !self.annotations.contains_key(*key));
        node.other_annotations = untouched.collect();
        node.unschedulable = self.unschedulable.unwrap_or(node.unschedulable);
        if let Some(taints) = &self.taints {
            node.taints.clone_from(taints);
        }
        if let Some(sickness) = &self.sickness {
            node.sickness.clone_from(sickness);
        }
    }

    /// A JSON merge patch that the API server refuses unless the node is still at `resource_version`. For
    /// a [sickness](Self::sickness) it is a strategic merge patch of the status.
    pub fn to_json(&self, resource_version: &str) -> Value {
        if let Some(sickness) = self.sickness() {
            let status = json!({"conditions": [condition(sickness)]});
            return json!({"metadata": {"resourceVersion": resource_version}, "status": status});
        }
        let mut patch = json!({"metadata": {
            "resourceVersion": resource_version, "labels": self.labels, "annotations": self.annotations,
        }});
        if let Some(unschedulable) = self.unschedulable {
            patch["spec"]["unschedulable"] = json!(unschedulable.then_some(true));
        }
        if let Some(taints) = &self.taints {
            patch["spec"]["taints"] =
                taints.iter().map(|taint| taint::to_json(taint, &self.far_dated_taints)).collect();
        }
        patch
    }
}

fn condition(sickness: Option<&Sickness>) -> Value {
    let Some(Sickness { is_certain, reason, message, since }) = sickness else {
        return json!({"type": GPU_UNHEALTHY, "$patch": "delete"});
    };
    let (status, since) =
        (if *is_certain { "True" } else { "Unknown" }, since.map(|it| it.timestamp().to_string()));
    json!({
        "type": GPU_UNHEALTHY, "status": status, "reason": reason, "message": message,
        "lastTransitionTime": since, "lastHeartbeatTime": since,
    })
}
