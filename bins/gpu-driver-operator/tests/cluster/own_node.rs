//! What the token of a pod on node `a` may write, under the roles and policies that the operator has made.
//!
//! The requests that must pass have the shape that NVIDIA's programs give them.

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, NAMESPACE, NodeSpec, OperatorOptions};
use kube::Client;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use serde_json::{Value, json};

use crate::components::is_gone;
use crate::support::*;

const POLICY: &str = "ValidatingAdmissionPolicy";
const NODES: &str = "/api/v1/nodes";
const PODS: &str = "/api/v1/namespaces/gpu-operator/pods";
const VALIDATOR: &str = "nvidia-operator-validator";
const DRA_PLUGIN: &str = "nvidia-dra-driver-kubeletplugin";
const DOMAIN_DAEMON: &str = "compute-domain-daemon-service-account";
/// Of an NVIDIADriver `default` on the lab's nodes.
const DRIVER: &str = "nvidia-gpu-driver-default-ubuntu22.04";

#[tokio::test]
async fn a_nodes_pods_write_only_what_is_their_nodes() -> Result<()> {
    let lab = Lab::builder().extra_crd(node_feature_crd()).start().await?;
    if !lab.has_dra() {
        return Ok(());
    }
    let reserved =
        |name| NodeSpec::new(name).os("ubuntu", "22.04").label("node-role.kubernetes.io/gpu", "true");
    lab.add_nodes([reserved("a"), reserved("b")]).await?;
    lab.install_chart(json!({})).await?;
    let _operator = lab.start_operator(BINARY, OperatorOptions::default()).await?;
    for node in ["a", "b"] {
        lab.create(pod(&format!("on-{node}"), "default", node)).await?;
    }

    let driver = Caller::on_a(&lab, DRIVER).await?;
    changes_only_its_node(&driver).await?;
    evicts_only_its_pods(&driver).await?;
    mig_manager(&Caller::on_a(&lab, "nvidia-mig-manager").await?).await?;
    feature_discovery(&Caller::on_a(&lab, "nvidia-gpu-feature-discovery").await?).await?;
    validator(&Caller::on_a(&lab, VALIDATOR).await?).await?;
    tokens_without_a_node(&lab).await?;
    drivers_share_their_policies(&lab).await?;
    any_manager_may_evict_its_own(&driver).await?;

    let spec = json!({"draDriver": {"featureGates": {"MPSSupport": true}}});
    lab.create(json!({"apiVersion": "nvidia.com/v1alpha1", "kind": "GPUCluster", "metadata": {"name": "gpu-cluster"}, "spec": spec})).await?;
    deletes_only_its_pods(&Caller::on_a(&lab, "nvidia-dra-validator").await?).await?;
    dra_plugin(&Caller::on_a(&lab, DRA_PLUGIN).await?).await?;
    domain_daemon(&Caller::on_a(&lab, DOMAIN_DAEMON).await?).await
}

async fn changes_only_its_node(caller: &Caller<'_>) -> Result<()> {
    let label = |key: &str, value: Value| json!({"metadata": {"labels": {key: value}}});
    let pause = label(keys::deploy::DEVICE_PLUGIN, json!(keys::deploy::PAUSED));
    caller.refused(NODES, Ask::Patch("b", pause.clone()), "only its own Node").await?;
    let cordon = json!({"spec": {"unschedulable": true}, "metadata": {"annotations": {keys::MANAGER_CORDON: "false"}}});
    for patch in [pause, cordon, label("node-role.kubernetes.io/gpu", json!(keys::deploy::PAUSED))] {
        caller.allowed(NODES, Ask::Patch("a", patch)).await?;
    }
    for patch in [
        label("node-restriction.kubernetes.io/trusted", json!("true")),
        label("node-role.kubernetes.io/gpu", json!("other")),
        label("node-role.kubernetes.io/gpu", Value::Null),
    ] {
        caller.refused(NODES, Ask::Patch("a", patch), "labels under kubernetes.io").await?;
    }
    let taint = json!({"spec": {"taints": [{"key": "mine", "effect": "NoSchedule"}]}});
    caller.refused(NODES, Ask::Patch("a", taint), "its taints").await
}

