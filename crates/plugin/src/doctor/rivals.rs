//! Drivers and plugins that someone else runs. The operator's decisions find them, and name their DaemonSets.

use gpu_driver_api::Reason;

use super::rehearsal::Rehearsal;
use super::remark::{Checked, Remark, Verdict, by_cause, or_ok};
use super::survey::Survey;

pub(super) fn check(survey: &Survey, rehearsal: &Rehearsal) -> Checked {
    survey.all_daemon_sets.as_ref()?;
    let held = rehearsal.gpu_nodes.iter().filter_map(|(node, report)| match &report.wait {
        Some((Reason::DriverUnavailable, detail)) if detail.starts_with("DaemonSet ") => {
            Some((detail, node.name.as_str()))
        }
        _ => None,
    });
    let drivers = by_cause(held).map(|(detail, nodes)| {
        let fix = "Drain the nodes and keep that DaemonSet off them, or keep its driver and set `driver.enabled=false`.";
        Remark::new(Verdict::Problem, format!("{nodes}: {detail}"), fix)
    });
    // MPS only follows the device plugin, which has the same note.
    let notes =
        rehearsal.notes.iter().filter(|note| note.contains(" DaemonSet ") && !note.starts_with("mps:"));
    let plugins = notes.map(|note| {
        let fix = "Remove that DaemonSet to get this operator's, or keep it and turn the component off.";
        Remark::new(Verdict::Warning, note, fix)
    });
    or_ok(drivers.chain(plugins), "no one else's driver or plugin is known to run on the GPU nodes")
}
