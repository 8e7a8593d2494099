//! `migrate --check`: whether a migration is complete.

use gpu_driver_api::{Reason, keys};
use kube::Client;
use kube::api::ListParams;
use serde::Serialize;
use serde_json::Value;

use super::installation::Installation;
use super::release::Release;
use super::scraping;
use crate::fetch::{Collection, items, name_of, text};
use crate::output::{self, Tone};
use crate::{Error, Format, OperatorState, OperatorStatus, Report};

const DO_THE_REST: &str = "run `kubectl gpu-driver migrate` for the steps that are left";
const NONE_HELD: &str = "The way back keeps no node from upgrades";
const DISCOVERY_CRD: &str = "nodefeatures.nfd.k8s-sigs.io";

/// The answer of `migrate --check`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MigrationCheck {
    /// Whether every requirement is met.
    pub done: bool,
    /// What must be true after a migration.
    pub requirements: Vec<Requirement>,
}

/// One thing that must be true after a migration.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Requirement {
    /// What it is.
    pub name: &'static str,
    /// Why it is not met, and what to do.
    pub problem: Option<String>,
}

/// Checks that this operator alone manages the cluster, and that nothing can bring NVIDIA's back.
pub async fn check_migration(client: &Client, namespace: Option<&str>) -> Result<MigrationCheck, Error> {
    let found = Installation::find(client, namespace).await?;
    let operator = OperatorStatus::look_up(client, &found.namespace).await;
    let discovery_crd = Collection::crds().get(client, DISCOVERY_CRD).await;
    let had_discovery = discovery_crd.map_err(Error::during(format!("read CRD {DISCOVERY_CRD}")))?.is_some();

    let requirements = [
        (
            "This operator holds the lease",
            (operator.state != OperatorState::Running)
                .then(|| format!("{}; {DO_THE_REST}", operator.message)),
        ),
        ("It has taken over every resource, under its own CRDs", not_taken_over(&found)),
        (
            "Its release has the resources that NVIDIA's chart made",
            found.has_resources_to_adopt().then(|| format!("Helm cannot change them; {DO_THE_REST}")),
        ),
        (
            "What scraped NVIDIA's operator reaches this one",
            scraping::problem(client, &found.namespace).await?,
        ),
        (
            "NVIDIA's operator is gone",
            found.theirs.as_ref().map(|it| format!("Deployment {} exists; {DO_THE_REST}", name_of(it))),
        ),
        ("NVIDIA's Helm release is gone", release_is_left(&found)),
        (NONE_HELD, held_node(client, DO_THE_REST).await?),
        ("Node Feature Discovery runs, if it did", discovery_is_down(&found.discovery, had_discovery)),
    ];
    Ok(MigrationCheck::of(requirements))
}

/// Checks that NVIDIA's operator alone manages the cluster again.
pub async fn check_way_back(client: &Client, namespace: Option<&str>) -> Result<MigrationCheck, Error> {
    const REST: &str = "run `kubectl gpu-driver migrate --back` for the steps";
    let found = Installation::find(client, namespace).await?;
    let operator = OperatorStatus::look_up(client, &found.namespace).await;
    let is_installed = found.their_release().is_some_and(|it| it.is_deployed);
    let is_left = found.ours.is_some() || found.our_release().is_some();
    Ok(MigrationCheck::of([
        (
            "NVIDIA's operator holds the lease",
            (operator.state != OperatorState::Nvidia).then(|| format!("{}; {REST}", operator.message)),
        ),
        ("Its Helm release is deployed", (!is_installed).then(|| REST.into())),
        (NONE_HELD, held_node(client, REST).await?),
        ("This operator and its release are gone", is_left.then(|| REST.into())),
    ]))
}

async fn held_node(client: &Client, remedy: &str) -> Result<Option<String>, Error> {
    let held = Collection::v1("", "nodes", None)
        .list::<Value>(client, ListParams::default().labels(keys::HELD_FOR_WAY_BACK))
        .await;
    Ok(held
        .map_err(Error::during("list nodes"))?
        .first()
        .map(|node| format!("it holds {}; {remedy}", name_of(node))))
}

impl MigrationCheck {
    fn of<const N: usize>(requirements: [(&'static str, Option<String>); N]) -> Self {
        let requirements = Vec::from(requirements.map(|(name, problem)| Requirement { name, problem }));
        Self { done: requirements.iter().all(|it| it.problem.is_none()), requirements }
    }
}

fn not_taken_over(found: &Installation) -> Option<String> {
    if found.resources.is_empty() {
        return Some("there is no ClusterPolicy, GPUCluster or NVIDIADriver; check --context".into());
    }
    found.resources.iter().find_map(|(kind, resource)| {
        let is_current = |it: &&Value| it["observedGeneration"] == resource["metadata"]["generation"];
        let conditions = || items(&resource["status"]["conditions"]).iter().filter(is_current);
        let name = format!("{} {}", kind.api().kind, name_of(resource));
        match conditions().find(|it| it["type"] == "FieldsKept") {
            Some(kept) if kept["status"] == "True" => conditions()
                .find(|it| it["reason"] == Reason::ReconcileFailed.as_str())
                .map(|refused| format!("{name} cannot be used: {}", text(&refused["message"]))),
            Some(lost) => Some(format!("{name}: {}", text(&lost["message"]))),
            None => Some(format!(
                "{name} has no current status from this operator, or the CRDs are NVIDIA's; {DO_THE_REST}"
            )),
        }
    })
}

fn release_is_left(found: &Installation) -> Option<String> {
    if let Some(cause) = &found.hidden_releases {
        return Some(format!("this needs the right to list Secrets: {cause}"));
    }
    found.their_release().map(|release @ Release { namespace, name, chart, .. }| {
        let fix = if release.is_wrapper() {
            format!(
                "once our release has the resources, take NVIDIA's chart out of the chart {chart}, upgrade the release, and \
                 install Node Feature Discovery from its own chart"
            )
        } else {
            DO_THE_REST.into()
        };
        format!("upgrading {namespace}/{name} as it is would put NVIDIA's CRDs back, and uninstalling it may delete every driver; {fix}")
    })
}

/// Helm leaves a chart's CRDs behind, so those tell that there was one.
fn discovery_is_down(workers: &[Value], had_discovery: bool) -> Option<String> {
    let runs = |set: &Value| set["status"]["numberReady"].as_i64() > Some(0);
    match workers.first() {
        _ if workers.iter().any(runs) => None,
        Some(set) => Some(format!("DaemonSet {} has no ready pod; read its events", name_of(set))),
        None => had_discovery.then(|| {
            "it has no DaemonSet; install its chart with charts/node-feature-discovery-values.yaml".into()
        }),
    }
}

impl Report for MigrationCheck {
    fn print(&self, format: Format) -> Result<String, Error> {
        output::print(self, format, |page| {
            for Requirement { name, problem } in &self.requirements {
                match problem {
                    None => page.line(Tone::Good, format!("yes  {name}")),
                    Some(problem) => page.line(Tone::Bad, format!("NO   {name}: {problem}")),
                }
            }
            page.gap();
            let done = "The migration is done.";
            page.line(Tone::Heading, if self.done { done } else { "The migration is not done." });
        })
    }
}
