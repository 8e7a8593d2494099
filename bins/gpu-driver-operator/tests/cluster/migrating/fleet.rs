//! Two nodes with jobs under NVIDIA's operator, and what a user types at them.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, NodeSpec, OPERATOR, is_ready};
use serde_json::{Value, json};

use super::nvidia::Nvidia;
use crate::guides;
use crate::support::*;

/// How the user has always installed and upgraded NVIDIA's chart.
pub(super) const ORIGINAL: &str =
    r#"helm upgrade --install gpu-operator "$NVIDIA_CHART" --namespace gpu-operator --values values.yaml"#;
pub(super) const UPGRADE_OURS: &str =
    "helm upgrade gpu-driver-operator charts/gpu-driver-operator --namespace gpu-operator";
pub(super) const SHARING: &str =
    "version: v1\nsharing:\n  timeSlicing:\n    resources: [{name: nvidia.com/gpu, replicas: 2}]\n";

/// The resource that describes the driver.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    ClusterPolicy,
    NvidiaDriver,
    /// An NVIDIADriver, with a GPUCluster in place of the ClusterPolicy.
    BesideGpuCluster,
}

pub(super) struct Fleet<'a> {
    pub(super) lab: &'a Lab,
    pub(super) owner: Owner,
    pub(super) nodes: Group<'a>,
}

