//! The objects that a driver pod needs beside its DaemonSet.

use std::collections::BTreeMap;

use gpu_driver_api::keys;
use gpu_driver_placement::Pool;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::api::rbac::v1::PolicyRule;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde_json::json;

use super::files::{PROBE_CONFIG_MAP, PROBE_SCRIPT_KEY, TRUSTED_CA};
use super::names::ACCOUNTS;
use crate::access::{Account, READ, privileged, rule};
use crate::companion::DRA;
use crate::lists::string_map;
use crate::meta::{Meta, labelled};
use crate::{Companion, CompanionKind, Driver, Kind, Site, own_node};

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
    let shared = Meta::new(site, sharers.into_values().collect(), [keys::STATE_DRIVER]);
    // One set for all drivers, since the API server runs each policy for every write to any node.
    all.extend(own_node::policies("nvidia-driver", ACCOUNTS, &cluster_rules(), &shared));
    all.push(shared.config_map(PROBE_CONFIG_MAP, PROBE_SCRIPT_KEY, include_str!("startup-probe.sh")));
    if site.openshift.as_ref().is_some_and(|openshift| !openshift.proxy.trusted_ca.is_empty()) {
        // OpenShift fills in the data.
        let label = string_map([("config.openshift.io/inject-trusted-cabundle", "true")]);
        let empty =
            ConfigMap { metadata: labelled(shared.namespaced(TRUSTED_CA), label), ..ConfigMap::default() };
        all.push(Companion::new(CompanionKind::ConfigMap, TRUSTED_CA, &empty));
    }
    all
}

fn cluster_rules() -> Vec<PolicyRule> {
    vec![
        rule("", "nodes", "get list watch patch update"),
        rule("", "pods", READ),
        rule("", "pods/eviction", "create"),
        rule("apps", "daemonsets", READ),
        rule(DRA, "resourceclaims", READ),
        rule("config.openshift.io", "clusterversions", "get list"),
    ]
}

fn account(name: &str, driver: &Driver, site: &Site) -> Vec<Companion> {
    let meta = Meta::new(site, vec![driver.owner.clone()], [keys::STATE_DRIVER]);
    let account =
        Account::new(&meta, name).role(name, vec![privileged()]).cluster_role(name, cluster_rules());
    let mut all = account.into_objects();
    if site.openshift.is_some() {
        let any = json!({"type": "RunAsAny"});
        let constraints = json!({
            "apiVersion": "security.openshift.io/v1", "kind": "SecurityContextConstraints", "metadata": meta.global(name),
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
