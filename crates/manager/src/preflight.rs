//! `preflight_check`: whether a run could do its work, found out without changing anything.

use std::fmt;
use std::time::Duration;

use gpu_driver_host::Host;
use gpu_driver_model::Node;
use gpu_driver_model::cordon::Holder;
use gpu_driver_model::operands::any_paused;
use gpu_driver_node::{NodePods, RequestError, Start, get_node, send};
use kube::Client;
use kube::api::PostParams;
use kube::core::Request;
use serde_json::{Value, json};

use crate::blockers::Usage;
use crate::plan::{choose_path, is_operator_managed};
use crate::run::find_driver;
use crate::{Error, Settings};

/// Verb, API group, resource and subresource of everything that a run asks for.
const PERMISSIONS: [(&str, &str, &str, &str); 10] = [
    ("get", "", "nodes", ""),
    ("list", "", "nodes", ""),
    ("watch", "", "nodes", ""),
    ("patch", "", "nodes", ""),
    ("get", "", "pods", ""),
    ("list", "", "pods", ""),
    ("watch", "", "pods", ""),
    ("create", "", "pods", "eviction"),
    ("get", "apps", "daemonsets", ""),
    ("get", "resource.k8s.io", "resourceclaims", ""),
];

/// Someone is waiting for the answer, so failures are not retried for long.
const PATIENCE: Duration = Duration::from_secs(5);

/// How a check came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// As it should be.
    Passed,
    /// Worth knowing, and no obstacle in itself.
    Note,
    /// A run would fail.
    Failed,
}

/// One line of the report.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Check {
    /// How it came out.
    pub verdict: Verdict,
    /// What was checked.
    pub subject: String,
    /// What was found.
    pub finding: String,
}

impl Check {
    fn new(verdict: Verdict, subject: impl Into<String>, finding: impl ToString) -> Self {
        Self {
            verdict,
            subject: subject.into(),
            finding: gpu_driver_model::syntax::one_line(&finding.to_string()),
        }
    }

    fn of(subject: impl Into<String>, result: Result<impl ToString, impl ToString>) -> Self {
        match result {
            Ok(finding) => Self::new(Verdict::Passed, subject, finding),
            Err(problem) => Self::new(Verdict::Failed, subject, problem),
        }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.verdict {
            Verdict::Passed => "ok",
            Verdict::Note => "note",
            Verdict::Failed => "FAIL",
        };
        write!(f, "{verdict:4}  {}: {}", self.subject, self.finding)
    }
}

/// Checks API access, each permission, the node, the host's mounts, the modules and their holders.
pub async fn preflight_check(client: &Client, host: &dyn Host, settings: &Settings) -> Vec<Check> {
    let version = send::<Value>(client, Request::new("").get("version", &Default::default())).await;
    let mut pods = None;
    let mut checks = vec![Check::of(
        "API server",
        version.as_ref().map(|version| version["gitVersion"].as_str().unwrap_or("reachable")),
    )];
    if version.is_ok() {
        checks.extend(
            futures::future::join_all(PERMISSIONS.map(|wanted| check_permission(client, wanted))).await,
        );
        let node = get_node(client, &settings.node_name).await;
        checks.push(Check::of(format!("node {}", settings.node_name), node.as_ref().map(describe)));
        // Without the pods, holders are named by UID; the permission checks say why.
        pods = NodePods::watch(client, &settings.node_name, Start::Cached, PATIENCE).await.ok();
    }

    for mount in host.check_mounts() {
        checks.push(Check::of(format!("mount {}", mount.path), mount.problem.map_or(Ok("present"), Err)));
    }
    checks.push(Check::of("driver", find_driver(host).await.and_then(|found| choose_path(found, settings))));
    match check_modules(host, pods.as_ref()) {
        Ok(found) => checks.extend(found),
        Err(error) => checks.push(Check::new(Verdict::Failed, "modules", error)),
    }
    checks
}

async fn check_permission(
    client: &Client,
    (verb, group, resource, subresource): (&str, &str, &str, &str),
) -> Check {
    let review = json!({
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectAccessReview",
        "spec": {"resourceAttributes": {"verb": verb, "group": group, "resource": resource, "subresource": subresource}},
    });
    let reviews = Request::new("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews");
    let answer: Result<Value, RequestError> =
        send(client, reviews.create(&PostParams::default(), review.to_string().into())).await;
    let result = match answer {
        Ok(review) if review["status"]["allowed"] == true => Ok("allowed"),
        Ok(_) => Err("denied; add it to the ClusterRole of this pod's ServiceAccount".to_owned()),
        Err(error) => Err(error.to_string()),
    };
    let separator = if subresource.is_empty() { "" } else { "/" };
    Check::of(format!("permission to {verb} {resource}{separator}{subresource}"), result)
}

fn describe(node: &Node) -> String {
    let facts = [
        Some(if node.unschedulable { "cordoned" } else { "schedulable" }),
        Some(if is_operator_managed(node) { "drained by the operator" } else { "drained by driver-manager" }),
        node.annotations.contains(Holder::Manager.record()).then_some("has driver-manager's cordon record"),
        any_paused(&node.labels).then_some("has paused labels"),
    ];
    facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn check_modules(host: &dyn Host, pods: Option<&NodePods>) -> Result<Vec<Check>, Error> {
    let modules = host.modules()?;
    let mut loaded = modules.unload_order();
    loaded.extend(modules.get("nouveau").map(|module| module.name.as_str()));
    let loaded = if loaded.is_empty() { "none".to_owned() } else { loaded.join(", ") };
    let mut checks = vec![Check::new(Verdict::Passed, "modules", loaded)];

    let pods: Vec<_> = pods.into_iter().flat_map(NodePods::iter).collect();
    let holders = Usage::of(host)?.describe(&pods);
    if holders.is_empty() {
        checks.push(Check::new(Verdict::Passed, "holders", "none"));
    }
    checks.extend(holders.iter().map(|holder| Check::new(Verdict::Note, "holders", holder)));
    Ok(checks)
}
