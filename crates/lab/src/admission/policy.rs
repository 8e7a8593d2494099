//! ValidatingAdmissionPolicies.

use anyhow::Result;
use serde_json::json;

use super::{Admission, GROUP, Requests};
use crate::Lab;

const POLICY: &str = "ValidatingAdmissionPolicy";
const BINDING: &str = "ValidatingAdmissionPolicyBinding";

impl Lab {
    /// Installs a policy that refuses `requests` with 403 and `message`, and returns once it is in force.
    pub async fn refuse(&self, requests: Requests, message: &str) -> Result<Admission> {
        let admission = Admission::new(&[BINDING, POLICY]);
        let version = if self.cluster.plane.has_beta_policies() { "v1beta1" } else { "v1" };
        let object = |kind, spec| json!({"apiVersion": format!("{GROUP}/{version}"), "kind": kind, "metadata": {"name": admission.name}, "spec": spec});
        let is_allowed = format!("!({})", requests.expression(&admission.name));
        let policy = json!({
            "matchConstraints": {"resourceRules": requests.rules()},
            "validations": [{"expression": is_allowed, "message": message, "reason": "Forbidden"}],
        });
        self.create(object(POLICY, policy)).await?;
        self.create(object(BINDING, json!({"policyName": admission.name, "validationActions": ["Deny"]})))
            .await?;
        self.until_in_force(admission, message).await
    }
}
