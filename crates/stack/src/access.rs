//! ServiceAccounts and what they may do.

use gpu_driver_render::{Companion, CompanionKind, own_node_policies};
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

/// What a role that is not among an account's objects may grant it. NVIDIA's operator leaves such roles behind,
/// and one of ours outlasts its setting until the last pod has been replaced.
fn granted_elsewhere(account: &str) -> Option<PolicyRule> {
    match account {
        "nvidia-operator-validator" => Some(rule("", "pods", MANAGE)),
        "nvidia-dra-driver-kubeletplugin" => Some(rule("apps", "deployments", MANAGE)),
        _ => None,
    }
}

/// A ServiceAccount with its roles, and the policy that keeps their writes to the pod's node. Each binding has the name of its role.
///
/// Pods that NVIDIA's operator started use the same accounts. So a role that has NVIDIA's name grants what those
/// pods need, and one that grants less has another name.
pub(crate) struct Account<'a> {
    context: &'a Context<'a>,
    name: &'a str,
    objects: Vec<Companion>,
    /// The rules to confine. `None` if its pod serves all nodes.
    on_node: Option<Vec<PolicyRule>>,
}

impl<'a> Account<'a> {
    /// An account whose pod acts for the whole cluster, and which no SecurityContextConstraints admit to the host.
    pub(crate) fn of_controller(context: &'a Context<'a>, name: &'a str) -> Self {
        let account = ServiceAccount { metadata: context.meta(name), ..ServiceAccount::default() };
        let objects = vec![Companion::new(CompanionKind::ServiceAccount, name, &account)];
        Self { context, name, objects, on_node: None }
    }

    /// An account of pods on GPU nodes, which OpenShift lets be privileged.
    pub(crate) fn new(context: &'a Context<'a>, name: &'a str) -> Self {
        let on_node = Some(granted_elsewhere(name).into_iter().collect());
        let account = Self { on_node, ..Self::of_controller(context, name) };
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
        self.confine(&rules);
        let metadata = self.context.meta(name);
        let role = Role { metadata: metadata.clone(), rules: Some(rules) };
        let binding = RoleBinding { metadata, role_ref: role_ref("Role", name), subjects: self.subjects() };
        self.objects.push(Companion::new(CompanionKind::Role, name, &role));
        self.objects.push(Companion::new(CompanionKind::RoleBinding, name, &binding));
        self
    }

    pub(crate) fn cluster_role(mut self, name: &str, rules: Vec<PolicyRule>) -> Self {
        self.confine(&rules);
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
        let Self { context, name, mut objects, on_node } = self;
        let rules = on_node.unwrap_or_default();
        objects.extend(own_node_policies(name, &[name], &rules, context.site(), |name| {
            context.cluster_meta(name)
        }));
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
