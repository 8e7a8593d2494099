//! New pods that are ready, and have yet to show that they work. Most of NVIDIA's containers have no probe, so
//! their pods are ready from the moment that they start, and again between two crashes.

use gpu_driver_model::{Pod, Second};
use jiff::{SignedDuration, Timestamp};

use super::on_node::OnNode;

const FIRST_START: SignedDuration = SignedDuration::from_secs(3);
const AFTER_RESTART: SignedDuration = SignedDuration::from_secs(60);
const TIME_TO_COME_UP: SignedDuration = SignedDuration::from_mins(10);
/// A pod that became ready this far in the future is on a node with a wrong clock, and is not waited for.
const WRONG_CLOCK: SignedDuration = SignedDuration::from_secs(300);

/// Whether the component is a plugin, and the node has no GPU from it.
pub(super) fn offers_no_gpu(at: OnNode) -> bool {
    match at.component.name {
        "devicePlugin" => at.assessed.node.allocatable_gpus == 0,
        "draDriver" => at.assessed.entry.slices.iter().all(|slice| slice.devices == 0),
        _ => false,
    }
}

/// When a pod that is not ready has had its time, counted from when the last of what it may wait for was there.
pub(super) fn overdue_at(at: OnNode) -> Option<Timestamp> {
    let (assessed, entry) = (at.assessed, at.assessed.entry);
    let pod = at.pod().filter(|pod| !pod.ready && !pod.terminating && !assessed.node.not_ready)?;
    // Without a driver pod, nothing tells how long a pod that has run before has been starting since a reboot.
    assessed
        .driver_pod()
        .or(Some(pod).filter(|pod| pod.component.as_ref().is_some_and(|it| it.is_failing || !it.has_run)))?;
    let others = entry.pods.iter().filter(|it| it.component.is_some()).chain(assessed.driver_pod());
    let since = others.filter(|it| it.ready).filter_map(|it| it.ready_since).chain(pod.created).max()?;
    since.timestamp().checked_add(TIME_TO_COME_UP).ok()
}

/// When a pod has been ready for long enough. `None` once it has.
pub(super) fn settles_at(pod: &Pod, now: Timestamp) -> Option<Timestamp> {
    let has_restarted = pod.component.as_ref()?.has_restarted;
    let ready_since = pod.ready_since.map(Second::timestamp)?;
    let at = ready_since.checked_add(if has_restarted { AFTER_RESTART } else { FIRST_START }).ok()?;
    (now < at && ready_since.duration_since(now) < WRONG_CLOCK).then_some(at)
}
