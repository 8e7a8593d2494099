//! Trying a new driver pod in a dry run, before any node is disturbed for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::Backoff;
use gpu_driver_model::syntax::one_line;
use gpu_driver_upgrade::Wait;
use k8s_openapi::api::core::v1::PodTemplateSpec;

use super::error::WriteError;
use super::uptime::{Alarm, Uptime};
use crate::decision::{DryRun, RefusalKind};

/// Policies change in mid-rollout too.
pub(super) const ACCEPTANCE_LASTS: Duration = Duration::from_secs(10);
const AFTER_REFUSAL: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(15));
/// A pod is missing for a moment in every upgrade, so the cause is looked for only if that lasts.
const WHILE_POD_IS_MISSING: Backoff = Backoff::new(Duration::from_secs(4), Duration::from_secs(120));

/// By [`DryRun::template`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct DryRuns(BTreeMap<Arc<str>, Tried>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Tried {
    is_in_flight: bool,
    /// Whether a write of the decision that is being admitted waits for a new try.
    is_awaited: bool,
    passed_at: Option<Uptime>,
    refusal: Option<(RefusalKind, Wait)>,
    /// Tries in a row that did not pass, and when the next may follow.
    failures: u32,
    retry_at: Uptime,
    /// While a pod is missing: how often the cause has been looked for, and when that is next due.
    search: Option<(u32, Uptime)>,
}

impl DryRuns {
    /// Whether a node may be disturbed for the pod of this template.
    pub(super) fn has_passed(&mut self, template: &Arc<str>, now: Uptime) -> bool {
        let tried = self.0.entry(template.clone()).or_default();
        let has_passed = tried.passed_at.is_some_and(|at| now < at + ACCEPTANCE_LASTS);
        tried.is_awaited |= !has_passed;
        has_passed
    }

    /// Ends a decision. Of the dry runs that it offers, returns those to send.
    pub(super) fn due(&mut self, offered: &[DryRun], now: Uptime, alarm: &mut Alarm) -> Vec<DryRun> {
        self.0.retain(|template, tried| {
            tried.is_in_flight || offered.iter().any(|it| it.template == *template)
        });
        let mut due = Vec::new();
        for dry_run in offered {
            let tried = self.0.entry(dry_run.template.clone()).or_default();
            let is_awaited = std::mem::take(&mut tried.is_awaited);
            if tried.is_in_flight {
                continue;
            }
            let searches = tried.is_search_due(dry_run.pod_is_missing, now, alarm);
            if (is_awaited || searches || tried.refusal.is_some()) && alarm.is_due(tried.retry_at, now) {
                tried.is_in_flight = true;
                due.push(dry_run.clone());
            }
        }
        due
    }

    /// Returns the refusal if it is new.
    pub(super) fn settle(
        &mut self,
        dry_run: &DryRun,
        sent: &PodTemplateSpec,
        answer: Result<&PodTemplateSpec, &WriteError>,
        now: Uptime,
    ) -> Option<String> {
        let tried = self.0.get_mut(&dry_run.template)?;
        tried.is_in_flight = false;
        let before = tried.refusal.take();
        let Some((kind, wait)) = refusal(dry_run, sent, answer) else {
            tried.passed_at = Some(now);
            tried.failures = 0;
            return None;
        };
        tried.passed_at = (kind == RefusalKind::OnePodTooMany).then_some(now);
        tried.failures = tried.failures.saturating_add(1);
        let asked_for = answer.err().and_then(|error| error.retry_after).unwrap_or_default();
        tried.retry_at = now + AFTER_REFUSAL.pause(tried.failures, tried.failures.into()).max(asked_for);

        let kind_before = before.as_ref().map(|(kind, _)| *kind);
        if kind == RefusalKind::Unanswered && kind_before == Some(RefusalKind::Denied) {
            tried.refusal = before;
            return None;
        }
        let is_news = kind_before != Some(kind) && kind != RefusalKind::OnePodTooMany;
        let news = is_news.then(|| wait.detail.clone());
        tried.refusal = Some((kind, wait));
        news
    }

    pub(super) fn refusals(&self) -> BTreeMap<Arc<str>, (RefusalKind, Wait)> {
        self.0
            .iter()
            .filter_map(|(template, tried)| Some((template.clone(), tried.refusal.clone()?)))
            .collect()
    }
}

