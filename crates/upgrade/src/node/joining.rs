//! The checks of an upgrade, for a node that has just joined and is kept free of jobs by a startup taint.
//!
//! Nothing is stored. A test's pod stays until the taint has gone, and is its own record.

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::{Claims, DaemonSetOutline, Phase, Pod, Scheduling};
use jiff::Timestamp;

use super::health::unapplied_mig_layout;
use super::state::NodeUpgrade;
use super::validators::will_run_on;
use crate::checks::{self, Test, short_hash};
use crate::context::Context;
use crate::fleet::{Fleet, Member};
use crate::outcome::TestPod;
use crate::policy::Policy;
use crate::wait::Wait;

/// What a node that has joined has yet to pass.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Joining {
    /// The first check that is not met.
    pub wait: Wait,
    /// The pod to create for it.
    pub test: Option<TestPod>,
    /// The names of the test pods to keep.
    pub test_pods: Vec<String>,
}

impl Policy {
    /// `None` once the node has passed. `unmet` is what the caller still waits for, such as a driver.
    pub fn check_joining(&self, fleet: &Fleet, member: &Member, unmet: Option<Wait>) -> Option<Joining> {
        let claims = Claims::default();
        let cx = Context::new(fleet, self, &claims, Timestamp::UNIX_EPOCH);
        let tests = if self.hosts_vms || member.pool.is_empty() { &[][..] } else { &self.checks.tests };
        let driver = member.live_pod().map_or("", |pod| &pod.uid);
        let pod_name = |test: &Test| {
            format!(
                "gpu-driver-test-{}-{}",
                test.name,
                short_hash(&format!("{} {driver} {}", member.node.uid, test.id))
            )
        };
        let (wait, test) = match fault(cx, member, !tests.is_empty())
            .or(unmet)
            .or_else(|| unmet_check(cx, member, !tests.is_empty()))
        {
            Some(wait) => (wait, None),
            None => tests.iter().find_map(|test| unmet_test(member, test, pod_name(test)))?,
        };
        Some(Joining { wait, test, test_pods: tests.iter().map(pod_name).collect() })
    }
}

/// What will not pass by itself.
fn fault<'a>(cx: Context<'_, 'a>, member: &Member<'a>, has_tests: bool) -> Option<Wait> {
    let node = member.node;
    let is_kept_off = |set: &DaemonSetOutline| {
        let taint =
            set.scheduling.untolerated(node).filter(|taint| !taint.key.starts_with("node.kubernetes.io/"))?;
        let detail = format!(
            "DaemonSet {}/{} does not tolerate the taint {}",
            set.namespace,
            set.name,
            Scheduling::show(taint)
        );
        set.scheduling.selects(&node.name, &node.labels).then(|| Wait::new(Reason::ValidationFailed, detail))
    };
    let is_users_validator =
        |set: &&DaemonSetOutline| cx.policy.validator.as_ref().is_some_and(|it| it.matches(&set.pod_labels));
    let plugins = cx.fleet.plugins.iter().copied().filter(|_| has_tests && member.gpus == 0);
    let has_failed = |pod: &Pod| pod.failed || pod.component.as_ref().is_some_and(|it| it.is_failing);

    if let Some(condition) = cx.policy.checks.raised_since(node, None) {
        Some(Wait::new(Reason::NodeUnhealthy, checks::describe(condition)))
    } else if counts_gpus(cx) && node.unhealthy_gpus > 0 && member.gpus > 0 {
        Some(Wait::new(
            Reason::GpusMissing,
            format!("{} of its GPUs are not allocatable", node.unhealthy_gpus),
        ))
    } else if node.labels.get(keys::MIG_CONFIG_STATE) == Some("failed")
        && let Some(detail) = unapplied_mig_layout(cx, node)
    {
        Some(Wait::new(Reason::MigFailed, detail))
    } else if cx.validators(member).any(has_failed)
        && let Some(detail) = NodeUpgrade::new(cx, member).unready_validator()
    {
        Some(Wait::new(Reason::ValidationFailed, detail))
    } else {
        cx.fleet.daemon_sets.iter().filter(is_users_validator).chain(plugins).find_map(is_kept_off)
    }
}

fn counts_gpus(cx: Context) -> bool {
    !cx.policy.checks.skips_gpu_count && !cx.policy.hosts_vms
}

fn unmet_check<'a>(cx: Context<'_, 'a>, member: &Member<'a>, has_tests: bool) -> Option<Wait> {
    let node = member.node;
    let has_plugin = cx.fleet.plugins.iter().any(|plugin| will_run_on(plugin, node));
    let lacks_gpus = member.gpus == 0 && (has_tests || (counts_gpus(cx) && has_plugin));
    let detail = NodeUpgrade::new(cx, member)
        .unready_validator()
        .or_else(|| unapplied_mig_layout(cx, node))
        .or_else(|| lacks_gpus.then(|| "it offers no GPU yet".into()))?;
    Some(Wait::new(Reason::Validating, detail))
}

fn unmet_test(member: &Member, test: &Test, name: String) -> Option<(Wait, Option<TestPod>)> {
    let running = Wait::new(Reason::Testing, format!("running test {} (pod {name})", test.name));
    match member.test_pods.iter().find(|pod| pod.name == name) {
        None => Some((running, Some(TestPod::new(name, test)))),
        Some(pod) if pod.phase != Phase::Finished || pod.terminating => Some((running, None)),
        Some(pod) if pod.failed => {
            let detail = format!(
                "test {} has failed, and runs again if you delete {}",
                test.name,
                pod.why_not_ready()
            );
            Some((Wait::new(Reason::TestFailed, detail), None))
        }
        Some(_) => None,
    }
}
