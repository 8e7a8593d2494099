//! ServiceAccounts and what they may do.

use gpu_driver_render::{Companion, CompanionKind};
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{
    ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject,
};
use serde_json::json;

use crate::context::{Context, strings};

pub(crate) const READ: &str = "get list watch";
pub(crate) const MANAGE: &str = "get list watch create update patch delete";

/// `resources` and `verbs` are separated by spaces.
pub(crate) fn rule(group: &str, resources: &str, verbs: &str) -> PolicyRule {
    let words = |text: &str| text.split(' ').map(String::from).collect();
    PolicyRule {
        api_groups: Some(vec![group.into()]),
        resources: Some(words(resources)),
        verbs: words(verbs),
        ..PolicyRule::default()
    }
}

/// A ServiceAccount with its roles. Each binding has the name of its role.
///
/// Pods that NVIDIA's operator started use the same accounts. So a role that has NVIDIA's name grants what those
/// pods need, and one that grants less has another name.
pub(crate) struct Account<'a> {
    context: &'a Context<'a>,
    name: &'a str,
    objects: Vec<Companion>,
}

impl<'a> Account<'a> {
    /// An account that no SecurityContextConstraints admit to the host.
    pub(crate) fn unprivileged(context: &'a Context<'a>, name: &'a str) -> Self {
        let account = ServiceAccount { metadata: context.meta(name), ..ServiceAccount::default() };
        Self { context, name, objects: vec![Companion::new(CompanionKind::ServiceAccount, name, &account)] }
    }

    /// An account whose pods OpenShift lets be privileged.
    pub(crate) fn new(context: &'a Context<'a>, name: &'a str) -> Self {
        let account = Self::unprivileged(context, name);
        if context.site().openshift.is_none() {
            return account;
        }
        let privileged = PolicyRule {
            resource_names: Some(strings(&["privileged"])),
            ..rule("security.openshift.io", "securitycontextconstraints", "use")
        };
        account.role(&format!("{name}-scc"), vec![privileged])
    }

    pub(crate) fn role(mut self, name: &str, rules: Vec<PolicyRule>) -> Self {
        let metadata = self.context.meta(name);
        let role = Role { metadata: metadata.clone(), rules: Some(rules) };
        let binding = RoleBinding { metadata, role_ref: role_ref("Role", name), subjects: self.subjects() };
        self.objects.push(Companion::new(CompanionKind::Role, name, &role));
        self.objects.push(Companion::new(CompanionKind::RoleBinding, name, &binding));
        self
    }

    pub(crate) fn cluster_role(mut self, name: &str, rules: Vec<PolicyRule>) -> Self {
        let metadata = self.context.cluster_meta(name);
        let role = ClusterRole { metadata: metadata.clone(), rules: Some(rules), aggregation_rule: None };
        let binding = ClusterRoleBinding {
            metadata,
            role_ref: role_ref("ClusterRole", name),
            subjects: self.subjects(),
        };
        self.objects.push(Companion::new(CompanionKind::ClusterRole, name, &role));
        self.objects.push(Companion::new(CompanionKind::ClusterRoleBinding, name, &binding));
        self
    }

    pub(crate) fn into_objects(self) -> Vec<Companion> {
        self.objects
    }

    fn subjects(&self) -> Option<Vec<Subject>> {
        Some(vec![Subject {
            kind: "ServiceAccount".into(),
            name: self.name.into(),
            namespace: Some(self.context.site().namespace.clone()),
            api_group: None,
        }])
    }
}

/// Through JSON, because the type of `api_group` depends on the version of Kubernetes.
fn role_ref(kind: &str, name: &str) -> RoleRef {
    serde_json::from_value(json!({"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": name}))
        .unwrap_or_default()
}
