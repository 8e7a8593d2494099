//! What each write of a node's pod must meet, in CEL.
//!
//! These pods are root on their node, and so have its kubelet's credentials anyway. The measure is therefore what
//! Kubernetes allows a kubelet, and beyond that only what NVIDIA's programs write. `variables.node` and
//! `variables.pod` are the node's name and the pod's UID in the caller's token.

use gpu_driver_api::keys::deploy::PAUSED;
use gpu_driver_api::keys::{MIG_CONFIG, MIG_CONFIG_STATE, MIG_GATE, MIG_GRANTED};

/// A kind of request, as admission sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Write<'a> {
    pub(super) group: &'a str,
    pub(super) resource: &'a str,
    pub(super) operation: &'a str,
}

pub(super) const EVICTION: Write = Write { group: "", resource: "pods/eviction", operation: "CREATE" };

/// The request as `OPERATION resource`. No two groups in [`of`] have a resource of the same name.
pub(super) const THIS_WRITE: &str = "request.operation + ' ' + request.resource.resource + \
    (request.?subResource.orValue('') == '' ? '' : '/' + request.subResource)";

#[derive(Clone, Debug)]
pub(super) struct Limit {
    pub(super) condition: String,
    /// For a request that does not meet it.
    pub(super) message: String,
}

impl Limit {
    pub(super) fn new(condition: impl Into<String>, message: impl Into<String>) -> Self {
        Self { condition: condition.into(), message: message.into() }
    }

    pub(super) fn only_for(self, Write { operation, resource, .. }: Write) -> Self {
        Self {
            condition: format!("variables.write != '{operation} {resource}' || ({})", self.condition),
            ..self
        }
    }
}

pub(super) fn names_node() -> Limit {
    Limit::new("variables.node != ''", "this account's token names no node; it must be the token of a pod")
}

/// `params` is any pod of the namespace. One with another UID than the Eviction asks for is safe from it, and
/// the caller expects a conflict then.
pub(super) fn evicted_pod() -> Limit {
    Limit::new(
        "params == null || params.metadata.name != request.name || \
         params.spec.?nodeName.orValue('') == variables.node || \
         object.?deleteOptions.?preconditions.?uid.orValue(params.metadata.uid) != params.metadata.uid",
        "a node may evict only its own pods",
    )
}

/// A write that has no row here is refused.
pub(super) fn of(write: Write) -> Vec<Limit> {
    // Before and after, as far as the operation has them.
    let objects: &[&str] = match write.operation {
        "CREATE" => &["object"],
        "DELETE" => &["oldObject"],
        _ => &["object", "oldObject"],
    };
    let each = |condition: &dyn Fn(&str) -> String| all(objects.iter().map(|object| condition(object)));
    match (write.group, write.resource, write.operation) {
        ("", "nodes", "UPDATE") => node(),
        ("", "pods", "DELETE") => vec![Limit::new(is_on_node("oldObject.spec"), "a node may delete only its own pods")],
        ("", "pods" | "pods/status", "UPDATE") => own_pod(),
        ("", "pods", "CREATE") => validators_test_pod(),
        ("", "configmaps", "CREATE" | "UPDATE") => vec![Limit::new(
            "object.metadata.name == variables.node + '-mig-config'",
            "a node may write only the ConfigMap NODE-mig-config",
        )],
        // Node Feature Discovery goes by the label, not by the name.
        ("nfd.k8s-sigs.io", "nodefeatures", "CREATE" | "UPDATE") => vec![Limit::new(
            "object.metadata.name == 'nvidia-features-for-' + variables.node && \
             object.metadata.?labels[?'nfd.node.kubernetes.io/node-name'].orValue('') == variables.node",
            "a node may write only its own NodeFeature",
        )],
        ("resource.k8s.io", "resourceslices", _) => vec![Limit::new(
            each(&|slice| is_on_node(&format!("{slice}.spec"))),
            "a node may write only its own ResourceSlices",
        )],
        ("apps", "deployments", operation) => {
            let is_own = each(&|it| {
                let is_on_node = is_on_node(&format!("{it}.spec.template.spec"));
                format!("{it}.metadata.name.startsWith('mps-control-daemon-') && {is_on_node}")
            });
            let mut limits = vec![Limit::new(is_own, "a node may write only the Deployments of its own MPS daemons")];
            if operation != "DELETE" {
                limits.push(Limit::new("object.spec.replicas <= 1", "an MPS daemon has one replica"));
                limits.push(gains_nothing("object.spec.template.spec"));
            }
            limits
        }
        ("resource.nvidia.com", "computedomaincliques", "CREATE") => vec![Limit::new(
            format!("size({}) == 0", others("object.?daemons", "nodeName")),
            OWN_ENTRY,
        )],
        // A clique goes with its last owner, and the daemons find it by its labels.
        ("resource.nvidia.com", "computedomaincliques", "UPDATE") => vec![Limit::new(
            all([
                keeps_others(".?daemons", "nodeName"),
                keeps(".metadata.?labels"),
                keeps(".metadata.?finalizers"),
                "oldObject.metadata.?ownerReferences.orValue([]).all(it, it in object.metadata.?ownerReferences.orValue([]))".into(),
            ]),
            OWN_ENTRY,
        )],
        ("resource.nvidia.com", "computedomains/status", "UPDATE") => vec![Limit::new(
            all([keeps_others(".?status.?nodes", "name"), keeps(".?status.?status.orValue('NotReady')")]),
            OWN_ENTRY,
        )],
        _ => vec![Limit::new("false", "no node's pod may make this write")],
    }
}

