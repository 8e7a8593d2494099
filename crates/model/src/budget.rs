use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use serde::Deserialize;

use crate::{Named, Phase, Pod, Selector};

/// What decisions need of a PodDisruptionBudget.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "PodDisruptionBudget")]
#[non_exhaustive]
pub struct DisruptionBudget {
    /// Its name.
    pub name: String,
    /// Its namespace.
    pub namespace: String,
    /// The version of this copy.
    pub resource_version: String,
    /// The pods that it covers. Without a selector it covers none.
    pub selector: Option<Selector>,
    /// Whether a ready pod may be evicted now.
    pub allows_ready: bool,
    /// Whether a pod that is running but not ready may be evicted now.
    pub allows_unready: bool,
}

impl DisruptionBudget {
    /// Whether the Eviction API consults this budget for `pod`.
    pub fn covers(&self, pod: &Pod) -> bool {
        pod.phase == Phase::Running
            && pod.namespace == self.namespace
            && self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
    }
}

impl From<PodDisruptionBudget> for DisruptionBudget {
    fn from(budget: PodDisruptionBudget) -> Self {
        let (spec, status) = (budget.spec.unwrap_or_default(), budget.status.unwrap_or_default());
        let status = serde_json::to_value(status).unwrap_or_default();
        // Read through JSON, because k8s-openapi types these counts as `i32` or `Option<i32>` by Kubernetes
        // version.
        let count = |field: &str| status[field].as_i64().unwrap_or(0);
        let allows_ready = count("disruptionsAllowed") > 0;
        let healthy = count("desiredHealthy") > 0 && count("currentHealthy") >= count("desiredHealthy");
        Self {
            name: budget.metadata.name.unwrap_or_default(),
            namespace: budget.metadata.namespace.unwrap_or_default(),
            resource_version: budget.metadata.resource_version.unwrap_or_default(),
            selector: spec.selector.as_ref().map(Selector::from),
            allows_ready,
            allows_unready: allows_ready
                || healthy
                || spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow"),
        }
    }
}

impl Named for DisruptionBudget {
    fn key(&self) -> (&str, &str) {
        (&self.namespace, &self.name)
    }

    fn resource_version(&self) -> &str {
        &self.resource_version
    }
}
