//! Simulated nodes.

use std::collections::BTreeMap;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Map, Value, json};

use crate::kubelet::components::Service;
use crate::kubelet::devices;
use crate::{CONTROL_PLANE_NODE, Lab, locked, now};

const NFD: &str = "feature.node.kubernetes.io";

/// A node to add to the lab. By default it has 8 GPUs, Ubuntu 24.04 and Node Feature Discovery's labels, and
/// offers its GPUs whether or not a plugin runs on it.
#[derive(Clone, Debug)]
#[must_use]
pub struct NodeSpec {
    name: String,
    os_id: String,
    os_version: String,
    kernel: String,
    runtime: String,
    kubelet: String,
    gpus: u32,
    is_mig_only: bool,
    pub(crate) needs_plugin: bool,
    host_driver: Option<String>,
    has_host_toolkit: bool,
    discovered: bool,
    cordoned: bool,
    realistic: bool,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    taints: Vec<Value>,
}

/// What a node's plugins find on it.
pub(crate) struct Devices {
    /// The device plugin's name for them.
    pub(crate) resource: &'static str,
    /// The DRA plugin's attribute `type`.
    pub(crate) kind: &'static str,
    pub(crate) count: u32,
}

impl NodeSpec {
    /// A GPU node.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            os_id: "ubuntu".into(),
            os_version: "24.04".into(),
            kernel: "6.8.0-60-generic".into(),
            runtime: "containerd://2.0.5".into(),
            kubelet: "v1.34.3".into(),
            gpus: 8,
            is_mig_only: false,
            needs_plugin: false,
            host_driver: None,
            has_host_toolkit: false,
            discovered: true,
            cordoned: false,
            realistic: false,
            labels: BTreeMap::new(),
            annotations: BTreeMap::new(),
            taints: Vec::new(),
        }
    }

    /// `count` copies named `<name>-0`, `<name>-1` and so on, padded so that they sort in that order.
    pub fn times(self, count: usize) -> Vec<Self> {
        let width = count.saturating_sub(1).to_string().len();
        (0..count)
            .map(|index| Self { name: format!("{}-{index:0width$}", self.name), ..self.clone() })
            .collect()
    }

    pub(crate) fn control_plane() -> Self {
        let role = "node-role.kubernetes.io/control-plane";
        Self::new(CONTROL_PLANE_NODE).gpus(0).undiscovered().label(role, "").taint(role, "NoSchedule")
    }

    /// The `ID` and `VERSION_ID` of its os-release file.
    pub fn os(self, id: &str, version: &str) -> Self {
        Self { os_id: id.into(), os_version: version.into(), ..self }
    }

    /// Its kernel release.
    pub fn kernel(self, release: &str) -> Self {
        Self { kernel: release.into(), ..self }
    }

    /// Its `containerRuntimeVersion`, such as `cri-o://1.33.0`.
    pub fn runtime(self, version: &str) -> Self {
        Self { runtime: version.into(), ..self }
    }

    /// Its `kubeletVersion`, such as `v1.34.3+k3s1`.
    pub fn kubelet(self, version: &str) -> Self {
        Self { kubelet: version.into(), ..self }
    }

    /// As a real node: its GPUs are allocatable only while a device plugin pod is ready on it, and pods with
    /// claims start and end only while a DRA plugin pod is.
    pub fn needs_plugin(self) -> Self {
        Self { needs_plugin: true, ..self }
    }

    /// With every GPU split into seven MIG devices: `nvidia.com/mig-1g.10gb`, or the type `mig` under DRA.
    pub fn mig_only(self) -> Self {
        Self { is_mig_only: true, ..self }
    }

    /// With a driver of this version installed on the host.
    pub fn host_driver(self, version: &str) -> Self {
        Self { host_driver: Some(version.into()), ..self }
    }

    /// With a container toolkit installed on the host, so that no pod waits for a toolkit pod.
    pub fn host_toolkit(self) -> Self {
        Self { has_host_toolkit: true, ..self }
    }

    /// How many GPUs it has; with none it also lacks the PCI label.
    pub fn gpus(self, gpus: u32) -> Self {
        Self { gpus, ..self }
    }

    /// Without Node Feature Discovery's labels.
    pub fn undiscovered(self) -> Self {
        Self { discovered: false, ..self }
    }

    /// Without Node Feature Discovery's labels, and with `nvidia.com/gpu.present=true` set by hand.
    pub fn hand_labelled(self) -> Self {
        self.undiscovered().label("nvidia.com/gpu.present", "true")
    }

    /// Cordoned by an administrator.
    pub fn cordoned(self) -> Self {
        Self { cordoned: true, ..self }
    }

    /// As large as a node of a real cluster: 70 labels, and 30 images in its status.
    pub fn realistic(self) -> Self {
        Self { realistic: true, ..self }
    }

    /// With one more label.
    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    /// With one more annotation.
    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.annotations.insert(key.into(), value.into());
        self
    }

    /// With one more taint.
    pub fn taint(mut self, key: &str, effect: &str) -> Self {
        self.taints.push(json!({"key": key, "effect": effect}));
        self
    }

    /// The node's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn devices(&self) -> Devices {
        if self.is_mig_only {
            Devices { resource: "nvidia.com/mig-1g.10gb", kind: "mig", count: 7 * self.gpus }
        } else {
            Devices { resource: "nvidia.com/gpu", kind: "gpu", count: self.gpus }
        }
    }

    fn discovery_labels(&self) -> BTreeMap<String, String> {
        if !self.discovered {
            return BTreeMap::new();
        }
        let major = self.os_version.split('.').next().unwrap_or_default();
        let mut labels = vec![
            ("system-os_release.ID", &*self.os_id),
            ("system-os_release.VERSION_ID", &self.os_version),
            ("system-os_release.VERSION_ID.major", major),
            ("kernel-version.full", &self.kernel),
        ];
        labels.extend((self.gpus > 0).then_some(("pci-10de.present", "true")));
        labels.into_iter().map(|(key, value)| (format!("{NFD}/{key}"), value.into())).collect()
    }

    fn node_info(&self) -> Value {
        let version = &self.os_version;
        let os_image = match self.os_id.as_str() {
            "ubuntu" => format!("Ubuntu {version}.2 LTS"),
            "rhel" => format!("Red Hat Enterprise Linux {version} (Plow)"),
            "rhcos" => format!("Red Hat Enterprise Linux CoreOS {version}"),
            "rocky" => format!("Rocky Linux {version} (Blue Onyx)"),
            "ol" => format!("Oracle Linux Server {version}"),
            "sles" => format!("SUSE Linux Enterprise Server {}", version.replace('.', " SP")),
            "debian" => format!("Debian GNU/Linux {version}"),
            other => format!("{other} {version}"),
        };
        json!({
            "architecture": "amd64", "operatingSystem": "linux", "kubeletVersion": self.kubelet,
            "bootID": format!("{:032x}", fastrand::u128(..)), "osImage": os_image,
            "kernelVersion": self.kernel, "containerRuntimeVersion": self.runtime,
        })
    }

    /// The Node object.
    pub fn to_node(&self) -> Value {
        let mut labels = self.discovery_labels();
        labels.insert("kubernetes.io/hostname".into(), self.name.clone());
        labels.insert("kubernetes.io/os".into(), "linux".into());
        labels.insert("kubernetes.io/arch".into(), "amd64".into());
        labels.extend(self.labels.clone());
        let (label_count, image_count) = if self.realistic { (70, 30) } else { (0, 0) };
        for index in labels.len()..label_count {
            labels.insert(format!("{NFD}/cpu-cpuid.FEATURE{index}"), "true".into());
        }
        let image = |index: u64| {
            let name = format!("registry.example/team/application-{index}");
            json!({"names": [format!("{name}@sha256:{index:064x}"), format!("{name}:v1")], "sizeBytes": index << 24})
        };
        let mut resources = json!({"cpu": "128", "memory": "1Ti", "pods": "250"});
        if !self.needs_plugin {
            let devices = self.devices();
            resources[devices.resource] = devices.count.to_string().into();
        }
        json!({
            "apiVersion": "v1", "kind": "Node",
            "metadata": {"name": self.name, "labels": labels, "annotations": self.annotations},
            "spec": {"unschedulable": self.cordoned, "taints": self.taints},
            "status": {
                "capacity": resources, "allocatable": resources, "nodeInfo": self.node_info(),
                "conditions": [ready_condition(true)], "images": (0..image_count).map(image).collect::<Value>(),
            },
        })
    }
}

