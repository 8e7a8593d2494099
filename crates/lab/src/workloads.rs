//! Pods that use the GPUs, and finding the pods that provide them.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use crate::claims::CLAIM_TEMPLATE;
use crate::{Lab, WORKLOAD_NAMESPACE, condition};

pub(crate) const COMPONENT_LABEL: &str = "app.kubernetes.io/component";
pub(crate) const DRIVER_COMPONENTS: [&str; 2] = ["nvidia-driver", "nvidia-vgpu-host-manager"];

/// A label that says what a pod does with the GPU, however it came by it. With the value `job` it holds the
/// driver and a [`Monitor`](crate::Monitor) counts it as a GPU pod. With `component` it only holds the
/// driver, as a device plugin does.
pub const OPENS_GPU: &str = "lab.example/opens-gpu";

/// A pod in [`WORKLOAD_NAMESPACE`] that holds one GPU. Its owner is a Job, which in the lab never
/// replaces it.
#[derive(Clone, Debug)]
#[must_use]
pub struct GpuJob {
    name: String,
    node: String,
    bare: bool,
    labels: BTreeMap<String, String>,
    spec: Value,
}

impl GpuJob {
    /// A pod named `job-<node>`, bound to `node`.
    pub fn on(node: &str) -> Self {
        let spec =
            json!({"nodeName": node, "restartPolicy": "OnFailure", "containers": [container("train", true)]});
        Self { name: format!("job-{node}"), node: node.into(), bare: false, labels: BTreeMap::new(), spec }
    }

    /// A pod that the scheduler places. `node` still names it, and is the only one that it may get.
    pub fn scheduled_on(node: &str) -> Self {
        let selector = json!({"kubernetes.io/hostname": node});
        Self::on(node).spec_field("nodeName", Value::Null).spec_field("nodeSelector", selector)
    }

    /// It gets its GPU by a claim from the template of [`Lab::add_claim_template`].
    pub fn by_claim(mut self) -> Self {
        self = self.without_gpu().label(OPENS_GPU, "job");
        self.spec["containers"][0]["resources"]["claims"] = json!([{"name": "gpu"}]);
        self.spec_field(
            "resourceClaims",
            json!([{"name": "gpu", "resourceClaimTemplateName": CLAIM_TEMPLATE}]),
        )
    }

    /// With another name.
    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// With no controller.
    pub fn bare(self) -> Self {
        Self { bare: true, ..self }
    }

    /// With one more label.
    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    /// With an emptyDir volume.
    pub fn empty_dir(self) -> Self {
        self.spec_field("volumes", json!([{"name": "scratch", "emptyDir": {}}]))
    }

    /// Only an init container asks for the GPU.
    pub fn init_only_gpu(self) -> Self {
        self.without_gpu().spec_field("initContainers", json!([container("prepare", true)]))
    }

    /// No container asks for a GPU.
    pub fn without_gpu(self) -> Self {
        self.spec_field("containers", json!([container("train", false)]))
    }

    /// Sets any field of the pod's spec, such as `resourceClaims`.
    pub fn spec_field(mut self, field: &str, value: Value) -> Self {
        self.spec[field] = value;
        self
    }
}

fn container(name: &str, gpu: bool) -> Value {
    let limits = if gpu { json!({"nvidia.com/gpu": "1"}) } else { json!({}) };
    json!({"name": name, "image": "registry.example/workload:v1", "resources": {"limits": limits}})
}

impl Lab {
    /// Creates the pod, waits until it runs and returns its `namespace/name`.
    pub async fn run_job(&self, job: GpuJob) -> Result<String> {
        let mut metadata = json!({"name": job.name, "namespace": WORKLOAD_NAMESPACE, "labels": job.labels});
        if !job.bare {
            metadata["ownerReferences"] = json!([self.job_owner().await?]);
        }
        self.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": job.spec}))
            .await?;
        let name = format!("{WORKLOAD_NAMESPACE}/{}", job.name);
        self.eventually(&format!("{name} runs on {}", job.node), || async {
            // A pod that is already gone has been evicted, which is for the caller to judge.
            if let Some(pod) = self.find("Pod", &name).await? {
                ensure!(pod["status"]["phase"] != "Pending", "its status is {}", pod["status"]);
            }
            Ok(())
        })
        .await?;
        Ok(name)
    }

