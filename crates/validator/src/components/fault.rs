//! What the validator's main container can find wrong.

use crate::rules::tie::Stale;

#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
pub(super) enum Fault {
    #[error("the result of the validation is gone; delete this pod to validate again")]
    NoResult,
    #[error(transparent)]
    Driver(#[from] Stale),
    #[error("the device node /dev/{0} is gone")]
    Device(String),
}

impl Fault {
    /// The checks are init containers, which only a new pod runs again.
    pub(super) fn needs_new_pod(&self) -> bool {
        matches!(self, Self::NoResult | Self::Driver(Stale::Replaced))
    }
}
