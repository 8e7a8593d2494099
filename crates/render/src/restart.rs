//! `kubectl rollout restart`, which dates a DaemonSet's template. Pods that lack the date are outdated.

use gpu_driver_api::keys::RESTARTED_AT;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::PodTemplateSpec;

use crate::template::{annotation, fingerprint_of};

/// When a restart of its pods was last asked for. A request to another operator does not count, since a takeover
/// restarts nothing. Nor does an annotation of the resource's spec, which is on the DaemonSet as well.
pub fn asked_at(set: &DaemonSet) -> Option<&str> {
    fingerprint_of(set)?;
    let date = annotation(set, RESTARTED_AT)?;
    let of_spec = set.metadata.annotations.as_ref().and_then(|all| all.get(RESTARTED_AT));
    (of_spec.map(String::as_str) != Some(date)).then_some(date)
}

/// Keeps the request on `live` in a template that is to take the place of its own.
pub(crate) fn carry_over(live: &DaemonSet, wanted: &mut PodTemplateSpec) {
    if let Some(date) = asked_at(live) {
        let annotations = wanted.metadata.get_or_insert_default().annotations.get_or_insert_default();
        annotations.insert(RESTARTED_AT.into(), date.into());
    }
}

#[cfg(test)]
mod tests {
    use gpu_driver_api::keys::WORKLOAD_FINGERPRINT;
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_date_that_kubectl_has_put_on_our_template_asks_for_a_restart() {
        let ours = json!({RESTARTED_AT: "today", WORKLOAD_FINGERPRINT: "a"});
        for (on_set, on_template, expected) in [
            (json!({}), &ours, Some("today")),
            (json!({RESTARTED_AT: "last year"}), &ours, Some("today")),
            (json!({RESTARTED_AT: "today"}), &ours, None),
            (json!({}), &json!({RESTARTED_AT: "today"}), None),
        ] {
            let spec = json!({"template": {"metadata": {"annotations": on_template}}});
            let set = from_value(json!({"metadata": {"annotations": on_set}, "spec": spec})).unwrap();
            assert_eq!(asked_at(&set), expected, "{on_set} {on_template}");
        }
    }
}
