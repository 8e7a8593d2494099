//! Node Feature Discovery, as far as an export allows: its chart is not in the image.

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{WORKLOAD_NAMESPACE, read_yaml, workspace_root};
use serde_json::{Value, json};

use crate::node_test::NODE;
use crate::node_test::archives::image_name;
use crate::node_test::images::Image;
use crate::node_test::node::RealNode;

const NAME: &str = "node-feature-discovery";
const GPU_LABEL: &str = "feature.node.kubernetes.io/pci-10de.present";

/// Runs its master and its worker in one pod, with the settings that the install page gives them.
pub(super) async fn install(node: &RealNode) -> Result<String> {
    let values = read_yaml(workspace_root().join("charts/node-feature-discovery-values.yaml"))?;
    let values = values.first().context("the values are empty")?;
    let metadata = json!({"name": NAME, "namespace": WORKLOAD_NAMESPACE});
    node.lab.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})).await?;
    let account = format!("--serviceaccount={WORKLOAD_NAMESPACE}:{NAME}");
    node.lab
        .kubectl(&["create", "clusterrolebinding", NAME, "--clusterrole=cluster-admin", &account])
        .await?;

    let folders = [("sys", "/sys"), ("etc", "/etc")];
    let volumes = folders.map(|(name, path)| json!({"name": name, "hostPath": {"path": path}}));
    let mounts = folders
        .map(|(name, _)| json!({"name": name, "mountPath": format!("/host-{name}"), "readOnly": true}));
    let field =
        |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let variables = [
        field("NODE_NAME", "spec.nodeName"),
        field("POD_NAME", "metadata.name"),
        field("POD_UID", "metadata.uid"),
    ];
    let containers = [("master", 8080), ("worker", 8081)].map(|(part, port)| {
        let command =
            [format!("nfd-{part}"), format!("-port={port}"), format!("-options={}", values[part]["config"])];
        let image = image_name(Image::NodeFeatureDiscovery.name());
        json!({"name": part, "image": image, "command": command, "env": variables, "volumeMounts": mounts})
    });
    let spec =
        json!({"nodeName": NODE, "serviceAccountName": NAME, "containers": containers, "volumes": volumes});
    node.lab.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})).await?;
    until_labelled(node, GPU_LABEL, "true").await?;
    Ok(format!("{GPU_LABEL}=true"))
}

/// They take any content.
pub(super) async fn add_crds(node: &RealNode) -> Result<()> {
    let crd = |(kind, scope): (&str, &str)| {
        let (group, plural) = ("nfd.k8s-sigs.io", format!("{}s", kind.to_lowercase()));
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {
                "group": group, "scope": scope, "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}],
            },
        })
    };
    let kinds =
        [("NodeFeature", "Namespaced"), ("NodeFeatureGroup", "Namespaced"), ("NodeFeatureRule", "Cluster")];
    node.lab.apply_crds(kinds.map(crd).into()).await
}

/// Waits until GPU feature discovery has published `key` with `value` and the node has it. Returns all that it
/// has published. Without Node Feature Discovery, this copies that to the node.
pub(super) async fn until_published(node: &RealNode, key: &str, value: &str) -> Result<Value> {
    let is_published = async || {
        let list: Value =
            serde_json::from_str(&node.lab.kubectl(&["get", "nodefeatures", "--output=json"]).await?)?;
        let labels = &list["items"][0]["spec"]["labels"];
        ensure!(labels[key] == value, "it has {labels}");
        Ok(labels.clone())
    };
    let labels = node.until(&format!("{key}={value} is published"), is_published).await?;
    if !node.images.is_real(Image::NodeFeatureDiscovery) {
        node.lab.label_node(NODE, labels.clone()).await?;
    }
    until_labelled(node, key, value).await?;
    Ok(labels)
}

pub(super) async fn until_labelled(node: &RealNode, key: &str, value: &str) -> Result<()> {
    node.until(&format!("the node has {key}={value}"), async || {
        let labels = node.object().await?["metadata"]["labels"].take();
        ensure!(labels[key] == value, "it has {labels}");
        Ok(())
    })
    .await
}
