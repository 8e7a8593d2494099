//! The commands that ask for a node's reboot or repair, by annotating it.

use futures::{StreamExt, TryStreamExt, stream};
use gpu_driver_api::{Reason, Remedy, keys};
use gpu_driver_decide::NodeReport;
use gpu_driver_model::{Node, Selector};
use jiff::Timestamp;
use kube::Client;

use super::{Done, edit_node};
use crate::output::{count, some_of};
use crate::{Error, Plan, PlanOptions, Snapshot};

const PATCHES_AT_ONCE: usize = 8;

/// The nodes that a command is for.
#[derive(Clone, Copy, Debug)]
pub enum Nodes<'a> {
    /// These, each of which must be one that the operator looks after.
    Named(&'a [String]),
    /// Those of its nodes that match this label selector.
    Selected(&'a str),
}

/// Something to ask of nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Chore {
    /// A drain and a reboot.
    Reboot,
    /// The step that a node's fault calls for, and at least this one.
    Repair(Remedy),
}

impl Chore {
    fn key(self) -> &'static str {
        if self == Self::Reboot { keys::REBOOT } else { keys::REPAIR }
    }

    fn name(self) -> &'static str {
        if self == Self::Reboot { "reboot" } else { "repair" }
    }

    /// With its boot ID, a node that has rebooted meanwhile is left alone.
    fn value(self, node: &Node) -> &str {
        match self {
            Self::Repair(step) => step.as_str(),
            Self::Reboot if node.boot_id.is_empty() => "true",
            Self::Reboot => &node.boot_id,
        }
    }
}

/// Asks for a reboot or a repair, within the budget. If a named node cannot have it, none is changed.
pub async fn ask_for(
    client: &Client,
    namespace: Option<&str>,
    chore: Chore,
    nodes: Nodes<'_>,
) -> Result<Done, Error> {
    let mut snapshot = Snapshot::load(client, namespace).await?;
    let names = snapshot.choose(nodes)?;
    let changed = annotate(client, &names, chore, true).await?;
    snapshot.ask_for(chore, &names);
    let mut message = format!(
        "queued for a {}, within the budget; follow with `kubectl gpu-driver status --watch`",
        chore.name()
    );
    let reports = snapshot.cluster.explain(Timestamp::now());
    let waits = reports
        .iter()
        .filter(|it| names.contains(&it.name))
        .filter_map(|it| Some((&it.name, it.wait.as_ref()?)));
    let is_news = |reason: Reason| {
        reason.attention() != gpu_driver_api::Attention::None
            || matches!(reason, Reason::OutsideWindow | Reason::NodeClaimed)
    };
    if let Some((node, (reason, _))) = waits.into_iter().find(|(_, (reason, _))| is_news(*reason)) {
        message += &format!(". For now {node} waits ({reason}); see `kubectl gpu-driver explain {node}`");
    }
    Ok(Done::new(title(&names), changed, &message))
}

/// Takes back what [`ask_for`] has asked for. A node that has been emptied for it goes on.
pub async fn withdraw(
    client: &Client,
    namespace: Option<&str>,
    chore: Chore,
    nodes: Nodes<'_>,
) -> Result<Done, Error> {
    let names = Snapshot::load(client, namespace).await?.choose(nodes)?;
    let (changed, name) = (annotate(client, &names, chore, false).await?, chore.name());
    let message = match changed {
        true => format!("no {name} is queued any more; one that has begun goes on"),
        false => format!("no {name} was queued"),
    };
    Ok(Done::new(title(&names), changed, &message))
}

/// What [`ask_for`] would lead to. It writes nothing.
pub async fn plan_chore(
    client: &Client,
    namespace: Option<&str>,
    chore: Chore,
    nodes: Nodes<'_>,
) -> Result<Plan, Error> {
    let mut snapshot = Snapshot::load(client, namespace).await?;
    let names = snapshot.choose(nodes)?;
    snapshot.ask_for(chore, &names);
    let mut plan = snapshot.forecast(&[], Timestamp::now(), PlanOptions::default())?;
    plan.notes.retain(|note| !note.ends_with("already unfinished"));
    Ok(plan)
}

fn title(names: &[String]) -> String {
    if names.len() > 3 {
        format!("{} ({})", count(names.len(), "node"), some_of(names))
    } else {
        names.join(", ")
    }
}

async fn annotate(client: &Client, names: &[String], chore: Chore, asks: bool) -> Result<bool, Error> {
    let edit = |name| {
        edit_node(client, name, move |node, patch| {
            patch.annotate(node, chore.key(), asks.then(|| chore.value(node)))
        })
    };
    let edits = stream::iter(names.iter().map(String::as_str)).map(edit).buffer_unordered(PATCHES_AT_ONCE);
    edits.try_fold(false, async |any, (_, changed)| Ok(any || changed)).await
}

impl Snapshot {
    fn choose(&mut self, nodes: Nodes) -> Result<Vec<String>, Error> {
        let reports = self.cluster.explain(Timestamp::now());
        let is_looked_after = |report: &&NodeReport| report.maintained_by.is_some();
        match nodes {
            Nodes::Named(names) => {
                let check = |name: &String| match reports.iter().find(|it| it.name == *name) {
                    Some(report) if is_looked_after(&report) => Ok(name.clone()),
                    Some(report) => Err(Error::NotApplicable(format!(
                        "the operator does not look after node {name}, because {}",
                        report.because
                    ))),
                    None => Err(Error::no_node(name)),
                };
                names.iter().map(check).collect()
            }
            Nodes::Selected(text) => {
                let refuse = |why: String| Error::NotApplicable(format!("selector {text:?} {why}"));
                if text.trim().is_empty() {
                    return Err(refuse(format!("is empty; for all GPU nodes, write {}", keys::GPU_PRESENT)));
                }
                let selector: Selector =
                    text.parse().map_err(|error| refuse(format!("cannot be read: {error}")))?;
                let matches = |name: &String| {
                    self.objects().nodes.get(name).is_some_and(|it| selector.matches(&it.labels))
                };
                let names: Vec<_> = reports
                    .iter()
                    .filter(is_looked_after)
                    .map(|it| it.name.clone())
                    .filter(matches)
                    .collect();
                if names.is_empty() {
                    Err(refuse("matches no node that the operator looks after".into()))
                } else {
                    Ok(names)
                }
            }
        }
    }

    fn ask_for(&mut self, chore: Chore, names: &[String]) {
        for name in names {
            self.cluster.edit_node(name, |node| {
                node.annotations = node.annotations.with(chore.key(), Some(chore.value(node)))
            });
        }
    }
}
