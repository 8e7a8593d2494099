//! Policies and webhooks in the API server's way.

use gpu_driver_api::keys;
use gpu_driver_decide::{Write, WriteError};
use gpu_driver_model::Node;

use super::World;

/// What admission does to requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Admission {
    /// A policy refuses the patches that start an upgrade.
    RefusesCordons,
    /// A webhook refuses evictions.
    RefusesEvictions,
    /// A policy refuses new driver pods, whoever creates them.
    RefusesNewPods,
    /// A webhook takes the label `upgrade-required` off any node that is written.
    DropsQueueLabel,
}

impl Admission {
    /// Every kind.
    pub const ALL: [Self; 4] =
        [Self::RefusesCordons, Self::RefusesEvictions, Self::RefusesNewPods, Self::DropsQueueLabel];
}

impl World {
    pub(crate) fn refuses(&self, write: &Write) -> bool {
        match self.admission {
            Some(Admission::RefusesCordons) => matches!(write, Write::PatchNode { takes_slot: true, .. }),
            Some(Admission::RefusesEvictions) => matches!(write, Write::Evict(_)),
            Some(Admission::RefusesNewPods) => matches!(write, Write::CreatePod(..)),
            Some(Admission::DropsQueueLabel) | None => false,
        }
    }

    pub(crate) fn refusal_of_new_pods(&self) -> Option<WriteError> {
        let refuses = self.admission == Some(Admission::RefusesNewPods);
        refuses.then(|| WriteError::new(Some(403), "ValidatingAdmissionPolicy denied request"))
    }

    pub(super) fn mutate(admission: Option<Admission>, node: &mut Node) {
        let is_queued = node.labels.get(keys::UPGRADE_STATE) == Some("upgrade-required");
        if is_queued && admission == Some(Admission::DropsQueueLabel) {
            node.labels = node.labels.with(keys::UPGRADE_STATE, None);
        }
    }
}
