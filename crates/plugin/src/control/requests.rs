//! The commands that steer a rollout by annotation, and so leave the spec to whoever owns it.

use gpu_driver_api::{Attention, Blocker, Reason, Rollout, RolloutPhase, UpgradeState, keys};
use gpu_driver_decide::ResourceKind;
use gpu_driver_model::Node;
use jiff::{SignedDuration, Timestamp};
use kube::Client;
use serde_json::{Value, json};

use super::{Done, done_with_policy, edit_node, find, patch, unpause};
use crate::drivers::{self, Driver};
use crate::{Error, Snapshot};

impl Driver {
    fn annotation(&self, key: &str) -> Option<&str> {
        self.meta.annotations.as_ref()?.get(key).map(|value| value.trim())
    }

    /// An operator that reads these annotations also reports a rollout's version.
    fn has_earlier_operator(&self) -> bool {
        self.rollout().is_some_and(|rollout| rollout.version.is_none())
    }

    /// A pause that nothing reads must not be reported as made.
    fn ensure_pause_is_read(&self) -> Result<(), Error> {
        if self.has_earlier_operator() && self.fault().is_none() {
            let why =
                "its operator or its CRD is older than this plugin; upgrade it, or set upgradePolicy.paused";
            return Err(Error::NotApplicable(format!("{} cannot be paused: {why}", self.id)));
        }
        Ok(())
    }

    /// Whether its pause annotation is in force and, if so, until when.
    pub(crate) fn pause(&self, now: Timestamp) -> Option<Option<Timestamp>> {
        let value = self.annotation(keys::PAUSE).filter(|value| !["", "false"].contains(value))?;
        let recorded = self.rollout().and_then(|rollout| rollout.pause.as_ref());
        let recorded = recorded.filter(|pause| pause.value.as_deref() == Some(value));
        let until = recorded.and_then(|pause| Some(pause.until.as_ref()?.0)).or(value.parse().ok());
        until.is_none_or(|until| now < until).then_some(until)
    }

    /// Its rollout and that one's ID, or why it cannot be steered now.
    fn steerable(&self) -> Result<(&Rollout, &str), &'static str> {
        if self.has_earlier_operator() {
            return Err("its operator or its CRD is older than this plugin, or its spec cannot be used");
        } else if self.fault().is_some() {
            return Err(
                "no node can start until the error that `kubectl gpu-driver status` shows is corrected",
            );
        }
        let rollout = self.rollout().filter(|_| self.is_observed());
        rollout
            .and_then(|rollout| Some((rollout, rollout.id.as_deref()?)))
            .ok_or("the operator has not seen its latest change; check that it runs, and try again")
    }

    /// The nodes that status names as kept from starting by something of their own, each with the cause.
    fn obstacles(&self) -> impl Iterator<Item = &Blocker> {
        let blockers = self.status.iter().flat_map(|status| &status.blockers);
        blockers.filter(|blocker| {
            blocker.component.is_none() && Reason::parse(&blocker.reason).is_some_and(stops_node)
        })
    }

    /// Whether the operator replaces its driver pods. A ClusterPolicy must say so.
    fn upgrades_automatically(&self) -> bool {
        self.policy.auto_upgrade.unwrap_or(self.id.kind != ResourceKind::ClusterPolicy)
    }
}

/// Whether neither naming a node nor expediting its rollout ends this wait.
fn stops_node(reason: Reason) -> bool {
    reason.attention() == Attention::Repair
        && !matches!(reason, Reason::TooManyUnavailable | Reason::TopologyBudget | Reason::NoCanary)
}

async fn annotate(client: &Client, driver: &Driver, annotations: Value) -> Result<(), Error> {
    patch(client, driver, json!({"metadata": {"annotations": annotations}})).await
}

fn after(duration: SignedDuration) -> Result<Timestamp, Error> {
    let end = Timestamp::now().checked_add(duration).ok().filter(|_| duration.is_positive());
    end.and_then(|end| Timestamp::from_second(end.as_second() + 1).ok())
        .ok_or_else(|| Error::NotApplicable(format!("{duration:#} is no time to wait; give one such as 2h")))
}

/// Lets no new node of a driver start. With one driver, its name may be left out.
pub async fn pause(client: &Client, driver: Option<&str>) -> Result<Done, Error> {
    const PAUSED: &str = "paused; nodes that have lost a pod finish, and no other starts";
    let driver = find(client, driver).await?;
    driver.ensure_pause_is_read()?;
    if driver.annotation(keys::PAUSE) == Some("true") {
        return Ok(Done::new(&driver.id, false, "already paused"));
    }
    annotate(client, &driver, json!({keys::PAUSE: "true"})).await?;
    Ok(Done::new(&driver.id, true, PAUSED))
}

