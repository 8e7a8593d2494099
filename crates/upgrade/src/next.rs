//! What a rule decides for one node.

use gpu_driver_api::Reason;
use gpu_driver_model::{NodePatch, Pod};
use jiff::Timestamp;

use crate::outcome::{Action, Transition};
use crate::wait::Wait;

/// Why a node is not finished, and what to write for it now, if anything.
pub(crate) struct Next<'a> {
    pub(crate) wait: Wait,
    /// The write that moves the node on.
    pub(crate) action: Option<Action<'a>>,
    /// When the wait runs out, so that the node must be planned again even if nothing has changed.
    pub(crate) deadline: Option<Timestamp>,
    /// Whether `action` takes a failed node back into the upgrade, for which it may need a slot.
    pub(crate) resumes: bool,
}

impl From<Wait> for Next<'_> {
    fn from(wait: Wait) -> Self {
        Self { wait, action: None, deadline: None, resumes: false }
    }
}

impl<'a> Next<'a> {
    /// A wait that its reason explains in full.
    pub(crate) fn wait(reason: Reason) -> Self {
        Wait::from(reason).into()
    }

    pub(crate) fn wait_with(reason: Reason, detail: impl Into<String>) -> Self {
        Wait::new(reason, detail).into()
    }

    pub(crate) fn because(self, reason: Reason) -> Self {
        Self { wait: Wait { reason, ..self.wait }, ..self }
    }

    pub(crate) fn doing(self, action: Action<'a>) -> Self {
        Self { action: Some(action), ..self }
    }

    pub(crate) fn patching(self, patch: NodePatch) -> Self {
        self.doing(Action::Patch { patch, detach: false, transition: None })
    }

    /// Patches the node, and tells the caller of a change of state that is worth an Event.
    pub(crate) fn announcing(self, patch: NodePatch, transition: Transition) -> Self {
        self.doing(Action::Patch { patch, detach: false, transition: Some(transition) })
    }
}

/// Names pods for a status message, such as "pod ml/train-0 and 3 more".
pub(crate) fn name_pods(pods: &[&Pod]) -> String {
    match pods {
        [] => "no pod".into(),
        [only] => format!("pod {}", only.path()),
        [first, rest @ ..] => format!("pod {} and {} more", first.path(), rest.len()),
    }
}
