//! Pods that count on `NVIDIA_VISIBLE_DEVICES` where the toolkit ignores it.

use super::rehearsal::Rehearsal;
use super::remark::{Checked, Remark, Verdict, or_ok};
use super::survey::Survey;
use crate::explain::{HOW_TO_GET_A_GPU, count_in_vain};

pub(super) fn check(survey: &Survey, rehearsal: &Rehearsal) -> Checked {
    survey.others_pods.as_ref()?;
    survey.all_daemon_sets.as_ref()?;
    let pods: Vec<_> = rehearsal.gpu_nodes.iter().flat_map(|(_, report)| &report.pods_in_vain).collect();
    let remark = count_in_vain(&pods).map(|message| Remark::new(Verdict::Warning, message, HOW_TO_GET_A_GPU));
    or_ok(remark, "no pod counts on NVIDIA_VISIBLE_DEVICES where the toolkit ignores it")
}
