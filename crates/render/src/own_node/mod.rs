//! The admission policies that keep an account's pods to their own node.
//!
//! RBAC cannot say "this node only", but a pod's token names its node. So an account's rules decide which writes
//! a policy looks at, and `limits` says what each must meet.

mod limits;

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_api::keys;
use k8s_openapi::api::rbac::v1::PolicyRule;
use serde_json::{Value, json};

use self::limits::{Limit, Write};
use crate::meta::Meta;
use crate::{Companion, CompanionKind, Site};

const API_VERSION: &str = "admissionregistration.k8s.io/v1";
const NODE: &str = "authentication.kubernetes.io/node-name";
const POD: &str = "authentication.kubernetes.io/pod-uid";

/// The policies, with their bindings, that confine what `rules` let `accounts` write. None if they only read, or
/// the cluster has no admission policies.
///
/// `accounts` are in the site's namespace, and one that ends in `*` stands for all that start so. The objects'
/// names start with `name`.
pub(crate) fn policies(name: &str, accounts: &[&str], rules: &[PolicyRule], meta: &Meta) -> Vec<Companion> {
    let site = meta.site;
    let writes: BTreeSet<_> = rules.iter().flat_map(writes).collect();
    if writes.is_empty() || !site.has_admission_policies {
        return Vec::new();
    }
    let caller = caller(accounts, &site.namespace);
    let with_binding = |name: &str, policy: Value, mut binding: Value| {
        binding["policyName"] = json!(name);
        binding["validationActions"] = json!(["Deny"]);
        let kinds = [
            (CompanionKind::ValidatingAdmissionPolicy, policy),
            (CompanionKind::ValidatingAdmissionPolicyBinding, binding),
        ];
        kinds.map(|(kind, spec)| {
            let object = json!({"apiVersion": API_VERSION, "kind": format!("{kind:?}"), "metadata": meta.global(name), "spec": spec});
            Companion::new(kind, name, &object)
        })
    };

    let (looked_up, is_looked_up) = evictions_looked_up(site);
    let limits = writes.iter().flat_map(|&write| {
        let limits = if write == limits::EVICTION { vec![is_looked_up.clone()] } else { limits::of(write) };
        limits.into_iter().map(move |limit| limit.only_for(write))
    });
    let limits = [limits::names_node()].into_iter().chain(limits);
    let mut all =
        Vec::from(with_binding(&format!("{name}-own-node"), policy(&caller, &writes, limits), json!({})));

    // An Eviction does not say where its pod is. So this policy is given each pod of the namespace in turn.
    if writes.contains(&limits::EVICTION) {
        let mut lookup = policy(&caller, &[limits::EVICTION].into(), [limits::evicted_pod()]);
        lookup["paramKind"] = json!({"apiVersion": "v1", "kind": "Pod"});
        let binding = json!({
            "paramRef": {"selector": {}, "parameterNotFoundAction": "Allow"},
            "matchResources": {"objectSelector": {"matchExpressions": [looked_up]}},
        });
        all.extend(with_binding(&format!("{name}-own-node-evictions"), lookup, binding));
    }
    all
}

/// Which Evictions have their pod looked up, as a selector and as the limit that refuses the accounts all others.
///
/// The API server goes through the namespace's pods before it asks who the caller is. Only a label on the
/// Eviction spares the rest of the cluster that work, and only our driver-manager sets it.
fn evictions_looked_up(site: &Site) -> (Value, Limit) {
    let key = keys::FROM_NODE;
    let label = format!("object.metadata.?labels[?'{key}'].orValue('')");
    let (operator, value, condition) = if site.has_other_manager {
        ("NotIn", "false", format!("{label} != 'false'"))
    } else {
        ("In", "true", format!("{label} == 'true'"))
    };
    let message = format!("a node's eviction needs the label {key}=true");
    (json!({"key": key, "operator": operator, "values": [value]}), Limit::new(condition, message))
}

fn writes(rule: &PolicyRule) -> Vec<Write<'_>> {
    let operations = rule.verbs.iter().flat_map(|verb| match verb.as_str() {
        "create" => &["CREATE"][..],
        "update" | "patch" => &["UPDATE"],
        "delete" | "deletecollection" => &["DELETE"],
        "*" => &["CREATE", "UPDATE", "DELETE"],
        _ => &[],
    });
    let mut all = Vec::new();
    for operation in operations {
        for group in rule.api_groups.iter().flatten() {
            all.extend(rule.resources.iter().flatten().map(|resource| Write { group, resource, operation }));
        }
    }
    all
}

/// An API server that puts no node into its pods' tokens must not lock those pods out. A token that is no pod's
/// has no such excuse.
fn caller(accounts: &[&str], namespace: &str) -> Value {
    let user = |account: &str| json!(format!("system:serviceaccount:{namespace}:{account}"));
    let is = |account: &&str| match account.strip_suffix('*') {
        Some(start) => format!("request.userInfo.username.startsWith({})", user(start)),
        None => format!("request.userInfo.username == {}", user(account)),
    };
    let has = |claim: &str| format!("request.userInfo.?extra[?'{claim}'].hasValue()");
    json!([
        {"name": "isAccount", "expression": accounts.iter().map(is).collect::<Vec<_>>().join(" || ")},
        {"name": "tokensNameNodes", "expression": format!("{} || !{}", has(NODE), has(POD))},
    ])
}

fn policy(caller: &Value, writes: &BTreeSet<Write>, limits: impl IntoIterator<Item = Limit>) -> Value {
    let mut operations = BTreeMap::<_, Vec<_>>::new();
    for write in writes {
        operations.entry((write.group, write.resource)).or_default().push(write.operation);
    }
    let rules = operations.iter().map(|((group, resource), operations)| {
        json!({"apiGroups": [group], "apiVersions": ["*"], "resources": [resource], "operations": operations})
    });
    let claim = |claim: &str| format!("request.userInfo.?extra[?'{claim}'][?0].orValue('')");
    let validation =
        |it: Limit| json!({"expression": it.condition, "message": it.message, "reason": "Forbidden"});
    json!({
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": rules.collect::<Vec<_>>()},
        "matchConditions": caller,
        "variables": [
            {"name": "node", "expression": claim(NODE)},
            {"name": "pod", "expression": claim(POD)},
            {"name": "write", "expression": limits::THIS_WRITE},
        ],
        "validations": limits.into_iter().map(validation).collect::<Vec<_>>(),
    })
}
