//! A ClusterPolicy's components, from the chart's defaults through changes, trouble and removal.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, NAMESPACE, NodeSpec, OperatorOptions, Pods, Requests, is_ready};
use serde_json::{Value, json};

use crate::support::*;

const TOOLKIT: &str = "nvidia-container-toolkit-daemonset";
const PLUGIN: &str = "nvidia-device-plugin-daemonset";
const EXPORTER: &str = "nvidia-dcgm-exporter";

/// The pods in the operator's namespace that are not being deleted, by their `app` and their node.
pub(crate) type PodsByApp = BTreeMap<(String, String), Value>;

pub(crate) async fn pods(lab: &Lab) -> Result<PodsByApp> {
    let is_wanted = |pod: &Value| {
        pod["metadata"]["namespace"] == NAMESPACE
            && pod["metadata"]["deletionTimestamp"].is_null()
            && pod["metadata"]["ownerReferences"][0]["kind"] != "Job"
    };
    // NVIDIA's managers for machines have only a `name`.
    let key = |pod: &Value| {
        let labels = &pod["metadata"]["labels"];
        (
            labels["app"].as_str().unwrap_or(text(&labels["name"])).into(),
            text(&pod["spec"]["nodeName"]).into(),
        )
    };
    Ok(lab.list("Pod", "").await?.into_iter().filter(is_wanted).map(|pod| (key(&pod), pod)).collect())
}

/// The `app` labels of the pods that have been replaced, added or removed since `before`.
pub(crate) async fn changed_since(lab: &Lab, before: &PodsByApp) -> Result<Vec<String>> {
    let now = pods(lab).await?;
    let uid = |pods: &PodsByApp, key| pods.get(key).map(|pod| pod["metadata"]["uid"].clone());
    let changed = now.keys().chain(before.keys()).filter(|key| uid(&now, *key) != uid(before, *key));
    Ok(changed.map(|(app, _)| app.clone()).collect::<BTreeSet<_>>().into_iter().collect())
}

pub(crate) async fn nothing_restarts(lab: &Lab, before: &PodsByApp) -> Result<()> {
    let check = || async {
        let changed = changed_since(lab, before).await?;
        verify!(changed.is_empty(), "{changed:?}")
    };
    lab.consistently(QUIET, "no pod restarts", check).await
}

/// The line of status for one component.
pub(crate) fn line<'a>(resource: &'a Value, name: &str) -> &'a Value {
    items(&resource["status"]["components"]).iter().find(|line| line["name"] == name).unwrap_or(&Value::Null)
}

pub(crate) fn has_blocker(resource: &Value, node: &str, component: &str, reason: &str) -> bool {
    let is_it = |it: &Value| it["node"] == node && it["component"] == component && it["reason"] == reason;
    items(&resource["status"]["blockers"]).iter().any(is_it)
}

pub(crate) async fn is_gone(lab: &Lab, kind: &str, name: &str) -> Result<()> {
    lab.eventually(&format!("{kind} {name} is gone"), || async {
        verify!(lab.find(kind, name).await?.is_none())
    })
    .await
}

fn their_plugin() -> Value {
    let labels = json!({"name": "nvidia-device-plugin-ds"});
    let container = json!({"name": "plugin", "image": "registry.example/nvidia/k8s-device-plugin:v0.17.0"});
    let pod = json!({"nodeSelector": {"plugin": "theirs"}, "containers": [container]});
    json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": PLUGIN, "namespace": "kube-system"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    })
}

fn config_map(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})
}

#[tokio::test]
async fn a_cluster_policys_components_are_deployed_changed_healed_and_removed() -> Result<()> {
    let lab = Lab::start().await?;
    let their_class = json!({
        "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "theirs",
    });
    let their_class = lab.create(their_class).await?;
    lab.create(their_plugin()).await?;
    let nodes = [
        NodeSpec::new("a").needs_plugin(),
        NodeSpec::new("b")
            .label("plugin", "theirs")
            .label(keys::deploy::OPERATOR_VALIDATOR, "false")
            .label(keys::MIG_CAPABLE, "true")
            .label(keys::MIG_CONFIG, "all-disabled"),
        NodeSpec::new("c").needs_plugin().runtime("cri-o://1.34.0"),
        NodeSpec::new("d").needs_plugin().runtime("containerd://2.1.5-k3s1").kubelet("v1.34.1+k3s1"),
    ];
    let nodes = lab.add_nodes(nodes).await?;
    let slow_toolkit = lab.hold_unready(Pods::all().named(TOOLKIT).on("a"));
    lab.install_chart(json!({})).await?;
    let operator = lab.start_operator(BINARY, OperatorOptions::default()).await?;
    let policy = Group::of(&lab, "ClusterPolicy", "cluster-policy", &nodes);

    nothing_starts_before_the_toolkit(&policy).await?;
    lab.release(slow_toolkit);
    each_node_has_its_own_toolkit_and_one_plugin(&policy).await?;

    let before = pods(&lab).await?;
    operator.terminate().await;
    let newer = OperatorOptions::default().env("VALIDATOR_IMAGE", "registry.example/operator:newer");
    let _operator = lab.start_operator(BINARY, newer).await?;
    metadata_and_a_new_operator_restart_nothing(&policy, &before).await?;
    a_bad_image_stops_at_one_node_and_costs_no_request(&policy).await?;
    a_pod_that_would_be_refused_replaces_none(&policy).await?;
    a_missing_config_map_stays_local_and_its_edits_arrive(&policy).await?;
    deleted_objects_come_back(&policy).await?;
    a_service_monitor_follows_its_crd_and_goes_with_its_component(&policy).await?;

    lab.delete("ClusterPolicy", "cluster-policy").await?;
    is_gone(&lab, "RuntimeClass", "nvidia-cdi").await?;
    verify!(lab.get("RuntimeClass", "nvidia").await? == their_class)
}

