//! The objects that a driver pod needs beside its DaemonSet.

use std::collections::BTreeMap;

use gpu_driver_api::keys;
use gpu_driver_placement::Pool;
use k8s_openapi::api::core::v1::{ConfigMap, ServiceAccount};
use k8s_openapi::api::rbac::v1::{
    ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::Serialize;
use serde_json::{Value, json};

use crate::mounts::TRUSTED_CA;
use crate::{Driver, Kind, Site, names, own_node_policies};

pub(crate) const PROBE_CONFIG_MAP: &str = "nvidia-driver-startup-probe";
pub(crate) const PROBE_SCRIPT_KEY: &str = "startup-probe.sh";
const RBAC: &str = "rbac.authorization.k8s.io";
const DRA: &str = "resource.k8s.io";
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
}

/// The companions of these pools of these drivers. What several drivers share has all of them as
/// owners, so it lasts as long as any does.
pub fn companions<'a>(
    pools: impl IntoIterator<Item = (&'a Driver, &'a Pool)>,
    site: &Site,
) -> Vec<Companion> {
    let mut accounts = BTreeMap::new();
    let mut sharers = BTreeMap::new();
    for (driver, pool) in pools {
        accounts.insert(driver.account_name(pool), driver);
        sharers.insert(
            &driver.owner.uid,
            OwnerReference { controller: None, block_owner_deletion: None, ..driver.owner.clone() },
        );
    }
    let mut all: Vec<_> = accounts.iter().flat_map(|(name, driver)| account(name, driver, site)).collect();
    if sharers.is_empty() {
        return all;
    }
    let owners = || sharers.values().cloned().collect();
    // One set for all drivers, since the API server runs each policy for every write to any node.
    all.extend(own_node_policies("nvidia-driver", names::ACCOUNTS, &cluster_rules(), site, |name| {
        meta(name, None, owners())
    }));
    let shared = |name| meta(name, Some(site), owners());
    let data = [(PROBE_SCRIPT_KEY.into(), include_str!("startup-probe.sh").into())].into();
    let script = ConfigMap { metadata: shared(PROBE_CONFIG_MAP), data: Some(data), ..ConfigMap::default() };
    all.push(Companion::new(CompanionKind::ConfigMap, PROBE_CONFIG_MAP, &script));
    if site.openshift.as_ref().is_some_and(|openshift| !openshift.proxy.trusted_ca.is_empty()) {
        // OpenShift fills in the data.
        let mut metadata = shared(TRUSTED_CA);
        metadata
            .labels
            .get_or_insert_default()
            .insert("config.openshift.io/inject-trusted-cabundle".into(), "true".into());
        all.push(Companion::new(
            CompanionKind::ConfigMap,
            TRUSTED_CA,
            &ConfigMap { metadata, ..ConfigMap::default() },
        ));
    }
    all
}

fn meta(name: &str, site: Option<&Site>, owners: Vec<OwnerReference>) -> ObjectMeta {
    ObjectMeta {
        name: Some(name.into()),
        namespace: site.map(|site| site.namespace.clone()),
        labels: Some(
            [keys::STATE_DRIVER, keys::MANAGED].map(|(key, value)| (key.into(), value.into())).into(),
        ),
        owner_references: Some(owners),
        ..ObjectMeta::default()
    }
}

fn rule(group: &str, resource: &str, verbs: &[&str]) -> PolicyRule {
    PolicyRule {
        api_groups: Some(vec![group.into()]),
        resources: Some(vec![resource.into()]),
        verbs: verbs.iter().map(|verb| (*verb).into()).collect(),
        ..PolicyRule::default()
    }
}

fn cluster_rules() -> Vec<PolicyRule> {
    vec![
        rule("", "nodes", &["get", "list", "watch", "patch", "update"]),
        rule("", "pods", &["get", "list", "watch"]),
        rule("", "pods/eviction", &["create"]),
        rule("apps", "daemonsets", &["get", "list", "watch"]),
        rule("resource.k8s.io", "resourceclaims", &["get", "list", "watch"]),
        rule("config.openshift.io", "clusterversions", &["get", "list"]),
    ]
}

fn account(name: &str, driver: &Driver, site: &Site) -> Vec<Companion> {
    let (local, global) =
        (meta(name, Some(site), vec![driver.owner.clone()]), meta(name, None, vec![driver.owner.clone()]));
    let subjects = Some(vec![Subject {
        kind: "ServiceAccount".into(),
        name: name.into(),
        namespace: Some(site.namespace.clone()),
        api_group: None,
    }]);
    let role = |kind: &str| {
        serde_json::from_value::<RoleRef>(json!({"apiGroup": RBAC, "kind": kind, "name": name}))
            .unwrap_or_default()
    };
    let privileged = PolicyRule {
        resource_names: Some(vec!["privileged".into()]),
        ..rule("security.openshift.io", "securitycontextconstraints", &["use"])
    };
    let mut all = vec![
        Companion::new(
            CompanionKind::ServiceAccount,
            name,
            &ServiceAccount { metadata: local.clone(), ..ServiceAccount::default() },
        ),
        Companion::new(
            CompanionKind::Role,
            name,
            &Role { metadata: local.clone(), rules: Some(vec![privileged]) },
        ),
        Companion::new(
            CompanionKind::RoleBinding,
            name,
            &RoleBinding { metadata: local, role_ref: role("Role"), subjects: subjects.clone() },
        ),
        Companion::new(
            CompanionKind::ClusterRole,
            name,
            &ClusterRole { metadata: global.clone(), rules: Some(cluster_rules()), aggregation_rule: None },
        ),
        Companion::new(
            CompanionKind::ClusterRoleBinding,
            name,
            &ClusterRoleBinding { metadata: global.clone(), role_ref: role("ClusterRole"), subjects },
        ),
    ];
    if site.openshift.is_some() {
        let any = json!({"type": "RunAsAny"});
        let constraints = json!({
            "apiVersion": "security.openshift.io/v1", "kind": "SecurityContextConstraints", "metadata": global,
            "allowPrivilegedContainer": true, "allowPrivilegeEscalation": true, "allowHostDirVolumePlugin": true, "allowHostPID": true,
            "allowHostIPC": driver.recipe.install.kind == Kind::PolicyVgpuManager,
            "allowHostNetwork": driver.recipe.pod.host_network, "allowHostPorts": false, "readOnlyRootFilesystem": false,
            "allowedCapabilities": ["*"], "allowedUnsafeSysctls": ["*"], "seccompProfiles": ["*"], "volumes": ["*"],
            "runAsUser": any, "seLinuxContext": any, "fsGroup": any, "supplementalGroups": any,
            "users": [format!("system:serviceaccount:{}:{name}", site.namespace)],
            "groups": ["system:cluster-admins", "system:nodes", "system:masters"],
        });
        all.push(Companion::new(CompanionKind::SecurityContextConstraints, name, &constraints));
    }
    all
}