/// As [`pause`], but the rollout goes on by itself after `duration`.
pub async fn pause_for(
    client: &Client,
    driver: Option<&str>,
    duration: SignedDuration,
) -> Result<Done, Error> {
    let (until, driver) = (after(duration)?, find(client, driver).await?);
    driver.ensure_pause_is_read()?;
    annotate(client, &driver, json!({keys::PAUSE: until})).await?;
    let beyond = if driver.policy.paused == Some(true) { ", and beyond by upgradePolicy.paused" } else { "" };
    let message =
        format!("paused until {until}{beyond}; nodes that have lost a pod finish, and no other starts");
    Ok(Done::new(&driver.id, true, &message))
}

/// Ends a pause, whether of the annotation or of the spec.
pub async fn resume(client: &Client, driver: Option<&str>) -> Result<Done, Error> {
    let driver = find(client, driver).await?;
    let edits_spec = unpause(client, &driver).await?;
    let is_annotated = driver.annotation(keys::PAUSE).is_some();
    if is_annotated {
        annotate(client, &driver, json!({keys::PAUSE: null})).await?;
    }
    Ok(match (edits_spec, is_annotated) {
        (true, _) => done_with_policy(&driver, true, "resumed"),
        (false, true) => Done::new(&driver.id, true, "resumed"),
        (false, false) => Done::new(&driver.id, false, "not paused"),
    })
}

/// Rolls the present rollout back now. A pause by annotation ends, since it would hold the way back.
pub async fn abort(client: &Client, driver: Option<&str>) -> Result<Done, Error> {
    let driver = find(client, driver).await?;
    let refuse = |why: &str| Error::NotApplicable(format!("{} cannot be aborted: {why}", driver.id));
    let (rollout, id) = driver.steerable().map_err(refuse)?;
    let target = rollout.last_ready.as_ref().filter(|last| last.revision != rollout.revision);
    let mut message = match (rollout.phase, target.and_then(|last| last.image.as_deref())) {
        (Some(RolloutPhase::Complete), _) => {
            return Err(refuse("its rollout is complete; change the spec to go back"));
        }
        (Some(RolloutPhase::RolledBack), _) if driver.annotation(keys::PAUSE).is_none() => {
            return Ok(Done::new(&driver.id, false, "already rolled back"));
        }
        (_, Some(image)) => format!("aborted; nodes go back to {image} now, within the budget"),
        (_, None) => "aborted; no other node starts, and there is no earlier driver to go back to".into(),
    };
    annotate(client, &driver, json!({keys::ABORT: id, keys::PAUSE: null})).await?;
    if driver.policy.paused == Some(true) {
        message +=
            ". upgradePolicy.paused holds the nodes that had finished; run `kubectl gpu-driver resume`";
    } else if !driver.upgrades_automatically() {
        message += ". Automatic upgrades are off, so each does when you delete its driver pod";
    }
    Ok(Done::new(&driver.id, true, &message))
}

/// Has the present rollout, and no later one, ignore windows and idle waits: to its end, or for `duration`.
pub async fn expedite(
    client: &Client,
    driver: Option<&str>,
    duration: Option<SignedDuration>,
) -> Result<Done, Error> {
    let (until, driver) = (duration.map(after).transpose()?, find(client, driver).await?);
    let refuse = |why: &str| Error::NotApplicable(format!("{} cannot be expedited: {why}", driver.id));
    let (rollout, id) = driver.steerable().map_err(refuse)?;
    match rollout.phase {
        Some(RolloutPhase::Complete) => return Err(refuse("no rollout is under way; change the spec first")),
        Some(RolloutPhase::RolledBack) => return Err(refuse("it is rolled back, which waits for nothing")),
        _ if !driver.upgrades_automatically() => return Err(refuse("its automatic upgrades are off")),
        _ if !driver.runs_driver => return Err(refuse("its driver is turned off; remove `windows` instead")),
        _ => {}
    }
    // The removal of a deleted resource's driver has no ID in status, and no rollout can follow it.
    let id = if driver.meta.deletion_timestamp.is_some() { "true" } else { id };
    let value = until.map_or(id.into(), |until| format!("{id} {until}"));
    annotate(client, &driver, json!({keys::EXPEDITE: value})).await?;
    let end = until.map(|until| format!(" until {until}")).unwrap_or_default();
    let mut message =
        format!("expedited{end}; this rollout ignores windows and idle waits, and keeps its budgets");
    if driver.policy.paused == Some(true) || driver.pause(Timestamp::now()).is_some() {
        message += ". It is paused; run `kubectl gpu-driver resume`";
    }
    let blockers = driver.status.iter().flat_map(|status| &status.blockers);
    if let Some(busy) = blockers.into_iter().find(|it| it.message.ends_with("nothing is evicted")) {
        message += &format!(
            ". New contents evict nobody, so busy nodes such as {} still wait; `kubectl gpu-driver upgrade NODE` empties one",
            busy.node
        );
    }
    if let Some(Blocker { node, reason, message: cause, .. }) = driver.obstacles().next() {
        message += &format!(". That does not move nodes such as {node} ({reason}): {cause}");
    }
    Ok(Done::new(&driver.id, true, &message))
}