async fn evicts_only_its_pods(driver: &Caller<'_>) -> Result<()> {
    driver.lab.add_namespace("team").await?;
    for node in ["a", "b"] {
        let theirs = json!({"metadata": {"namespace": "team"}});
        driver.lab.create(merged(pod(&format!("job-{node}"), "default", node), theirs)).await?;
    }
    let pods = "/api/v1/namespaces/team/pods";
    let from_node = || json!({"metadata": {"labels": {keys::FROM_NODE: "true"}}});
    driver.refused(pods, Ask::Evict("job-b", from_node()), "only its own pods").await?;
    driver.allowed(pods, Ask::Evict("job-a", from_node())).await?;
    driver.refused(pods, Ask::Evict("job-b", json!({})), "needs the label").await?;
    // A StatefulSet's pod may have moved since the manager saw it.
    let earlier = merged(from_node(), json!({"deleteOptions": {"preconditions": {"uid": "earlier"}}}));
    driver.refused(pods, Ask::Evict("job-b", earlier), "does not match the UID").await
}

/// NVIDIA's driver-manager puts no label on its evictions.
async fn any_manager_may_evict_its_own(driver: &Caller<'_>) -> Result<()> {
    let name_manager =
        |manager| driver.lab.patch("NVIDIADriver", "default", json!({"spec": {"manager": manager}}));
    name_manager(json!({"repository": "registry.example", "image": "k8s-driver-manager", "version": "v1"}))
        .await?;
    driver.allowed(PODS, Ask::Evict("on-a", json!({}))).await?;
    driver.refused(PODS, Ask::Evict("on-b", json!({})), "only its own pods").await?;
    let as_operator = json!({"metadata": {"labels": {keys::FROM_NODE: "false"}}});
    driver.refused(PODS, Ask::Evict("on-b", as_operator), "needs the label").await?;
    name_manager(json!({"repository": null, "image": null, "version": null})).await?;
    driver.refused(PODS, Ask::Evict("on-a", json!({})), "needs the label").await
}

async fn deletes_only_its_pods(caller: &Caller<'_>) -> Result<()> {
    caller.refused(PODS, Ask::Delete("on-b"), "only its own pods").await?;
    caller.allowed(PODS, Ask::Delete("on-a")).await
}

async fn changes_only_itself(caller: &Caller<'_>) -> Result<()> {
    let clique = || json!({"metadata": {"labels": {"resource.nvidia.com/computeDomain.cliqueID": "1"}}});
    for other in ["on-a", "on-b"] {
        caller.refused(PODS, Ask::Patch(other, clique()), "only itself").await?;
    }
    caller.allowed(PODS, Ask::Patch(caller.pod, clique())).await?;
    for patch in [
        json!({"spec": {"activeDeadlineSeconds": 1}}),
        json!({"metadata": {"labels": {"app": "nvidia-dcgm"}}}),
        json!({"metadata": {"finalizers": ["example.com/stay"]}}),
    ] {
        caller.refused(PODS, Ask::Patch(caller.pod, patch), "only its status").await?;
    }
    Ok(())
}

async fn mig_manager(caller: &Caller<'_>) -> Result<()> {
    changes_only_its_node(caller).await?;
    deletes_only_its_pods(caller).await?;
    // One that has been taken over reads the label, and says this before it touches anything.
    let begins = || Ask::Patch("a", json!({"metadata": {"labels": {keys::MIG_CONFIG_STATE: "pending"}}}));
    caller.lab.label_node("a", json!({keys::MIG_CONFIG: "new"})).await?;
    caller.lab.annotate_node("a", json!({keys::MIG_GRANTED: "old"})).await?;
    caller.refused(NODES, begins(), "once the operator has emptied the node").await?;
    caller.lab.annotate_node("a", json!({keys::MIG_GRANTED: "new"})).await?;
    caller.allowed(NODES, begins()).await?;
    let maps = "/api/v1/namespaces/gpu-operator/configmaps";
    let layouts = |name: &str| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}});
    caller.allowed(maps, Ask::Create(layouts("a-mig-config"))).await?;
    caller.refused(maps, Ask::Create(layouts("b-mig-config")), "NODE-mig-config").await?;
    caller.lab.create(layouts("a-mig-config")).await?;
    let script = || json!({"data": {"startup-probe.sh": "true"}});
    caller.allowed(maps, Ask::Update("a-mig-config", script())).await?;
    caller.refused(maps, Ask::Patch("nvidia-driver-startup-probe", script()), "NODE-mig-config").await
}