impl Tried {
    fn is_search_due(&mut self, pod_is_missing: bool, now: Uptime, alarm: &mut Alarm) -> bool {
        if !pod_is_missing {
            self.search = None;
            return false;
        }
        let (tries, due_at) = self.search.get_or_insert((1, now + WHILE_POD_IS_MISSING.pause(1, 0)));
        let is_due = alarm.is_due(*due_at, now);
        if is_due {
            *tries = tries.saturating_add(1);
            *due_at = now + WHILE_POD_IS_MISSING.pause(*tries, 0);
        }
        is_due
    }
}

fn refusal(
    dry_run: &DryRun,
    sent: &PodTemplateSpec,
    answer: Result<&PodTemplateSpec, &WriteError>,
) -> Option<(RefusalKind, Wait)> {
    let (kind, cause) = match answer {
        Ok(stored) => {
            let field = rewritten(sent, stored).filter(|_| dry_run.test.is_none())?;
            (
                RefusalKind::Denied,
                format!("a mutating webhook changes {field}, which the operator depends on"),
            )
        }
        // That says nothing about the DaemonSet controller, which is who creates the real pod.
        Err(error) if error.message.contains("cannot create resource") => return None,
        Err(error) if error.message.contains("does not support dry run") => return None,
        Err(error) if is_one_pod_too_many(&error.message) => {
            (RefusalKind::OnePodTooMany, error.message.clone())
        }
        Err(error) if error.is_denial() => (RefusalKind::Denied, error.message.clone()),
        Err(error) => (RefusalKind::Unanswered, error.message.clone()),
    };
    let verdict = if kind == RefusalKind::Unanswered { "cannot be tried" } else { "is not admitted" };
    let test = dry_run.test.as_ref().and_then(|pod| pod.metadata.as_ref()?.labels.as_ref()?.get(keys::TEST));
    let whose =
        test.map_or_else(|| format!("DaemonSet {}", dry_run.daemon_set), |name| format!("test {name}"));
    let detail = one_line(&format!("a pod of {whose} {verdict}: {cause}"));
    Some((kind, Wait::new(Reason::PodRefused, detail)))
}

/// Reads "exceeded quota: NAME, requested: pods=1, used: pods=8, limited: pods=8". With a quota of CPU or
/// memory, it is unknown whether the old pod frees enough.
fn is_one_pod_too_many(message: &str) -> bool {
    let counts = message.split_once("exceeded quota").and_then(|(_, rest)| rest.split_once("used: "));
    let Some((used, limited)) = counts.and_then(|(_, rest)| rest.split_once(", limited: ")) else {
        return false;
    };
    let counts_pods = |entry: &str| {
        entry
            .split_once('=')
            .is_some_and(|(name, count)| ["pods", "count/pods"].contains(&name) && count != "0")
    };
    used == limited && used.split(',').all(counts_pods)
}

/// The first of the things by which the operator knows a driver pod that admission has changed. It would
/// not find such a pod, or take it for outdated and replace it for ever.
fn rewritten(sent: &PodTemplateSpec, stored: &PodTemplateSpec) -> Option<String> {
    let label = |pod: &PodTemplateSpec, key| pod.metadata.as_ref()?.labels.as_ref()?.get(key).cloned();
    if let Some(key) =
        [keys::COMPONENT, keys::APP].into_iter().find(|key| label(sent, *key) != label(stored, *key))
    {
        return Some(format!("its label {key}"));
    }
    let workload = gpu_driver_placement::workload_fingerprint;
    if workload(sent) != workload(stored) {
        return Some(format!("its annotation {}", keys::WORKLOAD_FINGERPRINT));
    }
    let digest = |pod: &PodTemplateSpec| {
        let spec = pod.spec.as_ref()?;
        let containers = spec.init_containers.iter().flatten().chain(&spec.containers);
        let mut variables = containers.flat_map(|container| container.env.iter().flatten());
        variables.find(|variable| variable.name == keys::DIGEST_ENV)?.value.clone()
    };
    (digest(sent) != digest(stored)).then(|| format!("its variable {}", keys::DIGEST_ENV))
}
