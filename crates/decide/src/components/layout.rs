//! The gate for MIG. A node's manager is shown the layout that has been granted, and not the one that is asked for.

use gpu_driver_api::Reason;
use gpu_driver_api::keys::{MIG_CONFIG, MIG_CONFIG_STATE, MIG_GRANTED, deploy};
use gpu_driver_model::{Labels, Node, NodePatch};
use gpu_driver_upgrade::Wait;

use super::component::Component;
use crate::drivers::Assessment;

const NO_MIG: &str = "all-disabled";

/// What decides whether a node needs a slot for its layout.
pub(super) struct Layout<'a> {
    pub(super) node: &'a Node,
    /// Its labels, with those that it is about to get.
    pub(super) labels: &'a Labels,
    pub(super) manager: &'a Component,
    pub(super) has_jobs: bool,
    /// Whether no job can have come to it yet.
    pub(super) is_joining: bool,
    /// Whether the layout that it has is defined otherwise since its manager started.
    pub(super) is_redefined: bool,
}

impl Layout<'_> {
    /// Grants the layout that the node asks for, or notes in `assessment` that it needs a slot for that.
    pub(super) fn settle(&self, assessment: &mut Assessment, patch: &mut NodePatch) {
        let wanted = self.labels.get(MIG_CONFIG).unwrap_or_default();
        let granted = self.node.annotations.get(MIG_GRANTED);
        if granted == Some(wanted) && !self.is_redefined {
            return;
        }
        assessment.depends_on_other_pods = true;
        let has_it_already = granted.is_none() && self.labels.get(MIG_CONFIG_STATE) == Some("success");
        let is_unknown = !wanted.is_empty() && !has_it_already && self.manager.lacks_layout(wanted);
        let has_no_slot_to_take = assessment.governed_by().is_none() && !self.has_jobs;
        if is_unknown {
            let detail = format!(
                "label {MIG_CONFIG}: there is no layout {wanted:?}; name another, or add it to a ConfigMap in migManager.config.name"
            );
            assessment.bad_request = Some(Box::new(Wait::new(Reason::BadRequest, detail)));
        } else if self.takes_nothing(wanted, granted) || has_no_slot_to_take {
            return patch.annotate(self.node, MIG_GRANTED, Some(wanted));
        } else {
            assessment.layout = Some(wanted.into());
        }
        if granted.is_none() {
            patch.annotate(self.node, MIG_GRANTED, Some(""));
        }
    }

    fn takes_nothing(&self, wanted: &str, granted: Option<&str>) -> bool {
        let has_layout = self.labels.contains(MIG_CONFIG_STATE);
        match granted {
            // The manager does nothing without a layout.
            _ if wanted.is_empty() => true,
            _ if self.is_redefined => false,
            _ if self.is_joining && !self.has_jobs => true,
            // A manager from before the gate has acted on the label.
            None if has_layout || !self.has_jobs => true,
            None | Some("") => wanted == NO_MIG && !has_layout,
            Some(_) => false,
        }
    }
}

/// The layout that a node is to have before its device plugin first starts, or a job would take a whole GPU.
pub(super) fn awaited_before_jobs(labels: &Labels) -> Option<&str> {
    let layout = labels.get(MIG_CONFIG).filter(|layout| !["", NO_MIG].contains(layout))?;
    let may_get_manager = [gpu_driver_api::keys::MIG_CAPABLE, deploy::MIG_MANAGER]
        .iter()
        .all(|key| labels.get(key) != Some("false"));
    (may_get_manager && labels.get(MIG_CONFIG_STATE) != Some("success")).then_some(layout)
}