impl Fleet<'_> {
    /// Runs `scenario` while each operator runs whenever its Deployment has a pod.
    pub(super) async fn under(
        nvidia: Nvidia,
        owner: Owner,
        scenario: impl AsyncFnOnce(&Fleet) -> Result<()>,
    ) -> Result<()> {
        let lab = nvidia.lab().await?;
        let test = async {
            let (fleet, monitor) = (Fleet::install(&lab, owner).await?, lab.monitor().await?);
            scenario(&fleet).await?;
            assert_safe(&monitor).await
        };
        tokio::select! {
            outcome = Box::pin(test) => outcome,
            Err(error) = Box::pin(nvidia.run(&lab)) => Err(error),
            Err(error) = lab.run_in_pods(OPERATOR, Path::new(BINARY)) => Err(error),
        }
    }

    async fn install(lab: &Lab, owner: Owner) -> Result<Fleet<'_>> {
        let nodes = lab.add_nodes(NodeSpec::new("gpu").times(2)).await?;
        let driver = json!({
            "repository": "registry.example/nvidia", "version": OLD, "env": [{"name": "MINE", "value": "1"}],
            "nvidiaDriverCRD": {"enabled": owner != Owner::ClusterPolicy},
        });
        let values = json!({
            "operator": {"repository": "mirror.example/nvidia", "labels": {"team": "platform"}}, "driver": driver,
            "clusterPolicy": {"deployCR": owner != Owner::BesideGpuCluster},
            "gpuCluster": {"deployCR": owner == Owner::BesideGpuCluster},
            "daemonsets": {"priorityClassName": "system-cluster-critical"},
            "devicePlugin": {"config": {"create": true, "name": "sharing", "data": {"shared": SHARING}}},
        });
        std::fs::write(lab.folder().join("values.yaml"), values.to_string())?;
        let (kind, name) = match owner {
            Owner::ClusterPolicy => ("ClusterPolicy", "cluster-policy"),
            Owner::NvidiaDriver | Owner::BesideGpuCluster => ("NVIDIADriver", "default"),
        };
        let fleet = Fleet { lab, owner, nodes: Group::of(lab, kind, name, &nodes) };
        let has_crds = lab.find("CustomResourceDefinition", "nvidiadrivers.nvidia.com").await?.is_some();
        fleet.run(&format!("{ORIGINAL} {}", if has_crds { "--skip-crds" } else { "" })).await?;
        fleet.nodes.pods_run(OLD).await?;
        fleet.settles().await?;
        // The lab remembers the group in which it has first found a kind.
        lab.find("ClusterPolicy", "cluster-policy").await?;
        lab.create(other_cluster_policy_crd()).await?;
        lab.run_jobs_on(&nodes).await?;
        Ok(fleet)
    }

    pub(super) async fn run(&self, commands: &str) -> Result<String> {
        let last = commands.trim_end().lines().last().unwrap_or_default();
        guides::run(self.lab, commands).await.with_context(|| format!("the commands that end with: {last}"))
    }

    pub(super) async fn refusal(&self, commands: &str) -> Result<String> {
        Ok(format!(
            "{:#}",
            guides::run(self.lab, commands).await.err().with_context(|| format!("{commands} succeeds"))?
        ))
    }

    pub(super) async fn forecast(&self, flags: &str) -> Result<Value> {
        Ok(serde_json::from_str(
            &self.run(&format!("kubectl gpu-driver migrate {flags} --output json || true")).await?,
        )?)
    }

    /// Waits until the operator at work has no node and no DaemonSet left to change.
    pub(super) async fn settles(&self) -> Result<()> {
        let is_settled = || async {
            for node in self.lab.worker_nodes().await? {
                let state = &node["metadata"]["labels"][keys::UPGRADE_STATE];
                ensure!(
                    state.is_null() || state == "upgrade-done",
                    "{} is {state}",
                    node["metadata"]["name"]
                );
            }
            for set in self.lab.list("DaemonSet", "").await? {
                let status = &set["status"];
                let is_observed = status["observedGeneration"] == set["metadata"]["generation"];
                ensure!(
                    is_observed && status["numberReady"] == status["desiredNumberScheduled"],
                    "{}: {status}",
                    set["metadata"]["name"]
                );
            }
            Ok(())
        };
        self.lab.eventually("the fleet has settled", is_settled).await
    }

    /// The names of the pods on GPU nodes that are ready: jobs and drivers, and with `all` the components too.
    pub(super) async fn pods(&self, all: bool) -> Result<BTreeSet<String>> {
        let list: Value = serde_json::from_str(
            &self.lab.kubectl(&["get", "pods", "--all-namespaces", "--output=json"]).await?,
        )?;
        let counts = |pod: &&Value| {
            let meta = &pod["metadata"];
            let is_component = all && meta["ownerReferences"][0]["kind"] == "DaemonSet";
            let is_driver = meta["labels"][keys::COMPONENT] == keys::DRIVER_COMPONENT;
            (is_component || is_driver || meta["namespace"] == "default")
                && is_ready(pod)
                && meta["deletionTimestamp"].is_null()
        };
        let name = |pod: &Value| format!("{} {}", pod["metadata"]["name"], pod["metadata"]["uid"]);
        Ok(items(&list["items"]).iter().filter(counts).map(name).collect())
    }

    pub(super) async fn keeps(&self, pods: &BTreeSet<String>) -> Result<()> {
        let are_there = || async {
            let gone: Vec<_> = pods.difference(&self.pods(true).await?).cloned().collect();
            verify!(gone.is_empty(), "these have gone: {gone:?}")
        };
        self.lab.consistently(QUIET, "no pod is replaced", are_there).await
    }

    /// Under the name of NVIDIA's former release, as the guide advises.
    pub(super) async fn install_discovery(&self) -> Result<()> {
        let commands = guides::commands("migrating.md", "3.")?;
        self.run(&commands.replace("$NFD_CHART", "$NVIDIA_CHART/charts/node-feature-discovery")).await?;
        let workers = "daemonset/gpu-operator-node-feature-discovery-worker";
        self.lab
            .kubectl(&["rollout", "status", workers, "--namespace=gpu-operator", "--timeout=90s"])
            .await
            .map(drop)
    }

    /// The README's commands.
    pub(super) async fn upgrades_with_helm(&self, version: &str) -> Result<()> {
        let operator = self.lab.live_pods(OPERATOR).await?.remove(0);
        let upgrade = format!("{UPGRADE_OURS} --reuse-values --set driver.version={version}");
        let said = self.run(&format!("{upgrade}\nkubectl gpu-driver status --watch --timeout 2m")).await?;
        for node in &self.nodes.nodes {
            ensure!(image(&self.lab.driver_pod(node).await?).contains(version), "{said}");
        }
        let after = self.lab.live_pods(OPERATOR).await?.remove(0);
        verify!(after["metadata"]["uid"] == operator["metadata"]["uid"], "the operator's pod was replaced")
    }
}

/// Kyverno's, which kubectl takes `clusterpolicy` to mean.
fn other_cluster_policy_crd() -> Value {
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let names = json!({"kind": "ClusterPolicy", "plural": "clusterpolicies", "singular": "clusterpolicy"});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "clusterpolicies.kyverno.io"},
        "spec": {"group": "kyverno.io", "scope": "Cluster", "names": names, "versions": [version]},
    })
}