async fn nothing_starts_before_the_toolkit(policy: &Group<'_>) -> Result<()> {
    let only_a_waits =
        |it: &Value| has_blocker(it, "a", "toolkit", "ComponentNotReady") && line(it, "gfd")["ready"] == 3;
    let resource = policy.status("names the toolkit on node a", only_a_waits).await?;
    ensure!(!has_blocker(&resource, "a", "gfd", "ComponentNotReady"), "a consequence is named as a cause");
    let pods = pods(policy.lab).await?;
    verify!(!pods.contains_key(&(PLUGIN.into(), "a".into())), "the plugin has started before the toolkit")
}

async fn each_node_has_its_own_toolkit_and_one_plugin(policy: &Group<'_>) -> Result<()> {
    let has_switched_it_on = || async {
        verify!(
            policy.lab.get("Node", "b").await?["metadata"]["labels"][keys::deploy::DEVICE_PLUGIN] == "true"
        )
    };
    policy.lab.eventually("the MIG manager has set the plugin's deploy label", has_switched_it_on).await?;
    let resource = policy.ready().await?;
    let pods = pods(policy.lab).await?;
    for (node, daemon_set, mounted) in [
        ("a", TOOLKIT.into(), "\"/run/containerd\""),
        ("b", TOOLKIT.into(), "\"/run/containerd\""),
        ("c", format!("{TOOLKIT}-crio"), "\"/etc/crio\""),
        ("d", format!("{TOOLKIT}-k3s"), "\"/run/k3s/containerd\""),
    ] {
        let pod = pods.get(&(TOOLKIT.into(), node.into())).context(node)?;
        ensure!(pod["metadata"]["ownerReferences"][0]["name"] == *daemon_set, "{node}: {}", pod["metadata"]);
        ensure!(pod["spec"]["volumes"].to_string().contains(mounted), "{node}: {}", pod["spec"]["volumes"]);
    }
    let with_our_plugin: Vec<_> =
        pods.keys().filter(|(app, _)| app == PLUGIN).map(|(_, node)| node).collect();
    ensure!(with_our_plugin == ["a", "c", "d"], "{with_our_plugin:?}");
    for (component, theirs) in [
        ("devicePlugin", "not added where DaemonSet kube-system/"),
        ("toolkit", "NVIDIA_VISIBLE_DEVICES is honoured"),
        ("runtimeClasses", "RuntimeClass nvidia "),
    ] {
        ensure!(text(&line(&resource, component)["message"]).contains(theirs), "{}", resource["status"]);
    }
    Ok(())
}

async fn metadata_and_a_new_operator_restart_nothing(policy: &Group<'_>, before: &PodsByApp) -> Result<()> {
    let tolerations = json!([{"operator": "Exists"}]);
    policy.set(json!({"daemonsets": {"labels": {"team": "ml"}, "annotations": {"a": "b"}, "tolerations": tolerations}})).await?;
    let has_all = || async {
        let template = policy.lab.get("DaemonSet", TOOLKIT).await?["spec"]["template"].take();
        verify!(
            template["metadata"]["labels"]["team"] == "ml" && template.to_string().contains("operator:newer")
        )
    };
    policy.lab.eventually("new pods would have the changes", has_all).await?;
    policy.ready().await?;
    nothing_restarts(policy.lab, before).await
}

