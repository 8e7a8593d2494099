//! The timing of a driver pod's startup probes.
//!
//! The defaults are NVIDIA's, and are in fingerprints and in stored resources. So they stay, and are made quick only
//! as a pod is rendered.

use k8s_openapi::api::core::v1::Probe;

pub(super) const DELAY: i32 = 60;
pub(super) const PRECOMPILED_DELAY: i32 = 5;
pub(super) const PERIOD: i32 = 10;
/// Twenty minutes: the container may have to compile the modules.
pub(super) const FAILURES: i32 = 120;

/// Probes every second from the first, for as long as before, if `probe` has the default timing with one of `delays`.
pub(super) fn quick(probe: Probe, delays: &[i32]) -> Probe {
    let is_default = (probe.period_seconds, probe.failure_threshold) == (Some(PERIOD), Some(FAILURES))
        && delays.iter().any(|delay| probe.initial_delay_seconds == Some(*delay));
    if is_default { every_second(probe) } else { probe }
}

/// Probes with the same allowance come out equal.
pub(super) fn every_second(probe: Probe) -> Probe {
    let failing = probe.period_seconds.unwrap_or(PERIOD).saturating_mul(probe.failure_threshold.unwrap_or(3));
    Probe {
        failure_threshold: Some(failing.saturating_add(probe.initial_delay_seconds.unwrap_or(0))),
        initial_delay_seconds: None,
        period_seconds: Some(1),
        ..probe
    }
}
