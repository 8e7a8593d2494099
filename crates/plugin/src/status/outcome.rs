//! What drivers and components have in common in `status`.

use serde::Serialize;

use crate::output::Tone;

pub(super) const UNOBSERVED: &str =
    "  The operator has not seen the latest change. If this lasts, check that it runs.";

/// Where a rollout stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Outcome {
    /// Every node has the driver, or the components, that the spec asks for.
    Done,
    /// It moves, or waits for something that was asked for, such as a window or a promotion.
    UnderWay,
    /// It has failed, or the resource cannot be used.
    Halted,
    /// Status does not tell: this operator is not at work, or the status or the CRD is NVIDIA's.
    Unknown,
}

impl Outcome {
    pub(super) fn tone(self) -> Tone {
        match self {
            Self::Done => Tone::Good,
            Self::UnderWay | Self::Unknown => Tone::Busy,
            Self::Halted => Tone::Bad,
        }
    }
}
