//! Telling a field that a replaced CRD has dropped from one that was never set.
//!
//! NVIDIA's chart puts its own CRDs back on every upgrade. The API server then hides the fields that only we have,
//! and erases them with the next write of any kind, without a new generation. So a condition, which every CRD
//! keeps, lists those that the spec sets.

use gpu_driver_api::{Reason, Status};
use gpu_driver_upgrade::Wait;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::at_risk::GPU_CLUSTER_FIELDS;
use super::resource::{Resource, ResourceKind};

/// The condition. Its message is read back: it ends with [`LIST_START`] and the fields.
pub(crate) const FIELDS_CONDITION: &str = "FieldsKept";
const LIST_START: &str = " fields: ";

/// Every release of ours has these. A CRD without one is someone else's, and may have dropped an edit that we never saw.
const SIGNS_OF_OUR_CRD: [&str; 4] =
    ["status.observedGeneration", "upgradePolicy.paused", "upgradePolicy.canary", "upgradePolicy.windows"];

/// Whether a resource still has the fields that its owner wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Fields {
    /// It has never been seen under our CRD, so it has had none to lose.
    NeverOurs,
    /// It has, and these are at risk.
    Kept(Vec<String>),
    Lost(Loss),
}

/// What a replaced CRD has done to a resource.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Loss {
    kind: ResourceKind,
    /// False once our CRD is back, and only the spec is yet to be applied again.
    crd_is_wrong: bool,
    /// Those that were set. There may be none.
    pub(crate) fields: Vec<String>,
}

impl<T: kube::Resource> Resource<T> {
    fn fields_condition(&self) -> Option<&Condition> {
        self.status.iter().flat_map(|it: &Status| &it.conditions).find(|it| it.type_ == FIELDS_CONDITION)
    }

    /// The fields that its status lists and its spec lacks, and whether an edit may have removed them.
    /// `None` without the condition.
    pub(super) fn vanished_fields(&self) -> Option<(Vec<&str>, bool)> {
        let condition = self.fields_condition()?;
        let listed = condition.message.rsplit_once(LIST_START).map_or("", |(_, list)| list);
        let is_gone = |field: &&str| !field.is_empty() && !self.fields_at_risk.iter().any(|it| it == field);
        let vanished: Vec<_> = listed.split(", ").filter(is_gone).collect();
        let generation = self.meta().generation;
        let is_edited = generation.is_none() || condition.observed_generation != generation;
        let may_be_meant = is_edited && !vanished.is_empty();
        Some((vanished, may_be_meant))
    }

    /// `crd_lacks` is `None` if the CRD is not known.
    pub(super) fn fields(&self, kind: ResourceKind, crd_lacks: Option<&[String]>) -> Fields {
        let lacks = crd_lacks.unwrap_or_default();
        let is_foreign = lacks.iter().any(|path| SIGNS_OF_OUR_CRD.iter().any(|sign| path.ends_with(sign)));
        let kept = || Fields::Kept(self.fields_at_risk.clone());
        let Some((mut vanished, may_be_meant)) = self.vanished_fields() else {
            return if is_foreign || crd_lacks.is_none() { Fields::NeverOurs } else { kept() };
        };
        // A stored condition may list these for a ClusterPolicy too, which cannot lose them.
        vanished.retain(|field| kind == ResourceKind::GpuCluster || !GPU_CLUSTER_FIELDS.contains(field));
        let is_dropped = |field: &&str| {
            let is_within =
                |path| field.strip_prefix(path).is_some_and(|it| it.is_empty() || it.starts_with('.'));
            lacks.iter().map(String::as_str).any(is_within)
        };
        let crd_is_wrong = is_foreign || vanished.iter().any(is_dropped);
        if !crd_is_wrong && (vanished.is_empty() || may_be_meant) {
            return kept();
        }
        // For a moment after the CRD has changed, the copy at hand still has them all.
        let doomed = self.fields_at_risk.iter().map(String::as_str).filter(is_dropped);
        let mut fields: Vec<_> = vanished.iter().copied().chain(doomed).map(String::from).collect();
        fields.sort();
        Fields::Lost(Loss { kind, crd_is_wrong, fields })
    }
}

fn listing(sentence: &str, fields: &[String]) -> String {
    if fields.is_empty() { String::new() } else { format!("{sentence}{LIST_START}{}", fields.join(", ")) }
}

impl Fields {
    pub(crate) fn loss(self) -> Option<Loss> {
        if let Self::Lost(loss) = self { Some(loss) } else { None }
    }

    /// The status, reason and message of [`FIELDS_CONDITION`].
    pub(crate) fn condition(&self) -> Option<(bool, Reason, String)> {
        match self {
            Self::NeverOurs => None,
            Self::Kept(fields) => {
                Some((true, Reason::Reconciled, listing("NVIDIA's CRD would drop these", fields)))
            }
            Self::Lost(loss) => Some((false, Reason::FieldsLost, loss.hold().detail)),
        }
    }
}

impl Loss {
    pub(crate) fn hold(&self) -> Wait {
        let crd = self.kind.crd_name();
        let cause = if self.crd_is_wrong {
            format!(
                "CRD {crd} has been replaced by one that drops fields, as a `helm upgrade` of NVIDIA's release does, \
                 so no node starts; run `gpu-driver-operator apply-crds` or upgrade this operator's chart, then apply \
                 the {} again",
                self.kind.api().kind
            )
        } else {
            format!(
                "CRD {crd} was replaced for a while, so no node starts; apply the {} again, or edit its spec to go \
                 on as it is",
                self.kind.api().kind
            )
        };
        Wait::new(Reason::FieldsLost, cause + &listing(". It has lost these", &self.fields))
    }

