//! Which [tasks](crate::Task) a node needs. `node/tasks.rs` carries them out.

pub(crate) mod health;
pub(crate) mod repair;
pub(crate) mod requests;

use gpu_driver_api::{Reason, Remedy};
use jiff::{SignedDuration, Timestamp};

use crate::context::Context;
use crate::fleet::Member;
use crate::policy::Mode;
use crate::progress::deadline;
use crate::task::{Due, Task};
use crate::wait::Wait;
use crate::work::Need;

const GATHERING: SignedDuration = SignedDuration::from_secs(5);

/// The node with its due tasks filled in.
pub(crate) fn with_tasks<'a>(cx: Context<'_, 'a>, mut member: Member<'a>) -> Member<'a> {
    let Some(facts) = member.maintenance else { return member };
    let is_to_come =
        |task: Task| member.standing.tasks().any(|it| it.task == task && !it.is_done && it.began.is_none());
    let mut due = Due {
        workload: facts.workload.filter(|workload| !is_to_come(Task::Switch(*workload))),
        reboot: requests::reboot(member.node) == Ok(requests::Reboot::Due),
        // A node that has started has lost its jobs anyway, and mending it is a way to end the stop.
        repair: repair::next_step(cx, &member).filter(|_| !cx.repairs_are_stopped || member.has_slot()),
        layout: facts.layout.filter(|layout| !is_to_come(Task::Layout((*layout).into()))),
    };
    // One reboot does for all, and gives a node that was to be left for a person one more chance.
    if due.reboot && due.repair.is_some() {
        (due.reboot, due.repair) = (false, Some(Remedy::Reboot));
    }
    member.due = due;

    // Where drivers are replaced by hand, only a reboot takes the new one along.
    let keeps_driver = cx.policy.mode == Mode::Manual
        && member.standing.is_admitted()
        && member.need != Need::Move
        && member.has_tasks()
        && !member.all_tasks().any(|task| task.reboots());
    if keeps_driver {
        member.need = Need::None;
    }
    member.keeps_its_driver |= member.need == Need::None && !due.is_empty();
    member
}

/// Why a node that has no work is not left at that.
pub(crate) fn unmet_request<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Wait> {
    member.maintenance?;
    let misunderstood = requests::reboot(member.node).err().or(requests::repair(member.node).err());
    let stopped = || repair::next_step(cx, member).map(|_| Reason::TooManyUnhealthy.into());
    misunderstood.map(|problem| Wait::new(Reason::BadRequest, problem)).or_else(stopped)
}

/// Until when a queued node waits for the other nodes of its jobs. Requests come node by node, as from
/// `kubectl label --selector`, and a job would be interrupted for the first and again for the rest. Faults with a
/// common cause come so too, and should trip the breaker before they cost a job.
pub(crate) fn gathers_until<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Timestamp> {
    let has_job = || cx.device_pods(member).any(|pod| pod.job(&cx.policy.job_labels).is_some());
    if member.due.is_empty() || member.has_slot() || cx.policy.mode != Mode::Automatic || !has_job() {
        return None;
    }
    let queued = member.standing.progress.as_ref().map_or(cx.now, |progress| progress.since);
    deadline(queued, Some(GATHERING)).filter(|until| cx.now < *until)
}
