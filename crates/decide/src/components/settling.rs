//! New pods that are ready, and have yet to show that they work. Most of NVIDIA's containers have no probe, so
//! their pods are ready from the moment that they start, and again between two crashes.

use gpu_driver_model::{Pod, Second};
use jiff::{SignedDuration, Timestamp};

use super::component::Component;
use super::node::{LinkState, NodeComponents, NodeLink};
use super::trouble::Trouble;
use crate::drivers::{AssessedNode, Facts};
use crate::store::NodeEntry;

const FIRST_START: SignedDuration = SignedDuration::from_secs(3);
const AFTER_RESTART: SignedDuration = SignedDuration::from_secs(60);
const TIME_TO_COME_UP: SignedDuration = SignedDuration::from_mins(10);
/// A pod that became ready this far in the future is on a node with a wrong clock, and is not waited for.
const WRONG_CLOCK: SignedDuration = SignedDuration::from_secs(300);

/// The nodes that count against a rollout's budget although their new pod is ready.
#[derive(Default)]
pub(super) struct Settling {
    /// Those whose pod has not stayed ready for long enough.
    pub(super) too_young: usize,
    pub(super) wake_at: Option<Timestamp>,
    /// Those whose plugin offers no GPU, while plugins with the earlier settings do.
    pub(super) without_gpus: Vec<Trouble>,
}

impl Settling {
    /// For the component at `position`.
    pub(super) fn of(
        facts: Facts,
        nodes: &[&NodeComponents],
        position: usize,
        component: &Component,
    ) -> Self {
        let (mut settling, mut old_pods_offer_gpus) = (Self::default(), false);
        for (node, components) in nodes.iter().enumerate() {
            let mut links = components.links.iter();
            let Some(&link) = links.find(|it| it.component == position && it.state == LinkState::Ready)
            else {
                continue;
            };
            let entry = facts.nodes[node].entry;
            let offers_none = offers_no_gpu(component, entry);
            if link.is_outdated {
                old_pods_offer_gpus |= !offers_none;
            } else if let Some(at) = link.pod(entry).and_then(|pod| settles_at(pod, facts.now)) {
                settling.too_young += 1;
                settling.wake_at = settling.wake_at.into_iter().chain([at]).min();
            } else if offers_none {
                settling.without_gpus.push(Trouble { node, link });
            }
        }
        settling.without_gpus.retain(|_| old_pods_offer_gpus);
        settling
    }
}

/// Whether the component is a plugin, and the node has no GPU from it.
pub(super) fn offers_no_gpu(component: &Component, entry: &NodeEntry) -> bool {
    match component.name {
        "devicePlugin" => entry.node.as_ref().is_some_and(|node| node.allocatable_gpus == 0),
        "draDriver" => entry.slices.iter().all(|slice| slice.devices == 0),
        _ => false,
    }
}

/// When a pod that is not ready has had its time, counted from when the last of what it may wait for was there.
pub(super) fn overdue_at(assessed: AssessedNode, link: &NodeLink) -> Option<Timestamp> {
    let entry = assessed.entry;
    let pod = link.pod(entry).filter(|pod| !pod.ready && !pod.terminating && !assessed.node.not_ready)?;
    // Without a driver pod, nothing tells an old pod from one that is starting after a reboot.
    assessed
        .driver_pod()
        .or(Some(pod).filter(|pod| pod.component.as_ref().is_some_and(|it| it.is_failing)))?;
    let others = entry.pods.iter().filter(|it| it.component.is_some()).chain(assessed.driver_pod());
    let since = others.filter(|it| it.ready).filter_map(|it| it.ready_since).chain(pod.created).max()?;
    since.timestamp().checked_add(TIME_TO_COME_UP).ok()
}

/// `None` once it has.
fn settles_at(pod: &Pod, now: Timestamp) -> Option<Timestamp> {
    let has_restarted = pod.component.as_ref()?.has_restarted;
    let ready_since = pod.ready_since.map(Second::timestamp)?;
    let at = ready_since.checked_add(if has_restarted { AFTER_RESTART } else { FIRST_START }).ok()?;
    (now < at && ready_since.duration_since(now) < WRONG_CLOCK).then_some(at)
}