fn ready_condition(ready: bool) -> Value {
    let (status, reason) = if ready { ("True", "KubeletReady") } else { ("Unknown", "NodeStatusUnknown") };
    json!({"type": "Ready", "status": status, "reason": reason, "lastHeartbeatTime": now(), "lastTransitionTime": now()})
}

impl Lab {
    /// Adds a ready node.
    pub async fn add_node(&self, node: NodeSpec) -> Result<()> {
        self.start_kubelet(&node);
        self.create(node.to_node()).await.map(drop)
    }

    /// For a node whose object the caller creates.
    pub fn start_kubelet(&self, node: &NodeSpec) {
        let kubelet = &self.kubelet;
        kubelet.set_ready(&node.name, true);
        kubelet.services.change(&node.name, |services| {
            services.asks_dra_plugin = node.needs_plugin;
            services.on_host.extend(node.has_host_toolkit.then_some(Service::Toolkit));
        });
        if let Some(version) = &node.host_driver {
            self.install_host_driver(&node.name, version);
        }
        let services = kubelet.services.watch(&node.name);
        locked(&self.tasks).spawn(devices::offer(kubelet.clone(), node.clone(), services));
    }

    /// Adds many nodes at once, and returns their names in the order given.
    pub async fn add_nodes(&self, nodes: impl IntoIterator<Item = NodeSpec>) -> Result<Vec<String>> {
        let add = |node: NodeSpec| async move {
            let name = node.name.clone();
            self.add_node(node).await.map(|()| name)
        };
        stream::iter(nodes).map(add).buffered(16).try_collect().await
    }