/// Has these nodes go next, even in a pause. If one cannot, none is changed.
pub async fn upgrade(client: &Client, nodes: &[String]) -> Result<Done, Error> {
    let all = drivers::list(client).await?;
    // Status names only some nodes. Whoever may not read the whole cluster makes do with those.
    let reports = Snapshot::load(client, None)
        .await
        .map(|mut it| it.cluster.explain(Timestamp::now()))
        .unwrap_or_default();
    let obstacle = |name: &str| {
        let wait = reports.iter().find(|it| it.name == name).and_then(|it| it.wait.as_ref());
        let found = wait
            .filter(|(reason, _)| stops_node(*reason))
            .map(|(reason, detail)| format!("{reason}: {detail}"));
        let named = || all.iter().flat_map(Driver::obstacles).find(|it| it.node == name);
        found.or_else(|| named().map(|it| format!("{}: {}", it.reason, it.message)))
    };
    let (mut due, mut is_in_group) = (Vec::new(), false);
    for name in nodes {
        let (node, _) = edit_node(client, name, |_, _| ()).await?;
        let refuse = |why: &str| Error::NotApplicable(format!("node {name} cannot go next: {why}"));
        let Some(rollout) = rollout_awaiting(&node, &all).map_err(refuse)? else { continue };
        if reports.iter().any(|it| it.name == *name && it.wait.is_none()) {
            continue;
        }
        is_in_group |= node.annotations.contains(&gpu_driver_upgrade::Profile::default().keys().group);
        if let Some(why) = obstacle(name) {
            return Err(refuse(&why));
        }
        due.push((name.as_str(), rollout));
    }
    for (name, rollout) in &due {
        edit_node(client, name, |node, patch| {
            patch.annotate(node, keys::UPGRADE_NEXT, rollout.id.as_deref())
        })
        .await?;
    }
    if due.is_empty() {
        return Ok(Done::new(nodes.join(", "), false, "not waiting for an upgrade"));
    }
    let mut message = String::from("next to be upgraded, within the budget");
    if let Some(opening) = due.iter().find_map(|(_, rollout)| rollout.next_window.as_ref()) {
        message += &format!(", from {}; `kubectl gpu-driver expedite` waits for no window", opening.0);
    }
    if is_in_group {
        message += ". A node goes with its `together` group; in a pause, name every node of that";
    }
    let names: Vec<_> = due.iter().map(|(name, _)| *name).collect();
    Ok(Done::new(names.join(", "), true, &message))
}

/// The rollout that a node may be queued for. Its state label cannot tell, since that is written late.
fn rollout_awaiting<'a>(node: &Node, all: &'a [Driver]) -> Result<Option<&'a Rollout>, &'static str> {
    let owns = |driver: &&Driver| match node.labels.get(keys::OWNER) {
        Some(owner) => driver.id.kind == ResourceKind::NvidiaDriver && driver.id.name == owner,
        None => driver.id.kind == ResourceKind::ClusterPolicy && node.labels.contains(keys::POOL),
    };
    let driver = all.iter().filter(|driver| driver.runs_driver).find(owns).ok_or("no driver owns it")?;
    let (rollout, _) = driver.steerable()?;
    let state = node.labels.get(keys::UPGRADE_STATE).and_then(UpgradeState::parse);
    let some_node_waits = driver.status.as_ref().and_then(|it| it.nodes).is_some_and(|it| it.waiting > 0);
    if state == Some(UpgradeState::Failed) {
        Err("its upgrade has failed; run `kubectl gpu-driver retry` for it")
    } else if node.labels.is_true(keys::UPGRADE_SKIP) {
        Err("it has the label nvidia.com/gpu-driver-upgrade.skip; remove that")
    } else if !driver.upgrades_automatically() {
        Err("automatic upgrades are off; empty it and delete its driver pod")
    } else if rollout.phase == Some(RolloutPhase::Halted) {
        Err("the rollout has halted; see `kubectl gpu-driver status`")
    } else {
        Ok((some_node_waits && !state.is_some_and(UpgradeState::in_progress)).then_some(rollout))
    }
}