async fn a_bad_image_stops_at_one_node_and_costs_no_request(policy: &Group<'_>) -> Result<()> {
    let (lab, before) = (policy.lab, pods(policy.lab).await?);
    let good = policy.ready().await?["spec"]["toolkit"]["version"].take();
    let _broken = lab.fail_pulls("container-toolkit:bad");
    policy.set(json!({"toolkit": {"version": "bad"}})).await?;
    policy.status("names the node", |it| has_blocker(it, "a", "toolkit", "ImagePullFailed")).await?;
    let at_rest = || async {
        let requests =
            || anyhow::Ok(lab.operator_requests()?.iter().filter(|it| !it.is_background()).count());
        let made = requests()?;
        lab.consistently(QUIET * 2, "it makes no request", || async { verify!(requests()? == made) }).await
    };
    lab.eventually("the operator rests beside the unready pod", at_rest).await?;
    let now = pods(lab).await?;
    let has_it: Vec<_> =
        now.iter().filter(|(_, pod)| image(pod).ends_with(":bad")).map(|(key, _)| &key.1).collect();
    ensure!(has_it == ["a"], "the bad image is on {has_it:?}");

    policy.set(json!({"toolkit": {"version": good}})).await?;
    policy.ready().await?;
    let mut others = before;
    let on_a = (TOOLKIT.to_owned(), "a".to_owned());
    others.insert(on_a.clone(), pods(lab).await?.remove(&on_a).context("no toolkit")?);
    verify!(changed_since(lab, &others).await?.is_empty(), "the revert has restarted other pods")
}

async fn a_pod_that_would_be_refused_replaces_none(policy: &Group<'_>) -> Result<()> {
    let (lab, before) = (policy.lab, pods(policy.lab).await?);
    let unsigned =
        Requests::new(&["CREATE"], &["pods"]).when("object.spec.containers[0].image.endsWith(':unsigned')");
    let rule = lab.refuse(unsigned, "images must be signed").await?;
    policy.set(json!({"dcgmExporter": {"version": "unsigned"}})).await?;
    policy.reports("notReady", "PodRefused", &["state-dcgm-exporter", "images must be signed"]).await?;
    ensure!(changed_since(lab, &before).await?.is_empty());
    lab.lift(rule).await?;
    policy.ready().await?;
    verify!(changed_since(lab, &before).await? == [EXPORTER])
}

async fn a_missing_config_map_stays_local_and_its_edits_arrive(policy: &Group<'_>) -> Result<()> {
    let (lab, before) = (policy.lab, pods(policy.lab).await?);
    let gfd = json!({"env": [{"name": "GFD_SLEEP_INTERVAL", "value": "5s"}]});
    policy.set(json!({"dcgmExporter": {"config": {"name": "metrics"}}, "gfd": gfd})).await?;
    policy.reports("notReady", "ReconcileFailed", &["spec.dcgmExporter.config", "metrics"]).await?;
    policy.status("has updated the other component", |it| line(it, "gfd")["state"] == "ready").await?;
    ensure!(changed_since(lab, &before).await? == ["gpu-feature-discovery"]);

    for metric in ["DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_POWER_USAGE"] {
        let before = pods(lab).await?;
        lab.apply(config_map("metrics", json!({"dcgm-metrics.csv": format!("{metric}, gauge, it\n")})))
            .await?;
        let has_arrived = || async {
            let now = pods(lab).await?;
            let is_new = |(key, old): (&(String, String), &Value)| {
                key.0 != EXPORTER
                    || now
                        .get(key)
                        .is_some_and(|pod| is_ready(pod) && pod["metadata"]["uid"] != old["metadata"]["uid"])
            };
            verify!(before.iter().all(is_new))
        };
        lab.eventually("every exporter has the new contents", has_arrived).await?;
        ensure!(changed_since(lab, &before).await? == [EXPORTER]);
    }
    policy.ready().await.map(drop)
}

async fn deleted_objects_come_back(policy: &Group<'_>) -> Result<()> {
    let lab = policy.lab;
    for (kind, name) in [
        ("Role", "nvidia-gpu-feature-discovery"),
        ("ConfigMap", "default-gpu-clients"),
        ("ConfigMap", "default-mig-parted-config"),
        ("RuntimeClass", "nvidia-cdi"),
        ("Service", EXPORTER),
    ] {
        let uid = lab.get(kind, name).await?["metadata"]["uid"].take();
        lab.delete(kind, name).await?;
        let is_back = || async { verify!(lab.get(kind, name).await?["metadata"]["uid"] != uid) };
        lab.eventually(&format!("{kind} {name} is back"), is_back).await?;
    }
    Ok(())
}

async fn a_service_monitor_follows_its_crd_and_goes_with_its_component(policy: &Group<'_>) -> Result<()> {
    let lab = policy.lab;
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let crd = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com", "scope": "Namespaced",
            "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    });
    lab.apply_crds(vec![crd]).await?;
    lab.eventually("the exporter has a ServiceMonitor", || lab.get("ServiceMonitor", EXPORTER)).await?;
    policy.set(json!({"dcgmExporter": {"enabled": false}})).await?;
    for kind in ["DaemonSet", "ServiceMonitor", "Service", "ServiceAccount"] {
        is_gone(lab, kind, EXPORTER).await?;
    }
    verify!(line(&policy.ready().await?, "dcgmExporter").is_null())
}
