//! The commands that change something.

mod maintenance;
mod requests;

use std::time::Duration;

use gpu_driver_api::{RolloutPhase, UpgradeState, keys};
use gpu_driver_decide::ResourceKind;
use gpu_driver_model::cordon::{self, Holder};
use gpu_driver_model::{Node, NodePatch};
use gpu_driver_node::{NodeEditor, send};
use jiff::Timestamp;
use kube::Client;
use kube::api::{Patch, PatchParams};
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

pub use self::maintenance::{Chore, Nodes, ask_for, plan_chore, withdraw};
pub use self::requests::{abort, expedite, pause, pause_for, resume, upgrade};
use crate::drivers::{self, Driver};
use crate::output::{self, Tone};
use crate::{Error, Format, Report};

/// How long a node's patch is tried again while others keep changing the node.
const PATIENCE: Duration = Duration::from_secs(10);

/// What a command has done.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Done {
    /// The driver or the node.
    pub name: String,
    /// Whether anything was written.
    pub changed: bool,
    /// What follows from it.
    pub message: String,
}

impl Done {
    fn new(name: impl ToString, changed: bool, message: &str) -> Self {
        Self { name: name.to_string(), changed, message: message.into() }
    }
}

impl Report for Done {
    fn print(&self, format: Format) -> Result<String, Error> {
        output::print(self, format, |page| page.line(Tone::Plain, format!("{}: {}", self.name, self.message)))
    }
}

async fn find(client: &Client, name: Option<&str>) -> Result<Driver, Error> {
    drivers::choose(&drivers::list(client).await?, name).cloned()
}

async fn patch(client: &Client, driver: &Driver, changes: Value) -> Result<(), Error> {
    // Validation is strict, so that an older CRD which lacks the field refuses the patch and does not drop it
    // silently.
    let params = PatchParams { field_manager: Some("kubectl-gpu-driver".into()), ..PatchParams::default() };
    let request =
        driver.id.kind.requests().patch(&driver.id.name, &params.validation_strict(), &Patch::Merge(changes));
    match send::<IgnoredAny>(client, request).await {
        Ok(_) => Ok(()),
        Err(error) if error.to_string().contains("unknown field") => Err(Error::NotApplicable(format!(
            "the installed CRD {} has no upgradePolicy.paused; run `gpu-driver-operator apply-crds`",
            driver.id.kind.crd_name()
        ))),
        Err(error) => Err(Error::during(format!("patch {}", driver.id))(error)),
    }
}

/// Removes `upgradePolicy.paused`, and says whether that is a change.
///
/// This may create `upgradePolicy`. That changes nothing else: the defaults that the API server fills in
/// equal those that apply without it, and a policy that came from the ClusterPolicy is copied.
async fn unpause(client: &Client, driver: &Driver) -> Result<bool, Error> {
    let changes = driver.policy.paused == Some(true);
    if changes && driver.keeps_former_policy() {
        return Err(Error::NotApplicable(format!(
            "{} follows the upgradePolicy of a ClusterPolicy that no longer delegates, which this would replace \
             with the defaults; write spec.upgradePolicy yourself, without `paused`",
            driver.id
        )));
    }
    if changes {
        let mut fields = if driver.has_delegated_policy { json!(driver.policy) } else { json!({}) };
        fields["paused"] = json!(null);
        let policy = json!({"upgradePolicy": fields});
        let spec =
            if driver.id.kind == ResourceKind::ClusterPolicy { json!({"driver": policy}) } else { policy };
        patch(client, driver, json!({"spec": spec})).await?;
    }
    Ok(changes)
}

fn done_with_policy(driver: &Driver, changed: bool, message: &str) -> Done {
    let note = if changed && driver.has_delegated_policy {
        "; it now has a copy of the ClusterPolicy's upgradePolicy, and follows that one again once you remove spec.upgradePolicy"
    } else {
        ""
    };
    Done::new(&driver.id, changed, &format!("{message}{note}"))
}

/// Lets the present rollout, and no later one, go past its canaries.
pub async fn promote(client: &Client, driver: Option<&str>) -> Result<Done, Error> {
    let driver = find(client, driver).await?;
    let refuse = |why: &str| Err(Error::NotApplicable(format!("{} cannot be promoted: {why}", driver.id)));
    let removal =
        driver.rollout().filter(|_| driver.is_observed()).and_then(|it| it.removal.as_ref()?.awaits.as_ref());
    if let Some(value) = removal {
        patch(client, &driver, json!({"metadata": {"annotations": {keys::PROMOTE: value}}})).await?;
        return Ok(Done::new(
            &driver.id,
            true,
            "promoted; the nodes that are to lose this driver are drained, and lose it",
        ));
    }
    if driver.policy.canary.as_ref().is_none_or(|canary| canary.manual != Some(true)) {
        return refuse("its upgradePolicy does not set canary.manual, so it never waits for that");
    }
    let Some(rollout) = driver.rollout().filter(|_| driver.is_observed()) else {
        return refuse("the operator has not seen its latest change; check that it runs, and try again");
    };
    let message = match rollout.phase {
        Some(RolloutPhase::AwaitingPromotion) => "promoted; the other nodes follow the canaries",
        Some(RolloutPhase::Canary | RolloutPhase::Soaking) => {
            "promoted; the other nodes follow once the canaries have passed"
        }
        Some(RolloutPhase::Halted | RolloutPhase::RolledBack) => {
            return refuse("its rollout has failed; correct the spec, or run `kubectl gpu-driver retry`");
        }
        _ => return Ok(Done::new(&driver.id, false, "no canaries wait for promotion")),
    };
    patch(client, &driver, json!({"metadata": {"annotations": {keys::PROMOTE: rollout.id}}})).await?;
    Ok(Done::new(&driver.id, true, message))
}

