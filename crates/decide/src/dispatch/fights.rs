//! Writes that the API server accepts, and that do not last.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use gpu_driver_api::{Status, keys};
use gpu_driver_model::{Node, NodePatch, Update};
use serde_json::{Value, json};

use super::uptime::Uptime;
use crate::decision::{Target, Write};
use crate::store::{Input, Resource};

/// A person may well undo the same write a few times.
pub(super) const HARMLESS_REPEATS: u32 = 3;
/// Longer than the longest back-off, so that a fight is not forgotten between two rounds.
const REMEMBERED_FOR: Duration = Duration::from_secs(60);
/// A rival can send a node round a circle of several patches. Any other object has one right content.
const MOST_CHANGES_OF_A_NODE: usize = 8;

/// The latest changes to each object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Fights {
    made: BTreeMap<Target, Vec<Made>>,
    /// The generation of each resource, by its UID.
    generations: BTreeMap<Option<String>, Option<i64>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Made {
    /// See [`change_of`].
    change: u64,
    times: u32,
    last_at: Uptime,
}

impl Fights {
    /// Records a write that has succeeded. Returns how often the same change has been made of late.
    pub(super) fn record(&mut self, write: &Write, now: Uptime) -> u32 {
        let target = write.target();
        let Some(change) = change_of(write) else {
            // A node whose driver pod has been deleted is really being upgraded, and may be so again soon.
            self.made.remove(&target);
            return 1;
        };
        let most = if matches!(target, Target::Node(_)) { MOST_CHANGES_OF_A_NODE } else { 1 };
        let history = self.made.entry(target).or_default();
        let earlier =
            history.iter().find(|made| made.change == change && now < made.last_at + REMEMBERED_FOR);
        let times = earlier.map_or(0, |made| made.times).saturating_add(1);
        history.retain(|made| made.change != change);
        history.insert(0, Made { change, times, last_at: now });
        history.truncate(most);
        times
    }

    /// A person who edits a spec back and forth makes the operator repeat itself, with no rival at work.
    pub(super) fn observe(&mut self, input: &Input) {
        match input {
            Input::Drivers(update) => self.forget_if_edited(update),
            Input::Policies(update) => self.forget_if_edited(update),
            Input::GpuClusters(update) => self.forget_if_edited(update),
            _ => {}
        }
    }

    fn forget_if_edited<T: kube::Resource>(&mut self, update: &Update<Resource<T>>) {
        let is_edit = match update {
            Update::Applied(resource) => {
                let generation = resource.meta().generation;
                self.generations.insert(resource.meta().uid.clone(), generation) != Some(generation)
            }
            Update::Deleted(resource) => self.generations.remove(&resource.meta().uid).is_some(),
            Update::Listed(_) => false,
        };
        if is_edit {
            self.made.clear();
        }
    }

    pub(super) fn forget_old(&mut self, now: Uptime) {
        self.made
            .retain(|_, history| history.first().is_some_and(|made| now < made.last_at + REMEMBERED_FOR));
    }
}

/// Identifies what a write changes, without the versions and times that differ in each round of a fight.
/// `None` for what may rightly be repeated: the removal of a pod, and the answer to a driver pod's request.
fn change_of(write: &Write) -> Option<u64> {
    let change = match write {
        Write::PatchNode { patch, .. } => {
            let mut patch = patch.to_json("");
            // This answers a driver pod's request for an empty node. One that asks again undoes nothing.
            if patch["metadata"]["annotations"].get(keys::SAFE_LOAD).is_some_and(Value::is_null) {
                return None;
            }
            patch["metadata"]["annotations"][keys::PROGRESS] = Value::Null;
            patch
        }
        Write::CreatePod(_, pod) => json!(pod.metadata.name),
        Write::PutDaemonSet(daemon_set) => {
            let metadata = &daemon_set.metadata;
            // The record holds the generation.
            let annotations =
                metadata.annotations.iter().flatten().filter(|(key, _)| *key != keys::DAEMON_SET_RECORD);
            json!((
                &metadata.labels,
                annotations.collect::<Vec<_>>(),
                &metadata.owner_references,
                &daemon_set.spec
            ))
        }
        Write::ApplyCompanion(companion) => companion.body.clone(),
        Write::SetFinalizers { finalizers, .. } => json!(finalizers),
        Write::SetStatus { status, .. } => without_times(status),
        Write::DeleteDaemonSet { .. } | Write::DeleteCompanion(..) | Write::LabelNamespace(_) => Value::Null,
        Write::Fence(..) | Write::Evict(_) | Write::DeletePod { .. } | Write::Share(_) => return None,
    };
    let mut hasher = DefaultHasher::new();
    change.hash(&mut hasher);
    Some(hasher.finish())
}

fn without_times(status: &Status) -> Value {
    let conditions: Vec<_> = status.conditions.iter().map(|it| (&it.reason, &it.message)).collect();
    let blockers: Vec<_> = status.blockers.iter().map(|it| (&it.node, &it.message)).collect();
    let rollout = status.rollout.as_ref().map(|it| (&it.revision, it.phase, &it.canaries));
    json!((status.observed_generation, status.nodes, conditions, blockers, rollout, &status.components))
}

/// What a mutating webhook has made of a patch, going by the node that the API server answered with.
pub(super) fn rewritten(patch: &NodePatch, stored: &Node) -> Option<String> {
    let sent = patch.to_json("");
    for (key, wanted) in sent["metadata"]["labels"].as_object().into_iter().flatten() {
        match (wanted.as_str(), stored.labels.get(key)) {
            (wanted, found) if wanted == found => {}
            (_, Some(found)) => return Some(format!("a mutating webhook sets label {key} to {found:?}")),
            (_, None) => return Some(format!("a mutating webhook removes label {key}")),
        }
    }
    let cordons = sent["spec"].get("unschedulable")? == true;
    (cordons != stored.unschedulable)
        .then(|| "a mutating webhook undoes the change of spec.unschedulable".into())
}
