//! What a node's labels and annotations say about its upgrade.

use std::borrow::Cow;

use gpu_driver_api::{Reason, UpgradeState, keys};
use gpu_driver_model::cordon::{self, Holder};
use gpu_driver_model::{Node, NodePatch};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Deserializer, Serialize};

const REFERENCE_ANNOTATIONS: [&str; 3] =
    [keys::REFERENCE_CORDON, keys::REFERENCE_WAIT_START, keys::REFERENCE_VALIDATION_START];

/// The value of [`keys::PROGRESS`]. Fields may be added, with defaults, but never changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Progress {
    /// When the node entered its state. Deadlines count from here.
    pub(crate) since: Timestamp,
    /// When it was admitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) started: Option<Timestamp>,
    /// When it was tainted to let it run empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) tainted: Option<Timestamp>,
    /// Differs for every cordon. See [`keys::FENCE`].
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) fence: String,
    /// The UID of the driver pod that is to go, empty if there was none. From here there is no way back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) replace: Option<String>,
    /// Why it failed.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "known_reason")]
    pub(crate) failure: Option<Reason>,
    /// The value of the retry annotation when it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) retry: Option<String>,
    /// The autoscaler annotations that the operator added, and so may remove.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) guards: Vec<String>,
}

/// A reason from a later version must not make the rest unreadable.
fn known_reason<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Reason>, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.and_then(|text| Reason::parse(&text)))
}

impl Progress {
    pub(crate) fn write(&self, node: &Node, state: UpgradeState, patch: &mut NodePatch) {
        patch.label(node, keys::UPGRADE_STATE, Some(state.as_str()));
        patch.annotate(node, keys::PROGRESS, serde_json::to_string(self).ok().as_deref());
    }

    /// Whether it failed because of the new driver, not because it could not be emptied.
    pub(crate) fn driver_failed(&self) -> bool {
        use Reason::{DriverCrashLooping, ImagePullFailed, RestartTimedOut, ValidationFailed};
        matches!(
            self.failure,
            Some(DriverCrashLooping | ImagePullFailed | RestartTimedOut | ValidationFailed)
        )
    }
}

/// `from + timeout`. A timeout beyond the calendar is none.
pub(crate) fn deadline(from: Timestamp, timeout: Option<SignedDuration>) -> Option<Timestamp> {
    from.checked_add(timeout?).ok()
}

/// A node's upgrade labels and annotations, read once so that planning thousands of nodes is quick.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    pub(crate) state: Option<UpgradeState>,
    pub(crate) unknown_state: bool,
    pub(crate) progress: Option<Box<Progress>>,
    pub(crate) skip: bool,
    pub(crate) requested: bool,
    pub(crate) safe_load: bool,
    pub(crate) being_removed: bool,
    /// It carries something that [`forget`] would remove, besides the state label.
    pub(crate) has_traces: bool,
}

impl Standing {
    /// Reads them from `node`.
    pub fn of(node: &Node) -> Self {
        let label = node.labels.get(keys::UPGRADE_STATE).filter(|label| !label.is_empty());
        let state = label.and_then(UpgradeState::parse);
        let mut traces = [keys::PROGRESS, keys::OPERATOR_CORDON].iter().chain(&REFERENCE_ANNOTATIONS);
        Self {
            state,
            unknown_state: label.is_some() && state.is_none(),
            progress: node.annotations.get(keys::PROGRESS).and_then(|text| serde_json::from_str(text).ok()),
            skip: node.labels.is_true(keys::UPGRADE_SKIP),
            requested: node.annotations.is_true(keys::UPGRADE_REQUESTED),
            safe_load: node.annotations.get(keys::SAFE_LOAD).is_some_and(|value| !value.is_empty()),
            being_removed: node.is_being_removed(),
            has_traces: traces.any(|key| node.annotations.contains(key))
                || node.has_taint(keys::WAITING_FOR_IDLE_TAINT),
        }
    }

    /// The value of its state label.
    pub fn state(&self) -> Option<UpgradeState> {
        self.state
    }

    /// Whether it has been admitted to an upgrade and has not finished. Failed nodes count.
    pub fn is_admitted(&self) -> bool {
        self.state.is_some_and(UpgradeState::in_progress)
            || self.progress.as_ref().is_some_and(|progress| progress.started.is_some())
    }

    /// Whether its upgrade has failed. One that a person has told to retry stays so until it has a slot.
    pub fn is_failed(&self) -> bool {
        match self.state {
            Some(state) if state.in_progress() => state == UpgradeState::Failed,
            _ => self.progress.as_ref().is_some_and(|progress| progress.failure.is_some()),
        }
    }

    /// Whether a person or a driver pod has asked for the node to be emptied. Setting the state label to
    /// `upgrade-required` by hand is one way.
    pub(crate) fn asks(&self) -> bool {
        self.requested || self.safe_load || self.queued_by_hand()
    }

    pub(crate) fn queued_by_hand(&self) -> bool {
        self.state == Some(UpgradeState::Required) && self.progress.is_none()
    }
}

/// Turns the record of NVIDIA's operator on a node in mid-upgrade into ours. There, an annotation
/// marks an administrator's cordon and its absence marks the operator's.
pub(crate) fn translate_cordon(node: &Node, standing: &Standing, patch: &mut NodePatch) {
    let ours = node.annotations.contains(keys::PROGRESS) || node.annotations.contains(keys::OPERATOR_CORDON);
    if !ours && standing.is_admitted() && node.unschedulable {
        let administrators = node.annotations.contains(keys::REFERENCE_CORDON);
        patch.annotate(node, keys::OPERATOR_CORDON, Some(if administrators { "true" } else { "false" }));
    }
    for key in REFERENCE_ANNOTATIONS {
        patch.annotate(node, key, None);
    }
}

/// Removes every trace of an upgrade from a node: the state label, the annotations, the taint and the
/// operator's cordon. Anyone else's cordon stays.
pub fn forget(node: &Node) -> NodePatch {
    let standing = Standing::of(node);
    let mut patch = release(node, &standing);
    patch.label(node, keys::UPGRADE_STATE, None);
    for key in [keys::UPGRADE_ENABLED, keys::UPGRADE_REQUESTED, keys::SAFE_LOAD] {
        patch.annotate(node, key, None);
    }
    patch
}

/// Gives a node back: everything that admission and queueing put on it goes, but the state label.
pub(crate) fn release(node: &Node, standing: &Standing) -> NodePatch {
    let mut patch = NodePatch::default();
    translate_cordon(node, standing, &mut patch);
    let mut translated = Cow::Borrowed(node);
    if !patch.is_empty() {
        patch.apply(translated.to_mut());
    }
    cordon::release(&translated, Holder::Operator, &mut patch);
    patch.annotate(node, keys::OPERATOR_CORDON, None);
    patch.annotate(node, keys::PROGRESS, None);
    patch.taint(node, keys::WAITING_FOR_IDLE_TAINT, None);
    for (key, value) in keys::AUTOSCALER_GUARDS {
        let added = standing
            .progress
            .as_ref()
            .is_some_and(|progress| progress.guards.iter().any(|guard| guard == key));
        if added && node.annotations.get(key) == Some(value) {
            patch.annotate(node, key, None);
        }
    }
    patch
}