/// Starts a halted or rolled-back rollout again, and every failed node of it.
pub async fn retry(client: &Client, driver: Option<&str>) -> Result<Done, Error> {
    let driver = find(client, driver).await?;
    let failed = driver.status.as_ref().and_then(|status| status.nodes).is_some_and(|nodes| nodes.failed > 0);
    let message = match driver.rollout().and_then(|rollout| rollout.phase) {
        Some(RolloutPhase::RolledBack) => "the driver in its spec is rolled out again",
        Some(RolloutPhase::Halted)
            if driver.rollout().is_some_and(|it| it.aborted == Some(true) || it.lost.is_some()) =>
        {
            "its rollout goes on"
        }
        _ if failed => "its failed upgrades start again; to retry a first install, delete its driver pod",
        Some(RolloutPhase::Halted) => {
            return Err(Error::NotApplicable(format!(
                "{} has no failed node to retry: a canary broke after its upgrade; delete that driver pod, or change the spec",
                driver.id
            )));
        }
        _ => return Ok(Done::new(driver.id, false, "nothing has failed")),
    };
    let annotations = json!({keys::RETRY: Timestamp::now(), keys::ABORT: null});
    patch(client, &driver, json!({"metadata": {"annotations": annotations}})).await?;
    Ok(Done::new(driver.id, true, message))
}

async fn edit_node(
    client: &Client,
    name: &str,
    decide: impl Fn(&Node, &mut NodePatch),
) -> Result<(Node, bool), Error> {
    if name.is_empty() || name.contains('/') {
        return Err(Error::no_node(name));
    }
    let mut editor = NodeEditor::open(client, name, PATIENCE).await.map_err(|error| match error.code() {
        Some(404) => Error::no_node(name),
        _ => Error::during(format!("read node {name}"))(error),
    })?;
    let changed = editor.edit(decide).await.map_err(Error::during(format!("patch node {name}")))?;
    Ok((editor.node().clone(), changed))
}

/// Starts the upgrade of one failed node again.
pub async fn retry_node(client: &Client, name: &str) -> Result<Done, Error> {
    let requeue = |node: &Node, patch: &mut NodePatch| {
        if node.labels.get(keys::UPGRADE_STATE) == Some(UpgradeState::Failed.as_str()) {
            patch.label(node, keys::UPGRADE_STATE, Some(UpgradeState::Required.as_str()));
        }
    };
    match edit_node(client, name, requeue).await {
        Ok((_, true)) => Ok(Done::new(name, true, "its upgrade starts again")),
        Ok((node, false)) => Err(Error::NotApplicable(format!(
            "node {name} has not failed an upgrade (its state is {}); see `kubectl gpu-driver explain {name}`. To retry \
             a first install, delete its driver pod",
            node.labels.get(keys::UPGRADE_STATE).unwrap_or("unset")
        ))),
        Err(Error::NotFound(problem)) => {
            Err(Error::NotFound(format!("{problem}. To retry a whole driver, write `retry --driver {name}`")))
        }
        Err(error) => Err(error),
    }
}

/// Makes a node's cordon the administrator's, so that it outlasts the upgrade.
pub async fn hold(client: &Client, name: &str) -> Result<Done, Error> {
    let claim = |node: &Node, patch: &mut NodePatch| {
        cordon::cordon(node, Holder::Operator, patch);
        // An existing record becomes `true`: the cordon is the administrator's. A holder without a record
        // needs none, since it will find the node cordoned and record that itself.
        for record in [Holder::Operator, Holder::Manager].map(Holder::record) {
            patch.annotate(node, record, node.annotations.contains(record).then_some("true"));
        }
        // In mid-upgrade the operator does need one. It would take a cordon without a record for one that
        // NVIDIA's operator made, and lift it.
        if node
            .labels
            .get(keys::UPGRADE_STATE)
            .and_then(UpgradeState::parse)
            .is_some_and(UpgradeState::in_progress)
        {
            patch.annotate(node, Holder::Operator.record(), Some("true"));
        }
    };
    let (_, changed) = edit_node(client, name, claim).await?;
    Ok(Done::new(name, changed, &format!("held; it stays cordoned until `kubectl uncordon {name}`")))
}
