//! The waits that the state machine does not know of.

use gpu_driver_api::{Reason, UpgradeState};
use gpu_driver_upgrade::{Member, Wait};

use super::assessment::{AssessedNode, Assessment};
use super::facts::Facts;

/// Why a node that is in no upgrade has no ready driver.
pub(super) fn why_no_ready_driver(member: &Member) -> Wait {
    if let Some(hold) = member.hold {
        return hold.clone();
    }
    if member.node.not_ready {
        return Reason::NodeNotReady.into();
    }
    match member.driver_pod.and_then(|pod| Some((pod, pod.driver.as_deref()?))) {
        Some((pod, details)) if details.is_crash_looping() => {
            Wait::new(Reason::DriverCrashLooping, pod.why_not_ready())
        }
        Some((pod, details)) if details.pull_failed => {
            Wait::new(Reason::ImagePullFailed, pod.why_not_ready())
        }
        Some((pod, details)) if pod.terminating || !details.trouble.is_empty() => {
            Wait::new(Reason::DriverNotReady, pod.why_not_ready())
        }
        _ => Reason::DriverNotReady.into(),
    }
}

/// The wait of a node that has someone else's driver, asks for what is not known, or has yet to lose its startup taint.
pub(super) fn outside_upgrades(assessed: AssessedNode) -> Option<Wait> {
    let assessment = assessed.assessment;
    let of_other =
        assessment.hold.as_deref().filter(|_| assessment.has_other_driver && assessment.is_due_pod);
    of_other
        .or(assessment.bad_request.as_deref())
        .or(assessment.joining.as_ref().map(|joining| &joining.wait))
        .cloned()
        .or_else(|| task_without_policy(assessment))
}

fn task_without_policy(assessment: &Assessment) -> Option<Wait> {
    const WHY: &str = "no upgrade policy covers it, as it has someone else's driver or no ClusterPolicy";
    let of_switch = |to| Wait::new(Reason::BadRequest, format!("it is not switched to {to}: {WHY}"));
    let of_layout =
        |it| Wait::new(Reason::WaitingForIdle, format!("it is not drained for MIG layout {it}: {WHY}"));
    let wait = || assessment.switches_to.map(of_switch).or_else(|| assessment.layout.as_ref().map(of_layout));
    assessment.governed_by().is_none().then(wait)?
}

/// `cause` in place of the reason of a wait, which began when it did.
pub(super) fn instead(wait: Wait, cause: &Wait) -> Wait {
    let mut new = cause.clone();
    new.since = wait.since;
    new
}

/// What a node really waits for, if the ledger holds its writes back. `unanswered` is about the dry run of its next pod.
pub(super) fn with_feedback(
    facts: Facts,
    assessed: AssessedNode,
    mut wait: Option<Wait>,
    unanswered: Option<&Wait>,
) -> Option<Wait> {
    let standing = &assessed.assessment.standing;
    let under_way = [Reason::Evicting, Reason::Restarting, Reason::DriverNotReady];
    if let Some(unanswered) = unanswered {
        wait =
            wait.map(|wait| if under_way.contains(&wait.reason) { instead(wait, unanswered) } else { wait });
    }
    // That holds even for a node that needs no upgrade. One that has failed its upgrade keeps its reason.
    if let Some(failure) = facts.feedback.nodes.get(&assessed.node.name) {
        let wait = wait.get_or_insert_with(|| Reason::WriteFailed.into());
        wait.detail.clone_from(&failure.wait.detail);
        if standing.state() != Some(UpgradeState::Failed) {
            wait.reason = failure.wait.reason;
        }
    }
    // Any other reason would rest on the very view that is in doubt.
    match facts.feedback.stale_view.as_ref().filter(|_| !standing.is_failed()) {
        Some(cause) => Some(instead(wait?, &Wait::new(Reason::StaleView, &**cause))),
        None => wait,
    }
}