    /// A reference to the Job that stands as the controller of GPU pods.
    pub(crate) async fn job_owner(&self) -> Result<Value> {
        let template =
            json!({"spec": {"restartPolicy": "OnFailure", "containers": [container("train", true)]}});
        let owner = json!({
            "apiVersion": "batch/v1", "kind": "Job",
            "metadata": {"name": "training", "namespace": WORKLOAD_NAMESPACE}, "spec": {"template": template},
        });
        let owner = match self.find("Job", &format!("{WORKLOAD_NAMESPACE}/training")).await? {
            Some(existing) => existing,
            None => self.apply(owner).await?,
        };
        Ok(json!({
            "apiVersion": "batch/v1", "kind": "Job", "name": "training",
            "uid": owner["metadata"]["uid"], "controller": true,
        }))
    }

    /// Runs a plain [`GpuJob`] on each node.
    pub async fn run_jobs_on(&self, nodes: &[String]) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for batch in nodes.chunks(32) {
            let jobs = batch.iter().map(|node| self.run_job(GpuJob::on(node)));
            names.extend(futures::future::try_join_all(jobs).await?);
        }
        Ok(names)
    }

    /// Ends a pod successfully, as when its work is done.
    pub async fn finish_job(&self, name: &str) -> Result<()> {
        let conditions = json!([{"type": "Ready", "status": "False", "reason": "PodCompleted"}]);
        self.patch_status("Pod", name, json!({"phase": "Succeeded", "conditions": conditions}))
            .await
            .map(drop)
    }

    /// Adds the DaemonSet `nvidia-operator-validator`, on the nodes whose deploy label asks for it.
    pub async fn add_validator(&self) -> Result<()> {
        self.add_operand("nvidia-operator-validator", "nvidia.com/gpu.deploy.operator-validator").await
    }

    /// Adds a DaemonSet, with pods labelled `app=<name>`, on the nodes where `deploy_label` is `true`.
    pub async fn add_operand(&self, name: &str, deploy_label: &str) -> Result<()> {
        let labels = json!({"app": name});
        let pod = json!({
            "nodeSelector": {deploy_label: "true"},
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
            "containers": [{"name": name, "image": format!("registry.example/{name}:v1")}],
        });
        let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
        let metadata = json!({"name": name, "labels": labels});
        self.apply(json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec}))
            .await
            .map(drop)
    }

    /// How many `nvidia.com/gpu` a node has allocatable.
    pub async fn allocatable_gpus(&self, node: &str) -> Result<u32> {
        let node = self.get("Node", node).await?;
        Ok(node["status"]["allocatable"]["nvidia.com/gpu"].as_str().unwrap_or("0").parse()?)
    }

    /// Every driver pod, bound or not.
    pub async fn driver_pods(&self) -> Result<Vec<Value>> {
        self.list("Pod", &format!("{COMPONENT_LABEL} in ({})", DRIVER_COMPONENTS.join(","))).await
    }

    /// The driver pod on a node; an error unless there is exactly one.
    pub async fn driver_pod(&self, node: &str) -> Result<Value> {
        let mut pods = self.driver_pods().await?;
        pods.retain(|pod| pod["spec"]["nodeName"] == node);
        match <[Value; 1]>::try_from(pods) {
            Ok([pod]) => Ok(pod),
            Err(pods) => bail!("{node} has {} driver pods", pods.len()),
        }
    }
}

/// Whether a pod or node is `Ready` and not being deleted.
pub fn is_ready(object: &Value) -> bool {
    condition(object, "Ready")["status"] == "True" && object["metadata"]["deletionTimestamp"].is_null()
}
