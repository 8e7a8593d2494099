//! The objects that go with a DaemonSet.

use serde::Serialize;
use serde_json::{Value, json};

pub(crate) const RBAC: &str = "rbac.authorization.k8s.io";
pub(crate) const DRA: &str = "resource.k8s.io";
const ADMISSION: &str = "admissionregistration.k8s.io";

/// The kinds of companion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named after its Kubernetes kind")]
pub enum CompanionKind {
    ServiceAccount,
    ConfigMap,
    Role,
    ClusterRole,
    RoleBinding,
    ClusterRoleBinding,
    SecurityContextConstraints,
    Service,
    ServiceMonitor,
    RuntimeClass,
    DeviceClass,
    ResourceClaimTemplate,
    ValidatingAdmissionPolicy,
    ValidatingAdmissionPolicyBinding,
    Deployment,
}

impl CompanionKind {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::ServiceAccount,
        Self::ConfigMap,
        Self::Role,
        Self::ClusterRole,
        Self::RoleBinding,
        Self::ClusterRoleBinding,
        Self::SecurityContextConstraints,
        Self::Service,
        Self::ServiceMonitor,
        Self::RuntimeClass,
        Self::DeviceClass,
        Self::ResourceClaimTemplate,
        Self::ValidatingAdmissionPolicy,
        Self::ValidatingAdmissionPolicyBinding,
        Self::Deployment,
    ];

    /// Its API group and plural. All are at version `v1`, but older clusters serve `resource.k8s.io` only as a beta.
    pub const fn resource(self) -> (&'static str, &'static str) {
        match self {
            Self::ServiceAccount => ("", "serviceaccounts"),
            Self::ConfigMap => ("", "configmaps"),
            Self::Role => (RBAC, "roles"),
            Self::ClusterRole => (RBAC, "clusterroles"),
            Self::RoleBinding => (RBAC, "rolebindings"),
            Self::ClusterRoleBinding => (RBAC, "clusterrolebindings"),
            Self::SecurityContextConstraints => ("security.openshift.io", "securitycontextconstraints"),
            Self::Service => ("", "services"),
            Self::ServiceMonitor => ("monitoring.coreos.com", "servicemonitors"),
            Self::RuntimeClass => ("node.k8s.io", "runtimeclasses"),
            Self::DeviceClass => (DRA, "deviceclasses"),
            Self::ResourceClaimTemplate => (DRA, "resourceclaimtemplates"),
            Self::ValidatingAdmissionPolicy => (ADMISSION, "validatingadmissionpolicies"),
            Self::ValidatingAdmissionPolicyBinding => (ADMISSION, "validatingadmissionpolicybindings"),
            Self::Deployment => ("apps", "deployments"),
        }
    }

    /// Whether its objects live in a namespace.
    pub const fn is_namespaced(self) -> bool {
        matches!(
            self,
            Self::ServiceAccount
                | Self::ConfigMap
                | Self::Role
                | Self::RoleBinding
                | Self::Service
                | Self::ServiceMonitor
                | Self::ResourceClaimTemplate
                | Self::Deployment
        )
    }
}

/// One object, with just the fields that the operator sets, for server-side apply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Companion {
    /// Its kind.
    pub kind: CompanionKind,
    /// Its name.
    pub name: String,
    /// The object.
    pub body: Value,
}

impl Companion {
    /// A companion that is to be `object`.
    pub fn new(kind: CompanionKind, name: &str, object: &impl Serialize) -> Self {
        Self { kind, name: name.into(), body: serde_json::to_value(object).unwrap_or_default() }
    }

    /// A ResourceClaimTemplate with one request, in this version of its API. It is written as JSON because the
    /// cluster chooses the version, while `k8s-openapi` has only those that the program was built for.
    pub(crate) fn claim_template(version: &str, metadata: Value, name: &str, mut request: Value) -> Self {
        if version != "v1beta1" {
            request = json!({"exactly": request});
        }
        request["name"] = name.into();
        let template = json!({
            "apiVersion": format!("{DRA}/{version}"),
            "kind": "ResourceClaimTemplate",
            "metadata": metadata,
            "spec": {"spec": {"devices": {"requests": [request]}}},
        });
        Self::new(
            CompanionKind::ResourceClaimTemplate,
            metadata["name"].as_str().unwrap_or_default(),
            &template,
        )
    }
}
