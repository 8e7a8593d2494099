//! Each node's share in the totals of its components.

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::Phase;
use gpu_driver_upgrade::Need;
use jiff::Timestamp;

use super::gate::{Gate, awaits_partner};
use super::node::LinkState;
use super::on_node::{OnNode, driver_is_missing};
use super::settling::{offers_no_gpu, settles_at};
use crate::drivers::{AssessedNode, Facts};
use crate::totals::Share;

/// [`Progress`](super::Progress) reads them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Count {
    /// It should run the component.
    Due(State),
    /// It is to change to this plugin.
    ToCome,
    /// The same, and it takes no slot for that.
    ToComeWithoutSlot { held_by: Option<Reason> },
    /// It has someone else's plugin, in place of ours or beside it.
    HasOtherPlugin { has_ours: bool },
    /// It has yet to be labelled so.
    AwaitsLabel,
    /// The component does not work there, or stays outdated, for a cause of its own.
    Troubled,
    /// The same, on a node that is up and in service.
    Failing,
    /// It waits for the driver or for another component.
    Waits,
    /// It waits for the driver of another resource.
    AwaitsOthersDriver,
    /// Its pod is outdated, and nothing but the component's limit holds that. One that is being deleted serves no more.
    MayRestart { is_serving: bool },
    /// The same from this time on, until when the other of toolkit and plugin gets to come up.
    AwaitsPartner(Timestamp),
    /// Its new pod is ready, and has been for long enough at this time.
    SettlesAt(Timestamp),
    /// Its new plugin has settled, and offers no GPU.
    WithoutGpus,
    /// Its outdated pod, which has these [settings](OnNode::settings), works and, if a plugin, offers GPUs.
    OldPodServes(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct State {
    pub(super) daemon_set: Option<usize>,
    pub(super) is_ready: bool,
    pub(super) is_updated: bool,
    pub(super) is_outdated: bool,
    pub(super) lacks_pod: bool,
    /// Whether its pod of the present settings is missing or not ready.
    pub(super) is_unavailable: bool,
}

pub(super) fn add(facts: Facts, gate: &Gate, at: OnNode, share: &mut Share<usize, Count>) {
    let (link, node, pod) = (at.link, at.assessed.node, at.pod());
    if link.rival.is_some() {
        let is_left = link.state == LinkState::LeftToRival;
        share.list(link.component, Count::HasOtherPlugin { has_ours: !is_left || pod.is_some() }, true);
        share.count(link.component, Count::AwaitsLabel, is_left && !node.labels.contains(keys::OTHER_PLUGIN));
    }
    if !link.state.is_due() {
        return;
    }
    let has_pod = matches!(link.state, LinkState::Ready | LinkState::NotReady);
    let lacks_pod = link.state == LinkState::NoPod && !link.is_tainted;
    let state = State {
        daemon_set: link.daemon_set,
        is_ready: at.is_ready() && at.unapplied_layout().is_none(),
        is_updated: has_pod && !link.is_outdated && pod.is_some_and(|pod| !pod.terminating),
        is_outdated: link.is_outdated,
        lacks_pod,
        is_unavailable: (has_pod || lacks_pod)
            && !link.is_outdated
            && !at.is_ready()
            && !at.was_broken_before(),
    };
    share.count(link.component, Count::Due(state), true);
    if !at.is_ready() || link.is_outdated {
        return add_unfinished(facts, gate, at, share);
    }
    if let Some(state) = at.unapplied_layout() {
        share.list(link.component, Count::Troubled, true);
        share.count(link.component, Count::Failing, state == "failed");
    }
    match pod.and_then(|pod| settles_at(pod, facts.now)) {
        Some(time) => share.list(link.component, Count::SettlesAt(time), true),
        None => share.list(link.component, Count::WithoutGpus, offers_no_gpu(at)),
    }
}

fn add_unfinished(facts: Facts, gate: &Gate, at: OnNode, share: &mut Share<usize, Count>) {
    let (component, assessed, is_serving) = (at.link.component, at.assessed, at.is_ready());
    let resource = &at.stacks.resources[at.component.resource];
    share.count(component, Count::OldPodServes(at.settings()), is_serving && !offers_no_gpu(at));

    let waits_for_other = !is_serving && at.cause_above().is_some();
    // A pod that has not started for lack of a driver says nothing about new settings. Left alone, it holds nothing.
    let is_pending = waits_for_other && at.pod().is_some_and(|pod| pod.phase == Phase::Pending);
    let may_go = resource.replaces_pods
        && !(at.link.is_tainted || assessed.node.not_ready || is_pending || is_in_driver_upgrade(assessed))
        && gate.holds(at).is_none();
    if at.link.is_outdated && may_go {
        match awaits_partner(facts, at) {
            _ if at.is_being_deleted(facts) => {
                share.list(component, Count::MayRestart { is_serving: false }, true)
            }
            None => share.list(component, Count::MayRestart { is_serving }, true),
            Some(end) => share.list(component, Count::AwaitsPartner(end), end != Timestamp::MAX),
        }
    }

    let owner = assessed.assessment.owner.map(|owner| &facts.catalog.drivers[owner].id);
    let lacks_others_driver = driver_is_missing(assessed) && owner != Some(&resource.id);
    let is_in_service = !assessed.node.not_ready && !assessed.assessment.standing.is_admitted();
    share.list(component, Count::Waits, waits_for_other);
    share.list(component, Count::AwaitsOthersDriver, waits_for_other && lacks_others_driver);
    let is_only_queued = is_serving && may_go;
    share.list(component, Count::Troubled, !waits_for_other && !is_only_queued);
    share.count(component, Count::Failing, !waits_for_other && !is_serving && is_in_service);
}

/// driver-manager is about to restart the pod anyway, and a toolkit restart would disturb the node's drain. Once
/// the new driver is ready, the node may be waiting for just this component to be mended.
fn is_in_driver_upgrade(assessed: AssessedNode) -> bool {
    let assessment = assessed.assessment;
    assessment.standing.is_admitted() && !(assessment.is_ready() && assessment.need() == Need::None)
}