    /// Whether a node that has started cannot tell what to evict, wait for or check.
    pub(crate) fn concerns_started_nodes(&self) -> bool {
        self.fields
            .iter()
            .any(|it| [".podDeletion.", ".validation", ".together"].iter().any(|part| it.contains(part)))
    }
}

#[cfg(test)]
mod tests {
    use gpu_driver_api::NvidiaDriver;
    use serde_json::{Value, json};

    use super::*;
    use crate::store::at_risk::fields_at_risk;

    const PAUSED: &str = "spec.upgradePolicy.paused";

    /// What is made of a resource, given what was made of it at generation `seen`.
    fn judged(before: Option<(&Fields, i64)>, generation: i64, policy: Value, lacks: &[&str]) -> Fields {
        let condition = before.and_then(|(fields, seen)| {
            let (_, reason, message) = fields.condition()?;
            let time = "2026-01-01T00:00:00Z";
            Some(json!({"type": FIELDS_CONDITION, "status": "", "reason": reason, "message": message, "observedGeneration": seen, "lastTransitionTime": time}))
        });
        let resource: Resource<NvidiaDriver> = serde_json::from_value(json!({
            "metadata": {"name": "default", "generation": generation},
            "spec": {"upgradePolicy": policy},
            "status": {"state": "ready", "conditions": Vec::from_iter(condition)},
        }))
        .unwrap();
        let lacks: Vec<_> = lacks.iter().map(ToString::to_string).collect();
        resource.fields(ResourceKind::NvidiaDriver, Some(&lacks))
    }

    fn lost(fields: &Fields) -> Option<Vec<String>> {
        fields.clone().loss().map(|loss| loss.fields)
    }

    #[test]
    fn a_dropped_field_stays_lost_until_the_crd_is_back_and_the_spec_is_written() {
        let kept = judged(None, 1, json!({"paused": true}), &[]);
        assert_eq!(kept, Fields::Kept(vec![PAUSED.into()]));
        let still_cached = judged(Some((&kept, 1)), 1, json!({"paused": true}), &[PAUSED]);
        let edited_meanwhile = judged(Some((&still_cached, 1)), 2, json!({}), &[PAUSED]);
        let crd_is_back = judged(Some((&edited_meanwhile, 2)), 2, json!({}), &[]);
        let never_seen_replaced = judged(Some((&kept, 1)), 1, json!({}), &[]);
        for fields in [&still_cached, &edited_meanwhile, &crd_is_back, &never_seen_replaced] {
            assert_eq!(lost(fields), Some(vec![PAUSED.into()]));
        }
        assert_eq!(judged(Some((&crd_is_back, 2)), 3, json!({"paused": true}), &[]), kept);
        assert_eq!(judged(Some((&crd_is_back, 2)), 3, json!({}), &[]), Fields::Kept(Vec::new()));
    }

    #[test]
    fn a_foreign_crd_holds_even_a_resource_that_set_no_field_but_only_after_ours() {
        assert_eq!(judged(None, 1, json!({}), &[PAUSED]), Fields::NeverOurs);
        let kept = judged(None, 1, json!({}), &[]);
        let replaced = judged(Some((&kept, 1)), 1, json!({}), &[PAUSED]);
        assert_eq!(lost(&replaced), Some(Vec::new()));
        assert_eq!(judged(Some((&replaced, 1)), 1, json!({}), &[]), kept);
    }

    #[test]
    fn the_crd_of_an_earlier_release_holds_only_what_it_drops() {
        let lacks = ["spec.upgradePolicy.canary.nodeSelector"];
        let before = judged(None, 1, json!({"canary": {"nodes": 1}}), &lacks);
        assert_eq!(lost(&judged(Some((&before, 1)), 1, json!({"canary": {"nodes": 1}}), &lacks)), None);
        let before = judged(None, 1, json!({"canary": {"nodes": 1, "nodeSelector": {"a": "b"}}}), &[]);
        let after = judged(Some((&before, 1)), 2, json!({"canary": {"nodes": 1}}), &lacks);
        assert_eq!(lost(&after), Some(vec![lacks[0].into()]));
    }

    #[test]
    #[ignore = "needs GPU_DRIVER_REFERENCE"]
    fn every_field_that_nvidias_crds_lack_is_known_to_be_at_risk() {
        let folder = std::path::PathBuf::from(std::env::var_os("GPU_DRIVER_REFERENCE").unwrap());
        for kind in ResourceKind::ALL {
            let text =
                std::fs::read_to_string(folder.join(format!("crds/{}.yaml", kind.api().plural))).unwrap();
            let schema: crate::store::Schema = serde_saphyr::from_str(&text).unwrap();
            assert!(schema.lacks.iter().any(|path| path == SIGNS_OF_OUR_CRD[0]));
            for path in schema.lacks.iter().filter(|path| path.starts_with("spec.")) {
                let mut resource = path.rsplit('.').fold(json!(true), |inner, name| json!({name: inner}));
                resource["kind"] = kind.api().kind.into();
                assert_eq!(fields_at_risk(&resource), [path.as_str()]);
            }
        }
    }

    #[test]
    fn a_field_that_was_listed_in_error_is_not_lost() {
        let stored = Fields::Kept(vec!["spec.hostPaths.rootFS".into()]);
        assert_eq!(judged(Some((&stored, 1)), 1, json!({}), &[]), Fields::Kept(Vec::new()));
    }

    #[test]
    fn only_a_gpu_cluster_would_lose_the_hosts_root() {
        let of = |kind| fields_at_risk(&json!({"kind": kind, "spec": {"hostPaths": {"rootFS": "/"}}}));
        assert_eq!((of("ClusterPolicy"), of("GPUCluster")), (vec![], vec!["spec.hostPaths.rootFS".into()]));
    }
}
