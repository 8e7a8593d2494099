//! Whether a node has a sick GPU, by its validator, its kubelet and other people's monitors.

use gpu_driver_api::Remedy;
use gpu_driver_api::keys::deploy;
use gpu_driver_model::{NodeCondition, NodePatch, Second, Sickness, syntax};
use jiff::{SignedDuration, Timestamp};

use crate::context::Context;
use crate::fleet::Member;
use crate::progress::deadline;

/// A plugin registers anew, and the kubelet reports that, well within this time.
const SETTLING: SignedDuration = SignedDuration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Validator,
    Plugin,
    Monitor,
}

#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub(crate) source: Source,
    pub(crate) remedy: Remedy,
    pub(crate) cause: String,
}

/// The fault that calls for the most.
pub(crate) fn fault<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Fault> {
    member.maintenance?;
    let of_plugin = unallocatable(cx, member).filter(|_| !is_in_doubt(cx, member));
    let of_monitors = member.node.conditions.iter().filter_map(of_monitor);
    // The validator can name the GPU, and knows better what it needs.
    of_validator(member).or_else(|| of_monitors.chain(of_plugin).max_by_key(|fault| fault.remedy))
}

/// Whether it has a fault, or had one when it could last be told.
pub(crate) fn is_sick<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> bool {
    let is_known =
        member.maintenance.is_some() && member.node.sickness.as_ref().is_some_and(|it| it.is_certain);
    is_known || fault(cx, member).is_some()
}

fn of_validator(member: &Member) -> Option<Fault> {
    let mut reporting = member.pods.iter().filter(|pod| pod.ready && !pod.terminating);
    let (remedy, cause) = reporting.find_map(|pod| pod.component.as_ref()?.gpu_fault.as_deref())?;
    Some(Fault { source: Source::Validator, remedy: *remedy, cause: cause.clone() })
}

/// The conditions of NVSentinel and of EKS's agent. Both also raise one when they miss DCGM, which is no fault of a GPU.
fn of_monitor(condition: &NodeCondition) -> Option<Fault> {
    // Neither clears what it has read in the kernel's log until the node reboots.
    let remedy = match (&*condition.name, condition.holds) {
        ("AcceleratedHardwareReady", false) if &*condition.reason != "DCGMError" => Remedy::Reboot,
        ("SysLogsXIDError" | "SysLogsSXIDError" | "SysLogsGPUFallenOff", true) => Remedy::Reboot,
        ("GpuMemWatch" | "GpuNvlinkWatch", true) => Remedy::Reset,
        (name, true) if name.starts_with("Gpu") && name.ends_with("Watch") => Remedy::Inspect,
        _ => return None,
    };
    let reason = if condition.reason.is_empty() { String::new() } else { format!(" ({})", condition.reason) };
    let cause = format!("{}{reason}", crate::checks::describe(condition));
    Some(Fault { source: Source::Monitor, remedy, cause })
}

fn unallocatable<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Fault> {
    let (lost, all) = lost_gpus(member)?;
    plugin_settles_at(cx, member).filter(|at| *at <= cx.now)?;
    let cause = format!("{lost} of its {all} GPUs cannot be allocated");
    Some(Fault { source: Source::Plugin, remedy: Remedy::RestartPlugin, cause })
}

/// How many GPUs its plugin holds back, and how many it has.
fn lost_gpus(member: &Member) -> Option<(u32, u32)> {
    let (node, tainted) = (member.node, member.maintenance?.tainted_gpus);
    match (node.unhealthy_gpus, tainted) {
        (1.., _) if member.gpus == node.allocatable_gpus => {
            Some((node.unhealthy_gpus, node.unhealthy_gpus.saturating_add(member.gpus)))
        }
        (_, 1..) => Some((tainted, member.gpus)),
        _ => None,
    }
}

/// From when the node's count of GPUs is its plugin's verdict. `None` while no plugin is at work.
fn plugin_settles_at<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Timestamp> {
    let is_stopped =
        |(key, value): (&str, &str)| key.starts_with(deploy::PREFIX) && value.contains(deploy::ANY_PAUSE);
    if member.node.not_ready || !member.has_ready_pod() || member.node.labels.iter().any(is_stopped) {
        return None;
    }
    match cx.plugin_pods(member).next() {
        Some(pod) if pod.ready && !pod.terminating => deadline(pod.ready_since?.timestamp(), Some(SETTLING)),
        // One that is not known by name shows by the GPUs that it does offer.
        None if member.gpus > 0 => Some(Timestamp::UNIX_EPOCH),
        _ => None,
    }
}

/// A kubelet that restarts shows no GPU at all for a moment. The node's condition remembers since when it has.
fn is_in_doubt(cx: Context, member: &Member) -> bool {
    let is_known = member.node.sickness.as_ref().is_some_and(|it| it.is_certain);
    member.gpus == 0 && !is_known && doubt_ends_at(member).is_none_or(|at| cx.now < at)
}

fn doubt_ends_at(member: &Member) -> Option<Timestamp> {
    let sickness = member.node.sickness.as_ref().filter(|it| !it.is_certain)?;
    deadline(sickness.since.map_or(Timestamp::UNIX_EPOCH, Second::timestamp), Some(SETTLING))
}

/// When time alone may make a fault of it.
pub(crate) fn changes_at<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Timestamp> {
    lost_gpus(member)?;
    [plugin_settles_at(cx, member), doubt_ends_at(member)]
        .into_iter()
        .flatten()
        .filter(|at| cx.now < *at)
        .min()
}

/// The patch that brings the node's condition up to date, if it is not.
pub(crate) fn report<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<NodePatch> {
    member.maintenance?;
    let known = member.node.sickness.as_deref();
    let found = fault(cx, member).map(|it| (true, it)).or_else(|| Some((false, unallocatable(cx, member)?)));
    // A node that is being worked on is meant to lack GPUs for a while.
    let found = found.filter(|(_, fault)| !member.has_slot() || fault.source == Source::Validator);
    let Some((is_certain, fault)) = found else {
        return (!known?.is_certain || is_seen_well(member)).then(|| NodePatch::of_sickness(None));
    };
    let wanted = Sickness {
        is_certain,
        reason: fault.remedy.to_string(),
        message: syntax::one_line(&format!("{}; {}", fault.cause, advice(fault.remedy))),
        since: known.filter(|it| it.is_certain == is_certain).map_or(Second::of(cx.now), |it| it.since),
    };
    (known != Some(&wanted)).then(|| NodePatch::of_sickness(Some(wanted)))
}

/// That no fault is found says little while those who would find it are not at work.
fn is_seen_well(member: &Member) -> bool {
    let is_watched = member.maintenance.is_some_and(|it| it.unready.is_none());
    is_watched && !member.has_slot() && !member.node.not_ready && lost_gpus(member).is_none()
}

fn advice(remedy: Remedy) -> &'static str {
    match remedy {
        Remedy::RestartPlugin => "restart its device plugin",
        Remedy::Reset => "reset the GPU",
        Remedy::Reboot => "reboot the node",
        _ => "have the hardware inspected",
    }
}
