//! `whileUpgrading`: the labels and annotations that a node has from its cordon to its release.
//!
//! What was there before is recorded in the same patch, so that it is restored whatever the policy says by then.

use std::collections::BTreeMap;

use gpu_driver_api::{FieldError, WhileUpgrading, keys};
use gpu_driver_model::{Annotation, Node, NodePatch, syntax};
use serde::{Deserialize, Serialize};

use crate::keys::{Keys, remove_annotation};

/// Setting one of these would move the driver or its components, or undo the planner's own records.
const RESERVED: [&str; 10] = [
    "nvidia.com/gpu-driver",
    "nvidia.com/gpu-operator",
    "nvidia.com/driver-manager",
    keys::deploy::PREFIX,
    keys::GPU_PRESENT,
    keys::WORKLOAD,
    "kubernetes.io/",
    "node.kubernetes.io/instance-type",
    "topology.kubernetes.io/",
    keys::nfd::PREFIX,
];

#[derive(Clone, Debug, Default)]
pub(crate) struct Marks {
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
}

/// The JSON in the annotation [`Keys::earlier_values`]. Fields may be added, with defaults, but never changed.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    labels: BTreeMap<String, Change>,
    annotations: BTreeMap<String, Change>,
}

#[derive(Serialize, Deserialize)]
struct Change {
    set: String,
    was: Option<String>,
}

impl Record {
    fn of(keys: &Keys, node: &Node) -> Option<Self> {
        serde_json::from_str(node.annotations.get(&keys.earlier_values)?).ok()
    }
}

impl Marks {
    /// An error's field is relative to `whileUpgrading`.
    pub(crate) fn read(given: &WhileUpgrading) -> Result<Self, FieldError> {
        let labels = given.labels.clone().unwrap_or_default();
        let annotations = given.annotations.clone().unwrap_or_default();
        for (key, value) in &labels {
            check_key("labels", key, false)?;
            if !syntax::is_label_value(value) {
                let problem =
                    format!("{value:?} cannot be the value of label {key}; use an annotation for free text");
                return Err(FieldError::new("labels", problem));
            }
        }
        for (key, value) in &annotations {
            let is_guard = keys::AUTOSCALER_GUARDS.iter().any(|(guard, _)| guard == key);
            check_key("annotations", key, is_guard || Node::is_routine_annotation(key))?;
            if value.len() > Node::LONGEST_ANNOTATION || value.contains('\0') {
                let problem =
                    format!("the value of {key} must be text of at most {} bytes", Node::LONGEST_ANNOTATION);
                return Err(FieldError::new("annotations", problem));
            }
        }
        Ok(Self { labels, annotations })
    }

    pub(crate) fn label_keys(&self) -> impl Iterator<Item = &str> {
        self.labels.keys().map(String::as_str)
    }

    /// Puts them on a node, unless it has been given some already. An annotation whose present value is too
    /// long to be known could not be restored, and is left as it is.
    pub(crate) fn put(&self, keys: &Keys, node: &Node, patch: &mut NodePatch) {
        if (self.labels.is_empty() && self.annotations.is_empty())
            || node.annotations.contains(&keys.earlier_values)
        {
            return;
        }
        let change = |set: &String, was: Option<&str>| Change { set: set.clone(), was: was.map(Into::into) };
        let mut record = Record::default();
        for (key, value) in &self.labels {
            record.labels.insert(key.clone(), change(value, node.labels.get(key)));
            patch.label(node, key, Some(value));
        }
        for (key, value) in &self.annotations {
            let Annotation::Known(was) = node.annotation(key) else { continue };
            record.annotations.insert(key.clone(), change(value, was));
            patch.annotate(node, key, Some(value));
        }
        patch.annotate(node, &keys.earlier_values, serde_json::to_string(&record).ok().as_deref());
    }
}

/// Undoes [`Marks::put`]. A value that someone has changed since is theirs, and stays.
pub(crate) fn restore(keys: &Keys, node: &Node, patch: &mut NodePatch) {
    let record = Record::of(keys, node).unwrap_or_default();
    for (key, change) in &record.labels {
        if node.labels.get(key) == Some(&change.set) {
            patch.label(node, key, change.was.as_deref());
        }
    }
    for (key, change) in &record.annotations {
        if node.annotation(key) == Annotation::Known(Some(&change.set)) {
            patch.annotate(node, key, change.was.as_deref());
        }
    }
    remove_annotation(node, &keys.earlier_values, patch);
}

fn check_key(field: &str, key: &str, is_reserved: bool) -> Result<(), FieldError> {
    if !syntax::is_label_key(key) {
        return Err(FieldError::new(
            field,
            format!("{key:?} is not a key; write one such as example.com/maintenance"),
        ));
    }
    if is_reserved || RESERVED.iter().any(|prefix| key.starts_with(prefix)) {
        let problem =
            format!("{key} is managed by the operator, Kubernetes or Node Feature Discovery; remove it");
        return Err(FieldError::new(field, problem));
    }
    Ok(())
}
