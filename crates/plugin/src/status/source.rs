//! Who wrote a resource's status, and whether its CRD has kept all of it.

use gpu_driver_api::Status;
use serde::Serialize;

use crate::output::{Page, Tone};

/// Where a resource's status comes from. Only that of [`StatusSource::Operator`] has counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum StatusSource {
    /// This operator.
    Operator,
    /// Nobody has written one yet.
    None,
    /// NVIDIA's operator.
    NvidiaOperator,
    /// The CRD is NVIDIA's, which keeps only the state and the conditions.
    NvidiaCrd,
}

impl StatusSource {
    /// Conditions tell the operators apart under any CRD, because only ours gives them a generation.
    pub(super) fn of(status: Option<&Status>, crd_is_nvidias: bool) -> Self {
        let Some(status) = status else { return if crd_is_nvidias { Self::NvidiaCrd } else { Self::None } };
        let ready = status.conditions.iter().find(|condition| condition.type_ == "Ready");
        match (ready.map(|ready| ready.observed_generation), status.observed_generation) {
            (Some(None), _) | (None, None) => Self::NvidiaOperator,
            (Some(Some(_)), None) => Self::NvidiaCrd,
            (_, Some(_)) => Self::Operator,
        }
    }

    pub(super) fn is_nvidias(self) -> bool {
        matches!(self, Self::NvidiaOperator | Self::NvidiaCrd)
    }

    /// Says why there are no counts, if there are none.
    pub(super) fn write(self, page: &mut Page) {
        let (why, advice) = match self {
            Self::Operator => return,
            Self::None => return page.line(Tone::Busy, "  No operator has written its status yet."),
            Self::NvidiaOperator => (
                "NVIDIA's operator wrote this status, so it has no counts and may describe an earlier spec.",
                "If this operator should have taken over, run `kubectl gpu-driver doctor`.",
            ),
            Self::NvidiaCrd => (
                "The installed CRD is NVIDIA's, which drops the counts and the rollout from status.",
                "Run `gpu-driver-operator apply-crds`, or upgrade this operator's chart.",
            ),
        };
        page.line(Tone::Bad, format!("  {why}"));
        page.line(Tone::Plain, format!("  What to do: {advice}"));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn conditions_tell_who_wrote_a_status() {
        for (of_status, of_ready, expected) in [
            (Some(2), Some(2), StatusSource::Operator),
            (None, Some(2), StatusSource::NvidiaCrd),
            (None, None, StatusSource::NvidiaOperator),
            (Some(2), None, StatusSource::NvidiaOperator),
        ] {
            let ready = json!({"type": "Ready", "status": "True", "reason": "Reconciled", "message": "",
                "lastTransitionTime": "2026-01-01T00:00:00Z", "observedGeneration": of_ready});
            let status = json!({"state": "ready", "observedGeneration": of_status, "conditions": [ready]});
            assert_eq!(StatusSource::of(Some(&serde_json::from_value(status).unwrap()), false), expected);
        }
        assert_eq!(StatusSource::of(None, false), StatusSource::None);
        assert_eq!(StatusSource::of(None, true), StatusSource::NvidiaCrd);
    }
}