async fn feature_discovery(caller: &Caller<'_>) -> Result<()> {
    let features = "/apis/nfd.k8s-sigs.io/v1alpha1/namespaces/gpu-operator/nodefeatures";
    let about = |node: &str| json!({"metadata": {"labels": {"nfd.node.kubernetes.io/node-name": node}}});
    let feature = |name: &str, node: &str| {
        let metadata = json!({"name": format!("nvidia-features-for-{name}")});
        merged(
            json!({"apiVersion": "nfd.k8s-sigs.io/v1alpha1", "kind": "NodeFeature", "metadata": metadata}),
            about(node),
        )
    };
    for (name, node) in [("b", "b"), ("a", "b"), ("b", "a")] {
        caller.refused(features, Ask::Create(feature(name, node)), "its own NodeFeature").await?;
    }
    caller.allowed(features, Ask::Create(feature("a", "a"))).await?;
    for node in ["a", "b"] {
        caller.lab.create(feature(node, node)).await?;
    }
    caller
        .allowed(features, Ask::Update("nvidia-features-for-a", json!({"spec": {"labels": {"a": "b"}}})))
        .await?;
    caller.refused(features, Ask::Update("nvidia-features-for-b", about("a")), "its own NodeFeature").await
}

/// With the Role that NVIDIA's operator leaves behind.
async fn validator(caller: &Caller<'_>) -> Result<()> {
    deletes_only_its_pods(caller).await?;
    let subject = format!("--serviceaccount={NAMESPACE}:{VALIDATOR}");
    caller
        .lab
        .kubectl(&["create", "role", VALIDATOR, "--resource=pods", "--verb=get,create,update,patch,delete"])
        .await?;
    caller.lab.kubectl(&["create", "rolebinding", VALIDATOR, "--role", VALIDATOR, &subject]).await?;
    changes_only_itself(caller).await?;

    let test = |more| {
        let labels = json!({"metadata": {"labels": {"app": "nvidia-cuda-validator"}}});
        Ask::Create(merged(merged(pod("test", VALIDATOR, "a"), labels), more))
    };
    caller.allowed(PODS, test(json!({}))).await?;
    for more in [
        json!({"spec": {"nodeName": "b"}}),
        json!({"spec": {"nodeName": ""}}),
        json!({"metadata": {"labels": {"pod-template-hash": "1"}}}),
    ] {
        caller.refused(PODS, test(more), "its own test pods").await?;
    }
    for spec in gains() {
        caller.refused(PODS, test(json!({"spec": spec})), "no other account, no Secret").await?;
    }
    Ok(())
}

/// Parts of a pod's spec that would hand its node something.
fn gains() -> [Value; 5] {
    let container = |more| json!([merged(json!({"name": "other", "image": "other"}), more)]);
    let variable = json!({"name": "A", "valueFrom": {"secretKeyRef": {"name": "licence", "key": "a"}}});
    [
        json!({"serviceAccountName": "gpu-driver-operator"}),
        json!({"volumes": [{"name": "v", "secret": {"secretName": "licence"}}]}),
        json!({"volumes": [{"name": "v", "projected": {"sources": [{"secret": {"name": "licence"}}]}}]}),
        json!({"containers": container(json!({"env": [variable]}))}),
        json!({"initContainers": container(json!({"envFrom": [{"secretRef": {"name": "licence"}}]}))}),
    ]
}

async fn tokens_without_a_node(lab: &Lab) -> Result<()> {
    let cordon = || Ask::Patch("a", json!({"spec": {"unschedulable": true}}));
    let of_no_pod = Caller { lab, pod: "", client: lab.client_for(DRIVER).await? };
    of_no_pod.refused(NODES, cordon(), "names no node").await?;
    // The token of an unscheduled pod is like every pod's where `ServiceAccountTokenPodNodeInfo` is off.
    lab.create(merged(pod("unscheduled", DRIVER, ""), json!({"spec": {"schedulerName": "none"}}))).await?;
    Caller { lab, pod: "unscheduled", client: lab.client_of_pod("unscheduled").await? }
        .allowed(NODES, cordon())
        .await
}

async fn drivers_share_their_policies(lab: &Lab) -> Result<()> {
    let other = Group::new(lab, "other", 1, json!({})).await?;
    let owners = async || {
        let policy = lab.get(POLICY, "nvidia-driver-own-node").await?;
        let drivers =
            items(&policy["metadata"]["ownerReferences"]).iter().filter(|it| it["kind"] == "NVIDIADriver");
        anyhow::Ok(drivers.count())
    };
    lab.eventually("both drivers own the policy", || async { verify!(owners().await? == 2) }).await?;
    let account = lab.driver_pod(&other.nodes[0]).await?["spec"]["serviceAccountName"].take();
    changes_only_its_node(&Caller::on_a(lab, text(&account)).await?).await?;
    let before = lab.get(POLICY, "nvidia-driver-own-node").await?["metadata"]["uid"].take();
    lab.delete("NVIDIADriver", "other").await?;
    is_gone(lab, "NVIDIADriver", "other").await?;
    lab.eventually("one driver owns the policy", || async { verify!(owners().await? == 1) }).await?;
    verify!(lab.get(POLICY, "nvidia-driver-own-node").await?["metadata"]["uid"] == before)
}

