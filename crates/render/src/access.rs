//! ServiceAccounts and what they may do.

use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{
    ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject,
};
use serde_json::json;

use crate::companion::RBAC;
use crate::lists::strings;
use crate::meta::Meta;
use crate::{Companion, CompanionKind, own_node};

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

/// Lets pods be privileged on OpenShift.
pub(crate) fn privileged() -> PolicyRule {
    PolicyRule {
        resource_names: Some(strings(&["privileged"])),
        ..rule("security.openshift.io", "securitycontextconstraints", "use")
    }
}

/// A ServiceAccount with its roles. Each binding has the name of its role.
///
/// Pods that NVIDIA's operator started use the same accounts. So a role that has NVIDIA's name grants what those
/// pods need, and one that grants less has another name.
pub(crate) struct Account<'a> {
    meta: &'a Meta<'a>,
    name: &'a str,
    objects: Vec<Companion>,
    /// The rules to confine. `None` if it gets no policy of its own.
    on_node: Option<Vec<PolicyRule>>,
}

impl<'a> Account<'a> {
    pub(crate) fn new(meta: &'a Meta<'a>, name: &'a str) -> Self {
        let account = ServiceAccount { metadata: meta.namespaced(name), ..ServiceAccount::default() };
        let objects = vec![Companion::new(CompanionKind::ServiceAccount, name, &account)];
        Self { meta, name, objects, on_node: None }
    }

    /// An account with a policy that keeps its writes to the pod's node, also those that are `granted_elsewhere`.
    pub(crate) fn confined(meta: &'a Meta<'a>, name: &'a str, granted_elsewhere: Vec<PolicyRule>) -> Self {
        Self { on_node: Some(granted_elsewhere), ..Self::new(meta, name) }
    }

    pub(crate) fn role(mut self, name: &str, rules: Vec<PolicyRule>) -> Self {
        self.confine(&rules);
        let metadata = self.meta.namespaced(name);
        let role = Role { metadata: metadata.clone(), rules: Some(rules) };
        let binding = RoleBinding { metadata, role_ref: role_ref("Role", name), subjects: self.subjects() };
        self.objects.push(Companion::new(CompanionKind::Role, name, &role));
        self.objects.push(Companion::new(CompanionKind::RoleBinding, name, &binding));
        self
    }

    pub(crate) fn cluster_role(mut self, name: &str, rules: Vec<PolicyRule>) -> Self {
        self.confine(&rules);
        let metadata = self.meta.global(name);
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
        let Self { meta, name, mut objects, on_node } = self;
        objects.extend(own_node::policies(name, &[name], &on_node.unwrap_or_default(), meta));
        objects
    }

    fn confine(&mut self, rules: &[PolicyRule]) {
        if let Some(all) = &mut self.on_node {
            all.extend_from_slice(rules);
        }
    }

    fn subjects(&self) -> Option<Vec<Subject>> {
        Some(vec![Subject {
            kind: "ServiceAccount".into(),
            name: self.name.into(),
            namespace: Some(self.meta.site.namespace.clone()),
            api_group: None,
        }])
    }
}

/// Through JSON, because the type of `api_group` depends on the version of Kubernetes.
fn role_ref(kind: &str, name: &str) -> RoleRef {
    serde_json::from_value(json!({"apiGroup": RBAC, "kind": kind, "name": name})).unwrap_or_default()
}
