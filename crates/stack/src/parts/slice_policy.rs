//! The admission policy that keeps each node's DRA plugin to that node's ResourceSlices.

use gpu_driver_render::{Companion, CompanionKind};
use k8s_openapi::api::admissionregistration::v1::{
    MatchCondition, MatchResources, NamedRuleWithOperations, ValidatingAdmissionPolicy,
    ValidatingAdmissionPolicyBinding, ValidatingAdmissionPolicyBindingSpec, ValidatingAdmissionPolicySpec,
    Validation, Variable,
};

use crate::claims;
use crate::context::{Context, strings};

const NAME: &str = "resourceslices-policy-nvidia-dra-driver";

/// None in a cluster that has no admission policies.
pub(super) fn objects(context: &Context, account: &str) -> Vec<Companion> {
    if !context.platform().has_admission_policies {
        return Vec::new();
    }
    let writes = NamedRuleWithOperations {
        operations: Some(strings(&["CREATE", "UPDATE", "DELETE"])),
        api_groups: Some(strings(&[claims::GROUP])),
        api_versions: Some(strings(&["v1", "v1beta1", "v1beta2"])),
        resources: Some(strings(&["resourceslices"])),
        ..NamedRuleWithOperations::default()
    };
    let is_plugin = format!(
        "request.userInfo.username == 'system:serviceaccount:{}:{account}'",
        context.site().namespace
    );
    let variable =
        |name: &str, expression: &str| Variable { name: name.into(), expression: expression.into() };
    let validation = |expression: &str, message: &str| Validation {
        expression: expression.into(),
        message: Some(message.into()),
        ..Validation::default()
    };
    let spec = ValidatingAdmissionPolicySpec {
        failure_policy: Some("Fail".into()),
        match_constraints: Some(MatchResources {
            resource_rules: Some(vec![writes]),
            ..MatchResources::default()
        }),
        match_conditions: Some(vec![MatchCondition {
            name: "isRestrictedUser".into(),
            expression: is_plugin,
        }]),
        variables: Some(vec![
            variable(
                "node",
                "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][0].orValue('')",
            ),
            variable("slice", "(request.operation == 'DELETE' ? oldObject : object).spec"),
        ]),
        validations: Some(vec![
            validation(
                "variables.node != ''",
                "the DRA plugin's token names no node; it must be the token of a pod",
            ),
            validation(
                "variables.slice.?nodeName.orValue('') == variables.node || variables.slice.?allNodes.orValue(false) || has(variables.slice.nodeSelector)",
                "the DRA plugin may not write the ResourceSlices of another node",
            ),
        ]),
        ..ValidatingAdmissionPolicySpec::default()
    };
    let policy =
        ValidatingAdmissionPolicy { metadata: context.cluster_meta(NAME), spec: Some(spec), status: None };
    let spec = ValidatingAdmissionPolicyBindingSpec {
        policy_name: NAME.to_owned().into(),
        validation_actions: strings(&["Deny"]).into(),
        ..ValidatingAdmissionPolicyBindingSpec::default()
    };
    let binding =
        ValidatingAdmissionPolicyBinding { metadata: context.cluster_meta(NAME), spec: spec.into() };
    vec![
        Companion::new(CompanionKind::ValidatingAdmissionPolicy, NAME, &policy),
        Companion::new(CompanionKind::ValidatingAdmissionPolicyBinding, NAME, &binding),
    ]
}