    /// Every node but the control plane's, by name.
    pub async fn worker_nodes(&self) -> Result<Vec<Value>> {
        self.list("Node", "!node-role.kubernetes.io/control-plane").await
    }

    /// Sets labels on a node; `null` removes one.
    pub async fn label_node(&self, node: &str, labels: Value) -> Result<()> {
        self.patch("Node", node, json!({"metadata": {"labels": labels}})).await.map(drop)
    }

    /// Sets annotations on a node; `null` removes one.
    pub async fn annotate_node(&self, node: &str, annotations: Value) -> Result<()> {
        self.patch("Node", node, json!({"metadata": {"annotations": annotations}})).await.map(drop)
    }

    /// Cordons or uncordons a node as kubectl does.
    pub async fn set_cordoned(&self, node: &str, cordoned: bool) -> Result<()> {
        self.patch("Node", node, json!({"spec": {"unschedulable": cordoned}})).await.map(drop)
    }

    /// Sets the `Ready` condition. The kubelet of a node that is not ready starts and stops no pod.
    pub async fn set_ready(&self, node: &str, ready: bool) -> Result<()> {
        self.kubelet.set_ready(node, ready);
        self.patch_status("Node", node, json!({"conditions": [ready_condition(ready)]})).await.map(drop)
    }

    /// Sends a status update that changes nothing but the heartbeat time.
    pub async fn heartbeat(&self, node: &str) -> Result<()> {
        // Times are stored to the second, so the present one would often change nothing.
        let time = jiff::Timestamp::from_second(jiff::Timestamp::now().as_second() - fastrand::i64(0..3600))?;
        let patch = json!({"status": {"conditions": [{"type": "Ready", "lastHeartbeatTime": time}]}});
        let path = format!("{}/status", self.cluster.path("Node", node).await?);
        let media = "application/strategic-merge-patch+json";
        self.cluster.send(http::Method::PATCH, &path, media, &patch).await.map(drop)
    }

    /// Reboots the node of this name into the kernel and OS of `into`: it gets a new boot id, is ready,
    /// has its discovery labels (if it had any) brought up to date, and its pods start again.
    pub async fn reboot(&self, into: NodeSpec) -> Result<()> {
        let status = json!({"nodeInfo": into.node_info(), "conditions": [ready_condition(true)]});
        let node = self.patch_status("Node", &into.name, status).await?;
        let was_set = |key: &String| !node["metadata"]["labels"][key].is_null();
        let labels = into.discovery_labels().into_iter().filter(|(key, _)| was_set(key));
        let labels: Map<_, _> = labels.map(|(key, value)| (key, value.into())).collect();
        self.label_node(&into.name, labels.into()).await?;
        self.kubelet.reboot(&into.name);
        Ok(())
    }

    /// Deletes a node and, as pod garbage collection would a minute later, its pods.
    pub async fn remove_node(&self, node: &str) -> Result<()> {
        self.delete("Node", node).await?;
        self.kubelet.remove_node(node);
        Ok(())
    }
}
