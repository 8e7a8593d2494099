//! Whether the namespace's ResourceQuotas leave room for the drivers' and components' pods.

use gpu_driver_model::Controller;
use serde_json::Value;

use super::dry_run::DryRun;
use super::rehearsal::Rehearsal;
use super::remark::{Checked, Remark, Verdict, or_ok};
use super::survey::Survey;
use crate::chain::{DRIVER, GPUS};
use crate::fetch::{items, name_of, text};
use crate::output::count;

/// The class of drivers and components, unless their resources name another.
const PRIORITY_CLASS: &str = "system-node-critical";
const POD_COUNTS: [&str; 2] = ["pods", "count/pods"];
/// A quota on one of these refuses every container that does not state it.
const COMPUTE: [&str; 6] =
    ["cpu", "memory", "requests.cpu", "requests.memory", "limits.cpu", "limits.memory"];

pub(super) fn check(survey: &Survey, rehearsal: Option<&Rehearsal>) -> Checked {
    let refusal = refusal(survey);
    let quotas = match (&survey.quotas, refusal.is_some()) {
        (Err(_), true) => &[][..],
        (quotas, _) => quotas.as_ref()?,
    };
    let mut remarks = Vec::from_iter(refusal);
    let is_refused = !remarks.is_empty();
    for quota in quotas.iter().filter(|quota| counts_our_pods(quota)) {
        remarks.extend(lack_of_pods(survey, rehearsal, quota));
        remarks.extend(unstated_resources(survey, quota).filter(|_| !is_refused));
    }
    or_ok(remarks, format!("no ResourceQuota of namespace {} is in the way", survey.namespace))
}

fn refusal(survey: &Survey) -> Option<Remark> {
    let DryRun::RefusedByQuota(message) = &survey.dry_run else { return None };
    let is_one_pod_over =
        POD_COUNTS.iter().any(|name| message.contains(&format!("requested: {name}=1, used:")));
    let fix = match message.contains("insufficient quota") {
        // As on GKE, the priority class needs a quota that names it. The chart brings one.
        true if !survey.is_installed() => return None,
        true => "Set the chart's `resourceQuota.enabled=true`, which makes a quota for the priority class.",
        // A full quota does no harm if every node has its pods, which `lack_of_pods` finds out.
        false if is_one_pod_over && survey.quotas.is_ok() => return None,
        false => {
            "Raise or remove the quota, or give the namespace a LimitRange with default requests and limits."
        }
    };
    Some(Remark::new(Verdict::Problem, format!("a driver pod was refused in a dry run: {message}"), fix))
}

/// Our pods have a priority class, no deadline and, by default, no requests.
fn counts_our_pods(quota: &Value) -> bool {
    let is_met = |scope: &str| matches!(scope, "NotTerminating" | "BestEffort" | "PriorityClass");
    let holds = |expression: &Value| {
        let names_class = items(&expression["values"]).iter().any(|class| class == PRIORITY_CLASS);
        match text(&expression["operator"]) {
            "In" => names_class,
            "NotIn" => !names_class,
            "Exists" => is_met(text(&expression["scopeName"])),
            _ => false,
        }
    };
    items(&quota["spec"]["scopes"]).iter().all(|scope| is_met(text(scope)))
        && items(&quota["spec"]["scopeSelector"]["matchExpressions"]).iter().all(holds)
}

fn lack_of_pods(survey: &Survey, rehearsal: Option<&Rehearsal>, quota: &Value) -> Option<Remark> {
    // Kubernetes writes 2000 as `2k`.
    let number = |value: &Value| text(value).replace('k', "000").parse::<usize>().ok();
    let room = |name: &&str| {
        let used = number(&quota["status"]["used"][name]).unwrap_or(0);
        Some(number(&quota["spec"]["hard"][name])?.saturating_sub(used))
    };
    let (room, name) = (POD_COUNTS.iter().filter_map(room).min()?, name_of(quota));
    let left = format!("ResourceQuota {name} has room for {}", count(room, "more pod"));
    let fix = format!("Raise it: `kubectl -n {} edit resourcequota {name}`.", survey.namespace);
    let Some(to_come) = rehearsal.and_then(|rehearsal| pods_to_come(survey, rehearsal)) else {
        let message =
            format!("{left}; how many are to come cannot be told without nodes, pods and resources");
        return Some(Remark::new(Verdict::Unchecked, message, fix));
    };
    (to_come > room).then(|| Remark::new(Verdict::Problem, format!("{left}, and {to_come} are to come"), fix))
}

/// The pods that the nodes are due and do not have.
fn pods_to_come(survey: &Survey, rehearsal: &Rehearsal) -> Option<usize> {
    let due = rehearsal.gpu_nodes.iter().map(|(_, report)| {
        let components = report.chain.iter().filter(|link| ![DRIVER, GPUS].contains(&link.name.as_str()));
        usize::from(report.owner.is_some()) + components.count()
    });
    let pods = survey.pods.as_ref().ok()?.iter();
    let ours = pods
        .filter(|it| it.controller == Controller::DaemonSet && (it.is_driver() || it.component.is_some()));
    Some(due.sum::<usize>().saturating_sub(ours.count()))
}

fn unstated_resources(survey: &Survey, quota: &Value) -> Option<Remark> {
    let has_default = |name: &str| {
        let (kind, resource) = name.split_once('.').unwrap_or(("requests", name));
        let field = if kind == "limits" { "default" } else { "defaultRequest" };
        let mut limits = survey.limit_ranges.iter().flat_map(|range| items(&range["spec"]["limits"]));
        limits.any(|limit| limit["type"] == "Container" && limit[field].get(resource).is_some())
    };
    let limited = COMPUTE.into_iter().filter(|name| quota["spec"]["hard"].get(name).is_some());
    let unstated: Vec<_> = limited.filter(|name| !has_default(name)).collect();
    (!unstated.is_empty()).then(|| {
        let (name, unstated) = (name_of(quota), unstated.join(", "));
        Remark::new(
            Verdict::Warning,
            format!("ResourceQuota {name} refuses containers without {unstated}, which ours lack by default"),
            "Take those out of the quota, or give the namespace a LimitRange with defaults for them.",
        )
    })
}
