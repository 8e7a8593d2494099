//! How far one component has come, from its totals.

use gpu_driver_api::Reason;
use gpu_driver_upgrade::{Wait, earlier};
use jiff::Timestamp;

use super::counts::Count;
use crate::store::NodeName;
use crate::totals::{Sum, Totals};

/// Status names no more nodes than this.
const MOST_NAMED: usize = 20;

#[derive(Default)]
pub(crate) struct Progress<'a> {
    pub(crate) desired: usize,
    pub(crate) ready: usize,
    pub(crate) updated: usize,
    pub(super) outdated: usize,
    /// The nodes that have yet to change to this plugin.
    pub(crate) to_come: usize,
    /// The first of them that are held, other than in a driver's queue.
    pub(crate) held_back: Vec<(&'a NodeName, Reason)>,
    /// Nodes whose pod is ready and has the present settings.
    pub(super) working: usize,
    /// Whether there is none, though it has had its time.
    pub(crate) never_came_up: bool,
    /// Whether it is not ready somewhere, though the node and all that it needs there work.
    pub(crate) is_failing: bool,
    /// The nodes that have someone else's plugin: those without ours, then those with it.
    pub(crate) other_plugins: Vec<(bool, &'a Sum)>,
    /// The first nodes on which the cause lies with the component itself.
    pub(crate) troubled: Vec<&'a NodeName>,
    /// The first on which it waits for the driver or for another component.
    pub(crate) first_waiting: Option<&'a NodeName>,
    /// The first on which that is another resource's driver.
    pub(crate) awaiting_others_driver: Vec<&'a NodeName>,
    /// Why one of its objects, or its next pod, is refused.
    pub(crate) fault: Option<Wait>,
    /// The nodes that count against its limit.
    pub(super) unavailable: usize,
    /// Whether some pod is to be replaced, as far as the limit allows.
    pub(super) has_restarts: bool,
    /// By DaemonSet: whether some node is due its pod, and whether one lacks it.
    pub(super) daemon_sets: Vec<(bool, bool)>,
    /// A node that has someone else's plugin has yet to be labelled so.
    pub(super) awaits_labels: bool,
    pub(super) wake_at: Option<Timestamp>,
}

impl<'a> Progress<'a> {
    pub(super) fn new(totals: &'a Totals<usize, Count>, component: usize, daemon_sets: usize) -> Self {
        let mut progress = Self { daemon_sets: vec![(false, false); daemon_sets], ..Self::default() };
        // Only a plugin that offers no GPU where its earlier settings do is taken to be at fault.
        let old_pods_serve = totals.of(component).any(|(what, _)| matches!(what, Count::OldPodServes(_)));
        for (&what, sum) in totals.of(component) {
            let (nodes, first) = (sum.amount, || sum.nodes.iter().take(MOST_NAMED));
            match what {
                Count::Due(state) => {
                    let when = |holds| if holds { nodes } else { 0 };
                    progress.desired += nodes;
                    progress.ready += when(state.is_ready);
                    progress.updated += when(state.is_updated);
                    progress.outdated += when(state.is_outdated);
                    progress.working += when(state.is_ready && state.is_updated);
                    progress.unavailable += when(state.is_unavailable);
                    if let Some(daemon_set) = state.daemon_set.map(|it| &mut progress.daemon_sets[it]) {
                        *daemon_set = (true, daemon_set.1 || state.lacks_pod);
                    }
                }
                Count::ToCome => progress.to_come = nodes,
                Count::ToComeWithoutSlot { held_by } => {
                    progress.held_back.extend(first().filter_map(|node| Some((node, held_by?))));
                    progress.has_restarts |= held_by.is_none();
                }
                Count::HasOtherPlugin { has_ours } => progress.other_plugins.push((has_ours, sum)),
                Count::AwaitsLabel => progress.awaits_labels = true,
                Count::Troubled => progress.troubled.extend(first()),
                Count::Failing => progress.is_failing = true,
                Count::Waits => progress.first_waiting = sum.nodes.first(),
                Count::AwaitsOthersDriver => progress.awaiting_others_driver.extend(first()),
                Count::MayRestart { .. } => progress.has_restarts = true,
                Count::AwaitsPartner(end) => progress.wake_at = earlier(progress.wake_at, Some(end)),
                // New pods that are ready hold the rest all the same, until they have shown that they work.
                Count::SettlesAt(time) if progress.has_restarts => {
                    progress.unavailable += nodes;
                    progress.wake_at = earlier(progress.wake_at, Some(time));
                }
                Count::WithoutGpus if progress.has_restarts && old_pods_serve => {
                    progress.unavailable += nodes;
                    progress.troubled.extend(first());
                }
                Count::SettlesAt(_) | Count::WithoutGpus | Count::OldPodServes(_) => {}
            }
        }
        progress
    }
}
