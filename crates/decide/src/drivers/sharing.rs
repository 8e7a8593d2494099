//! Taking turns with kured and the maintenance-operator. A node that has its slot starts only once they allow it.

use gpu_driver_api::Reason;
use gpu_driver_model::{DaemonSetOutline, KuredLock, NodeMaintenance};
use gpu_driver_upgrade::{Policy, Wait};
use jiff::{SignedDuration, Timestamp};

use super::facts::Facts;
use crate::decision::{Decision, Target, Write};
use crate::share::{REQUESTOR, Share};

/// kured has no deadline. One that has been at a node for longer is stuck, and must not keep GPU nodes waiting too.
const LONGEST_REBOOT: SignedDuration = SignedDuration::from_hours(1);

/// What one driver needs of the other tools.
pub(super) struct Demand<'a> {
    pub(super) policy: &'a Policy,
    /// The nodes whose turn it is.
    pub(super) starting: &'a [String],
    pub(super) has_nodes_out: bool,
}

/// Why a node may not start yet.
pub(super) fn wait(facts: Facts, policy: &Policy, node: &str, reboots: bool) -> Option<Wait> {
    let of_kured = || locks(facts).find_map(|(set, lock)| awaits_lock(facts, set, lock, reboots));
    let of_request = || awaits_request(facts, policy.node_maintenance_namespace()?, node);
    let detail = policy.shares_with_kured().then(of_kured).flatten().or_else(of_request)?;
    Some(Wait::new(Reason::WaitingForOtherTool, detail))
}

fn locks<'a>(facts: Facts<'a>) -> impl Iterator<Item = (&'a DaemonSetOutline, &'a KuredLock)> {
    facts.store.outlines.kured.iter().filter_map(|set| Some((set, set.kured.as_deref()?)))
}

/// A node that kured is at work on, and when that has taken too long.
fn rebooting(lock: &KuredLock, now: Timestamp) -> Option<(&str, Timestamp)> {
    let mut ends =
        lock.nodes().filter_map(|(node, began)| Some((node, began?.checked_add(LONGEST_REBOOT).ok()?)));
    ends.find(|(_, end)| now < *end)
}

fn awaits_lock(facts: Facts, set: &DaemonSetOutline, lock: &KuredLock, reboots: bool) -> Option<String> {
    let path = format!("{}/{}", set.namespace, set.name);
    if let Some((node, _)) = rebooting(lock, facts.now) {
        return Some(format!("kured is rebooting node {node}, as the lock on DaemonSet {path} says"));
    }
    // kured notes when it takes the lock. A person, who does so to stop all reboots, does not.
    if reboots && lock.nodes().any(|(_, began)| began.is_none()) {
        return Some(format!("reboots are stopped by hand, with kured's lock on DaemonSet {path}"));
    }
    let can_be_taken = !lock.is_full() && refusal(facts, set).is_none();
    (lock.renewal().is_none() && can_be_taken).then(|| format!("taking kured's lock on DaemonSet {path}"))
}

fn refusal(facts: Facts, kured: &DaemonSetOutline) -> Option<Wait> {
    facts.feedback.refusal(&Target::KuredLock(kured.namespace.clone(), kured.name.clone()))
}

/// For status: that nodes start without kured's lock.
pub(crate) fn notes(facts: Facts<'_>) -> impl Iterator<Item = String> {
    locks(facts).filter_map(move |(set, _)| {
        let remedy = "name its DaemonSet in the chart's operator.kuredDaemonSets";
        Some(format!("nodes start without kured's lock ({}); {remedy}", refusal(facts, set)?.detail))
    })
}

fn request<'a>(facts: Facts<'a>, namespace: &str, node: &str) -> Option<&'a NodeMaintenance> {
    let (all, name) = (facts.store.node_maintenances.as_ref()?, Share::name_for(node));
    all.iter().find(|it| it.namespace == namespace && it.name == name)
}

fn is_ours(request: &NodeMaintenance) -> bool {
    request.requestor == REQUESTOR || request.additional_requestors.iter().any(|it| it == REQUESTOR)
}

fn awaits_request(facts: Facts, namespace: &str, node: &str) -> Option<String> {
    let name = Share::name_for(node);
    let refusal = facts.feedback.refusal(&Target::NodeMaintenance(namespace.into(), name.clone()));
    let state = match request(facts, namespace, node) {
        Some(it) if it.is_ready && is_ours(it) && !it.deleting => return None,
        _ if facts.store.node_maintenances.is_none() => {
            "cannot be made: install the maintenance-operator".into()
        }
        _ if let Some(refusal) = refusal => format!("is refused: {}", refusal.detail),
        Some(it) if !it.stage.is_empty() => format!("is {}", it.stage),
        _ => "has yet to be answered".into(),
    };
    Some(format!("NodeMaintenance {namespace}/{name} {state}"))
}

/// Asks for what the drivers need, and gives back what they need no longer.
pub(super) fn write<'a>(
    facts: Facts,
    demands: impl Iterator<Item = Demand<'a>> + Clone,
    decision: &mut Decision,
) {
    for (set, lock) in locks(facts) {
        let mut sharing = demands.clone().filter(|it| it.policy.shares_with_kured());
        let is_needed = sharing.any(|it| it.has_nodes_out || !it.starting.is_empty());
        let busy_until = rebooting(lock, facts.now).map(|(_, end)| end);
        let renewal = lock.renewal().filter(|at| facts.now < *at);
        decision.wake(busy_until.or(renewal).filter(|_| is_needed));
        let value = match is_needed {
            true if renewal.is_none() && busy_until.is_none() && !lock.is_full() => {
                Some(lock.taken(facts.now))
            }
            false if lock.is_held() => lock.released(),
            _ => continue,
        };
        let (daemon_set, key) = (set.clone(), lock.key.clone());
        decision.writes.push(Write::Share(Box::new(Share::KuredLock { daemon_set, key, value })));
    }

    let Some(requests) = &facts.store.node_maintenances else { return };
    let starting = || demands.clone().flat_map(|it| it.starting.iter().map(move |node| (it.policy, node)));
    let asked = starting().filter_map(|(policy, node)| {
        let namespace = policy.node_maintenance_namespace()?;
        match request(facts, namespace, node) {
            None => Some(Share::Ask { namespace: namespace.into(), node: node.clone() }),
            Some(theirs) => (!is_ours(theirs) && !theirs.deleting).then(|| Share::Join(theirs.clone())),
        }
    });
    let is_needed = |node: &String| {
        starting().any(|(_, it)| it == node)
            || facts.feedback.admitting.contains(node)
            || facts.node(node).is_some_and(|it| it.assessment.standing.is_admitted())
    };
    let spent = requests.iter().filter(|it| is_ours(it) && !is_needed(&it.node)).filter_map(|it| {
        match it.requestor == REQUESTOR {
            true => (!it.deleting).then(|| Share::Withdraw(it.clone())),
            false => Some(Share::Leave(it.clone())),
        }
    });
    decision.writes.extend(asked.chain(spent).map(|share| Write::Share(Box::new(share))));
}