async fn dra_plugin(caller: &Caller<'_>) -> Result<()> {
    changes_only_its_node(caller).await?;
    let slices = "/apis/resource.k8s.io/v1/resourceslices";
    let slice = |name: &str, place| {
        let spec = json!({"driver": "gpu.nvidia.com", "pool": {"name": name, "generation": 1, "resourceSliceCount": 1}});
        json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": name}, "spec": merged(spec, place)})
    };
    let own = || json!({"nodeName": "a"});
    caller.allowed(slices, Ask::Create(slice("own", own()))).await?;
    caller.lab.create(slice("own", own())).await?;
    let next = || json!({"spec": {"pool": {"generation": 2}}});
    caller.allowed(slices, Ask::Update("own", next())).await?;
    caller.allowed(slices, Ask::Delete("own")).await?;
    for (name, place) in [("of-b", json!({"nodeName": "b"})), ("of-all", json!({"allNodes": true}))] {
        caller.refused(slices, Ask::Create(slice(name, place.clone())), "its own ResourceSlices").await?;
        caller.lab.create(slice(name, place)).await?;
        caller.refused(slices, Ask::Update(name, next()), "its own ResourceSlices").await?;
        caller.refused(slices, Ask::Delete(name), "its own ResourceSlices").await?;
    }

    let deployments = "/apis/apps/v1/namespaces/gpu-operator/deployments";
    let daemon = |more| {
        let labels = json!({"app": "mps-control-daemon-1"});
        let spec = json!({"nodeName": "a", "hostPID": true, "containers": [{"name": "mps", "image": "mps"}], "volumes": [{"name": "root", "hostPath": {"path": "/"}}]});
        json!({
            "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "mps-control-daemon-1"},
            "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": merged(spec, more)}},
        })
    };
    caller.allowed(deployments, Ask::Create(daemon(json!({})))).await?;
    caller.refused(deployments, Ask::Create(daemon(json!({"nodeName": "b"}))), "its own MPS daemons").await?;
    let many = merged(daemon(json!({})), json!({"spec": {"replicas": 2}}));
    caller.refused(deployments, Ask::Create(many), "one replica").await?;
    for spec in gains() {
        caller.refused(deployments, Ask::Create(daemon(spec)), "no other account, no Secret").await?;
    }
    caller.lab.create(daemon(json!({}))).await?;
    caller.allowed(deployments, Ask::Delete("mps-control-daemon-1")).await?;
    let controller = "nvidia-dra-driver-controller";
    caller.refused(deployments, Ask::Delete(controller), "its own MPS daemons").await?;
    let to_a = json!({"spec": {"template": {"spec": {"nodeName": "a"}}}});
    caller.refused(deployments, Ask::Patch(controller, to_a), "its own MPS daemons").await
}

async fn domain_daemon(caller: &Caller<'_>) -> Result<()> {
    changes_only_itself(caller).await?;
    let lab = caller.lab;
    let entries = |key: &str, nodes: &[(&str, &str)]| -> Vec<Value> {
        nodes
            .iter()
            .map(|(node, address)| json!({key: node, "ipAddress": address, "cliqueID": "1", "index": 0}))
            .collect()
    };
    let (before, joined) = ([("b", "10.0.0.2")], [("b", "10.0.0.2"), ("a", "10.0.0.1")]);
    let forbidden = [&[("b", "10.0.0.1")][..], &[("a", "10.0.0.1")]];
    let object = |kind, more| {
        merged(
            json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, "metadata": {"name": "one"}}),
            more,
        )
    };

    let cliques = "/apis/resource.nvidia.com/v1beta1/namespaces/gpu-operator/computedomaincliques";
    let daemons = |nodes: &[(&str, &str)]| json!({"daemons": entries("nodeName", nodes)});
    caller.allowed(cliques, Ask::Create(object("ComputeDomainClique", json!({})))).await?;
    caller
        .refused(cliques, Ask::Create(object("ComputeDomainClique", daemons(&before))), "its own entry")
        .await?;
    lab.create(object("ComputeDomainClique", daemons(&before))).await?;
    caller.allowed(cliques, Ask::Update("one", daemons(&joined))).await?;
    for nodes in forbidden {
        caller.refused(cliques, Ask::Update("one", daemons(nodes)), "its own entry").await?;
    }

    let domains = "/apis/resource.nvidia.com/v1beta1/namespaces/gpu-operator/computedomains";
    let spec = json!({"channel": {"resourceClaimTemplate": {"name": "one"}}});
    lab.create(object("ComputeDomain", json!({"spec": spec}))).await?;
    let members = |nodes: &[(&str, &str)]| json!({"status": {"nodes": entries("name", nodes)}});
    caller.allowed(domains, Ask::UpdateStatus("one", members(&[("a", "10.0.0.1")]))).await?;
    lab.patch_status("ComputeDomain", "one", members(&before)["status"].take()).await?;
    caller.allowed(domains, Ask::UpdateStatus("one", members(&joined))).await?;
    for change in forbidden.map(members).into_iter().chain([json!({"status": {"status": "Ready"}})]) {
        caller.refused(domains, Ask::UpdateStatus("one", change), "its own entry").await?;
    }
    Ok(())
}

