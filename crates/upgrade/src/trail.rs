//! What an upgrade leaves behind: the facts for its Events, and a record on the node of what it has cost.
//!
//! The record goes into the patch that releases the node, so it costs no request and a crash cannot lose it.

use gpu_driver_api::{Rollout, UpgradeState};
use gpu_driver_model::{Node, NodePatch};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::checks::short_hash;
use crate::context::Context;
use crate::fleet::Member;
use crate::outcome::Action;
use crate::progress::Progress;

/// The JSON in the annotation [`Keys::last`](crate::Keys::last): what the latest rollout to touch a node has cost there. Fields may be
/// added, with defaults, but never changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct LastUpgrade {
    /// The ID of that rollout.
    pub rollout: String,
    /// Whether the node has finished an upgrade in it, and was not only given back untouched.
    pub upgraded: bool,
    /// How many pods were evicted.
    pub evictions: u32,
    /// For how long the node was out of service.
    pub seconds: u32,
    /// The part of that until it was empty.
    #[serde(skip_serializing_if = "is_zero")]
    pub emptying: u32,
    /// The part from then until its driver was ready.
    #[serde(skip_serializing_if = "is_zero")]
    pub starting_driver: u32,
    /// The rest, for its components and checks.
    #[serde(skip_serializing_if = "is_zero")]
    pub validating: u32,
    /// Stands for the driver pod and the boot in which the node was released.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) run: String,
    /// How often that pod had restarted by then.
    #[serde(skip_serializing_if = "is_zero")]
    pub(crate) restarts: u32,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

/// A restart within one of these is a crash. A reboot restarts every container.
pub(crate) fn run_of(member: &Member) -> Option<(String, u32)> {
    let pod = member.live_pod()?;
    Some((short_hash(&format!("{} {}", pod.uid, member.node.boot_id)), pod.driver.as_ref()?.all_restarts))
}

impl LastUpgrade {
    /// The record under `key`, which is [`Keys::last`](crate::Keys::last), if the node has one that can be read.
    pub fn of(node: &Node, key: &str) -> Option<Self> {
        serde_json::from_str(node.annotations.get(key)?).ok()
    }
}

/// Adds the versions, the rollout and the evicted pods to a change of state, and the record to a release.
pub(crate) fn complete(cx: Context, member: &Member, rollout: &Rollout, action: &mut Action) {
    let Action::Patch { patch, transition, .. } = action else { return };
    // Under a hold, such as for a spec that cannot be read, nodes finish the rollout that they began in.
    let rollout = cx.fleet.hold.and(cx.fleet.release.stored).unwrap_or(rollout);
    let rollout = rollout.id.as_deref().unwrap_or_default();
    let is_done = transition.as_ref().is_some_and(|it| it.state == UpgradeState::Done);
    let backs_out = member.standing.is_admitted()
        && patch.new_label(&cx.keys().state) == Some(UpgradeState::Required.as_str());
    if (is_done || backs_out) && !member.is_beside_rollout() {
        add_to_record(cx, member, rollout, is_done, patch);
    }
    let Some(transition) = transition else { return };
    let progress = member.standing.progress.as_ref().filter(|_| member.standing.is_admitted());
    let to = match member.pool {
        "" => "",
        _ if is_done || member.keeps_its_driver => member.version,
        _ => cx.fleet.release.version_in_force,
    };
    transition.from_version = progress.map_or(member.version, |progress| &progress.from).into();
    transition.to_version = to.into();
    transition.rollout = rollout.into();
    transition.evicted = evicted(member);
    transition.tasks = member.all_tasks().collect();
}

/// The pods that the node has been emptied of so far. One that is still running has been spared.
pub(crate) fn evicted(member: &Member) -> Vec<String> {
    let mut due = member.standing.progress.as_ref().map(|it| it.evicted.clone()).unwrap_or_default();
    if !due.is_empty() {
        for pod in member.pods.iter().filter(|pod| pod.occupies_node() && !pod.terminating) {
            let path = pod.path();
            due.retain(|other| *other != path);
        }
    }
    due
}

/// A node can pass twice in one rollout, as when that is rolled back.
fn add_to_record(cx: Context, member: &Member, rollout: &str, upgraded: bool, patch: &mut NodePatch) {
    let key = &cx.keys().last;
    let mut record = LastUpgrade::of(member.node, key).filter(|it| it.rollout == rollout).unwrap_or_default();
    record.rollout = rollout.into();
    record.upgraded |= upgraded;
    if upgraded {
        (record.run, record.restarts) = run_of(member).unwrap_or_default();
    }
    record.evictions = record.evictions.saturating_add(evicted(member).len().try_into().unwrap_or(u32::MAX));
    let phases = member.standing.progress.as_ref().map(|it| phases(it, cx.now)).unwrap_or_default();
    for (sum, seconds) in
        [&mut record.emptying, &mut record.starting_driver, &mut record.validating].into_iter().zip(phases)
    {
        *sum = sum.saturating_add(seconds);
        record.seconds = record.seconds.saturating_add(seconds);
    }
    patch.annotate(member.node, key, serde_json::to_string(&record).ok().as_deref());
}

/// The seconds that emptying, starting the driver and validating have taken. They add up to the time since the cordon.
fn phases(progress: &Progress, now: Timestamp) -> [u32; 3] {
    let Some(started) = progress.started else { return [0; 3] };
    let until = |end: Option<Timestamp>| {
        end.unwrap_or(now).min(now).duration_since(started).as_secs_f64().ceil() as u32
    };
    let (ready, released) = (until(progress.validating), until(None));
    let empty = until(progress.emptied).min(ready);
    [empty, ready - empty, released - ready]
}