const OWN_ENTRY: &str = "a node may change only its own entry in a compute domain";

/// Taints and Kubernetes' own labels keep other people's pods off a node, and an owner can get it deleted.
/// driver-manager may be told to pause any label.
fn node() -> Vec<Limit> {
    let unpaused =
        |value: &str| format!("({value} == '{PAUSED}' ? 'true' : {value}.replace('_{PAUSED}', ''))");
    let is_kept = format!(
        "{} == {}",
        unpaused("object.metadata.labels[key]"),
        unpaused("oldObject.metadata.labels[key]")
    );
    let is_reserved = "key.matches('^([^/]*[.])?(kubernetes|k8s)[.]io/')";
    vec![
        Limit::new("object.metadata.name == variables.node", "a node may change only its own Node"),
        Limit::new(
            all([keeps(".?spec.?taints"), keeps(".metadata.?ownerReferences")]),
            "a node may not change its taints or its owners",
        ),
        Limit::new(
            changes_only_labels(&format!("!{is_reserved}"), &is_kept),
            "a node may not change its labels under kubernetes.io or k8s.io",
        ),
        granted_layout(),
    ]
}

/// A MIG manager from before the gate acts on the label. It first says `pending`, and gives up if it cannot.
fn granted_layout() -> Limit {
    let label = |object: &str, key: &str| format!("{object}.metadata.?labels[?'{key}'].orValue('')");
    let (state, before, wanted) = (
        label("object", MIG_CONFIG_STATE),
        label("oldObject", MIG_CONFIG_STATE),
        label("oldObject", MIG_CONFIG),
    );
    Limit::new(
        format!(
            "{state} != 'pending' || {before} == 'pending' || \
             oldObject.metadata.?annotations[?'{MIG_GRANTED}'].orValue({wanted}) == {wanted} || \
             request.?options.?fieldManager.orValue('') == '{MIG_GATE}'"
        ),
        "a node's MIG layout changes only once the operator has emptied the node",
    )
}

/// A new image would run with the pod's Secrets, and other labels would put it behind a Service.
fn own_pod() -> Vec<Limit> {
    let is_kept = "object.metadata.labels[key] == oldObject.metadata.labels[key]";
    let kept = [".spec", ".metadata.?ownerReferences", ".metadata.?finalizers"].map(keeps);
    vec![
        Limit::new("oldObject.metadata.uid == variables.pod", "a pod may change only itself"),
        Limit::new(
            all(kept
                .into_iter()
                .chain([changes_only_labels("key.matches('^([^/]*[.])?nvidia[.]com/')", is_kept)])),
            "a pod may change only its status, its annotations and its labels under nvidia.com",
        ),
    ]
}

/// NVIDIA's validator starts these, and a sandbox plugin one for feature discovery. With a ReplicaSet's hash, one could take the place of the operator's pod.
fn validators_test_pod() -> Vec<Limit> {
    let is_test = "(object.metadata.?labels.?app.orValue('') in ['nvidia-cuda-validator', 'nvidia-device-plugin-validator'] || \
         request.userInfo.username.endsWith('-sandbox-device-plugin')) && !('pod-template-hash' in object.metadata.?labels.orValue({}))";
    vec![
        Limit::new(
            all([is_on_node("object.spec"), is_test.into()]),
            "a node may start only its own test pods",
        ),
        gains_nothing("object.spec"),
    ]
}

/// Whatever a pod is given, its node can read.
fn gains_nothing(spec: &str) -> Limit {
    let account = format!("{spec}.?serviceAccountName.orValue('default')");
    let reads_no_secret = |containers: &str| {
        format!(
            "{spec}.?{containers}.orValue([]).all(c, c.?env.orValue([]).all(it, !it.?valueFrom.?secretKeyRef.hasValue()) && \
             c.?envFrom.orValue([]).all(it, !has(it.secretRef)))"
        )
    };
    let conditions = [
        format!("({account} == 'default' || request.userInfo.username.endsWith(':' + {account}))"),
        format!(
            "{spec}.?volumes.orValue([]).all(v, has(v.hostPath) || has(v.emptyDir) || has(v.downwardAPI) || has(v.configMap) || \
             (has(v.projected) && v.projected.?sources.orValue([]).all(it, !has(it.secret))))"
        ),
        reads_no_secret("initContainers"),
        reads_no_secret("containers"),
    ];
    Limit::new(
        all(conditions),
        "a pod that a node starts may have no other account, no Secret and no storage but the node's",
    )
}

/// Only a label whose `key` is free may come, go or change. Any other must be `is_kept`.
fn changes_only_labels(is_free: &str, is_kept: &str) -> String {
    let [new, old] = ["object", "oldObject"].map(|it| format!("{it}.metadata.?labels.orValue({{}})"));
    format!(
        "{new}.all(key, {is_free} || (key in {old} && {is_kept})) && {old}.all(key, key in {new} || {is_free})"
    )
}

fn is_on_node(spec: &str) -> String {
    format!("{spec}.?nodeName.orValue('') == variables.node")
}

fn keeps(path: &str) -> String {
    format!("object{path} == oldObject{path}")
}

/// The entries of a list whose field `key` names another node.
fn others(list: &str, key: &str) -> String {
    format!("{list}.orValue([]).filter(it, it.{key} != variables.node)")
}

fn keeps_others(path: &str, key: &str) -> String {
    format!("{} == {}", others(&format!("object{path}"), key), others(&format!("oldObject{path}"), key))
}

fn all(conditions: impl IntoIterator<Item = String>) -> String {
    conditions.into_iter().collect::<Vec<_>>().join(" && ")
}