/// A request to a collection. Each is sent as a dry run.
#[derive(Debug)]
enum Ask<'a> {
    Create(Value),
    Patch(&'a str, Value),
    /// Reads the object, and writes it back with these changes.
    Update(&'a str, Value),
    UpdateStatus(&'a str, Value),
    Delete(&'a str),
    Evict(&'a str, Value),
}

struct Caller<'a> {
    lab: &'a Lab,
    pod: &'a str,
    client: Client,
}

impl<'a> Caller<'a> {
    /// A pod on node `a`, named after its account.
    async fn on_a(lab: &'a Lab, account: &'a str) -> Result<Self> {
        lab.eventually(&format!("{account} has a pod"), || lab.create(pod(account, account, "a"))).await?;
        Ok(Self { lab, pod: account, client: lab.client_of_pod(account).await? })
    }

    /// These two wait, since the API server takes a moment to enforce a new role or policy.
    async fn allowed(&self, collection: &str, ask: Ask<'_>) -> Result<()> {
        self.lab.eventually(&format!("{} may {ask:?}", self.pod), || self.send(collection, &ask)).await
    }

    async fn refused(&self, collection: &str, ask: Ask<'_>, words: &str) -> Result<()> {
        let is_refused = || async {
            let answer =
                format!("{:#?}", self.send(collection, &ask).await.map_err(|error| error.to_string()));
            verify!(answer.contains(words), "{answer}")
        };
        self.lab.eventually(&format!("{} may not {ask:?}", self.pod), is_refused).await
    }

    async fn send(&self, collection: &str, ask: &Ask<'_>) -> Result<()> {
        let (all, post) = (Request::new(collection), PostParams { dry_run: true, field_manager: None });
        let changed = async |name: &str, changes: &Value| {
            let live = self.lab.client().request(all.get(name, &Default::default())?).await?;
            anyhow::Ok(merged(live, changes.clone()).to_string().into_bytes())
        };
        let request = match ask {
            Ask::Create(object) => all.create(&post, object.to_string().into()),
            Ask::Patch(name, patch) => {
                all.patch(name, &PatchParams::default().dry_run(), &Patch::Merge(patch))
            }
            Ask::Update(name, changes) => all.replace(name, &post, changed(name, changes).await?),
            Ask::UpdateStatus(name, changes) => {
                all.replace_subresource("status", name, &post, changed(name, changes).await?)
            }
            Ask::Delete(name) => all.delete(name, &DeleteParams::default().dry_run()),
            Ask::Evict(name, more) => {
                let eviction =
                    json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
                all.create_subresource(
                    "eviction",
                    name,
                    &post,
                    merged(eviction, more.clone()).to_string().into(),
                )
            }
        };
        let answer: Value = self.client.request(request?).await?;
        ensure!(answer["status"] != "Failure", "{answer}");
        Ok(())
    }
}

fn pod(name: &str, account: &str, node: &str) -> Value {
    let spec = json!({"serviceAccountName": account, "nodeName": node, "containers": [{"name": "main", "image": "main"}]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
}

fn node_feature_crd() -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "nodefeatures.nfd.k8s-sigs.io"},
        "spec": {
            "group": "nfd.k8s-sigs.io", "scope": "Namespaced", "names": {"kind": "NodeFeature", "plural": "nodefeatures"},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}],
        },
    })
}
