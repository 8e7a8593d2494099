//! Sick GPUs, reboots, MIG layouts and machines, as a user meets them under the chart's defaults.

use anyhow::{Result, ensure};
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_lab::{GpuJob, NodeSpec, Pods, Xid, condition};
use serde_json::{Value, json};

use crate::fixture::{Fixture, HALTED, text};

impl Fixture {
    async fn says_soon(&self, args: &[&str], phrases: &[&str]) -> Result<()> {
        self.eventually(&format!("{args:?} says so"), || async { self.plugin(args).await?.says(0, phrases) })
            .await
    }

    /// Waits until the node is back from the maintenance whose record has `task` in it.
    async fn has_had(&self, node: &str, task: &str) -> Result<Value> {
        self.node_becomes(node, &format!("is back from {task}"), |node| {
            let log: Value =
                text(&node["metadata"]["annotations"][keys::MAINTENANCE_LOG]).parse().unwrap_or_default();
            log[0]["tasks"].to_string().contains(task)
                && log[0]["outcome"] == "Done"
                && node["spec"]["unschedulable"] != true
        })
        .await
    }

    async fn runs(&self, pod: &str) -> Result<bool> {
        Ok(self.find("Pod", pod).await?.is_some_and(|pod| gpu_driver_lab::is_ready(&pod)))
    }
}

#[tokio::test]
async fn nodes_are_looked_after_between_upgrades() -> Result<()> {
    let off = json!({"enabled": false});
    let values = json!({"deployComponents": true, "sandboxWorkloads": {"enabled": true}, "gfd": off, "dcgmExporter": off});
    let lab = Fixture::with_values(values).await?;
    lab.set_stop_delay(std::time::Duration::ZERO);
    let nodes =
        lab.add_nodes(NodeSpec::new("gpu").needs_plugin().label(keys::MIG_CAPABLE, "true").times(2)).await?;
    lab.says_soon(&["status"], &["default: ready", "gpus 2/2 (16 allocatable)\n"]).await?;
    let monitor = lab.monitor().await?;

    a_sick_gpu_is_reported_and_repaired_on_request(&lab).await?;
    reboots_take_turns_with_kured(&lab, &nodes).await?;
    a_failed_layout_stops_the_rest(&lab, &nodes).await?;
    a_machine_is_waited_for(&lab).await?;

    let history = monitor.sync().await?;
    ensure!(history.peak_cordoned == 1 && history.drivers_restarted_under_jobs().is_empty(), "{history:?}");
    let all =
        ["repair by GPU reset", "Done; for GPU 0", "reboot", "MIG layout all-1g.10gb", "switch to container"];
    lab.plugin(&["history"]).await?.says(0, &all)
}

async fn a_sick_gpu_is_reported_and_repaired_on_request(lab: &Fixture) -> Result<()> {
    let job = lab.run_job(GpuJob::on("gpu-0")).await?;
    lab.set_xid("gpu-0", Some(Xid::OF_APPLICATION));
    lab.node_becomes("gpu-0", "lacks a GPU", |node| node["status"]["allocatable"]["nvidia.com/gpu"] == "7")
        .await?;
    lab.plugin(&["repair", "gpu-0"]).await?.says(0, &["queued for a repair"])?;
    lab.has_had("gpu-0", "RestartPlugin").await?;
    ensure!(lab.runs(&job).await? && lab.allocatable_gpus("gpu-0").await? == 8);

    lab.set_xid("gpu-0", Some(Xid::DOUBLE_BIT));
    let cause = "GPU 0 (GPU-5d1a7e0c): XID 48; reset the GPU";
    lab.says_soon(&["status"], &["SICK NODE", cause]).await?;
    lab.plugin(&["explain", "gpu-0"]).await?.says(0, &[cause, "kubectl gpu-driver repair gpu-0"])?;
    let has_event = || async {
        let events =
            lab.kubectl(&["get", "events", "-n", "default", "--field-selector=reason=GPUUnhealthy"]).await?;
        ensure!(events.contains(cause), "{events}");
        Ok(())
    };
    lab.eventually("there is an Event", has_event).await?;
    let plan = lab.plugin(&["repair", "gpu-0", "--dry-run"]).await?;
    plan.says(0, &["drained, repair by GPU reset", &format!("evicts {job}")])?;
    ensure!(lab.runs(&job).await?);

    lab.plugin(&["repair", "gpu-0"]).await?.says(0, &[])?;
    lab.has_had("gpu-0", "Reset").await?;
    lab.node_becomes("gpu-0", "is well", |node| condition(node, keys::GPU_UNHEALTHY).is_null()).await?;
    ensure!(!lab.runs(&job).await? && lab.allocatable_gpus("gpu-0").await? == 8);
    Ok(())
}

async fn reboots_take_turns_with_kured(lab: &Fixture, nodes: &[String]) -> Result<()> {
    const KURED: &str = "kube-system/kured";
    let labels = json!({"name": "kured"});
    let pod = json!({"nodeSelector": labels, "containers": [{"name": "kured", "image": "registry.example/kured:1.23"}]});
    let held = json!({"nodeID": "cpu-7", "created": jiff::Timestamp::now(), "TTL": 0}).to_string();
    lab.create(json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet",
        "metadata": {"name": "kured", "namespace": "kube-system", "annotations": {keys::KURED_LOCK: held}},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    }))
    .await?;
    let lock = async || {
        anyhow::Ok(lab.get("DaemonSet", KURED).await?["metadata"]["annotations"][keys::KURED_LOCK].take())
    };

    lab.plugin(&["reboot", "gpu-0", "control-plane"])
        .await?
        .says(1, &["does not look after node control-plane"])?;
    lab.plugin(&["reboot", "-l", "a in ("]).await?.says(1, &["cannot be read"])?;
    lab.run_job(GpuJob::on("gpu-1").named("web").without_gpu()).await?;
    let all = ["reboot", "-l", "kubernetes.io/os=linux"];
    lab.plugin(&[&all[..], &["--dry-run"]].concat())
        .await?
        .says(0, &["evicts default/web", "2 nodes drained"])?;
    lab.plugin(&all).await?.says(0, &["gpu-0, gpu-1: queued for a reboot"])?;
    lab.says_soon(&["status"], &["WaitingForOtherTool", "kured is rebooting node cpu-7"]).await?;

    let by_hand = json!({keys::KURED_LOCK: r#"{"nodeid":"manual"}"#});
    lab.patch("DaemonSet", KURED, json!({"metadata": {"annotations": by_hand}})).await?;
    lab.says_soon(&["status"], &["reboots are stopped by hand"]).await?;

    let slow = lab.hold_unready(Pods::all().named("gpu-driver-reboot"));
    lab.patch("DaemonSet", KURED, json!({"metadata": {"annotations": {keys::KURED_LOCK: null}}})).await?;
    lab.says_soon(&["status"], &["Rebooting"]).await?;
    ensure!(text(&lock().await?).contains("nvidia.com/gpu-driver-operator"));
    lab.release(slow);
    for node in nodes {
        lab.has_had(node, "reboot").await?;
    }
    let is_free = || async { lock().await?.as_null().ok_or_else(|| anyhow::anyhow!("it is held")) };
    lab.eventually("kured has its lock back", is_free).await?;
    lab.delete("DaemonSet", KURED).await
}

/// With the maintenance-operator's consent, which this test gives in its place.
async fn a_failed_layout_stops_the_rest(lab: &Fixture, nodes: &[String]) -> Result<()> {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    lab.apply_crds(vec![json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "nodemaintenances.maintenance.nvidia.com"},
        "spec": {
            "group": "maintenance.nvidia.com", "scope": "Namespaced",
            "names": {"kind": "NodeMaintenance", "plural": "nodemaintenances"},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}],
        },
    })])
    .await?;
    let jobs = lab.run_jobs_on(nodes).await?;
    let relabel = ["label", "nodes", "gpu-0", "gpu-1", "--overwrite", "nvidia.com/mig.config=all-3g.40gb"];
    let manifest = lab.kubectl(&[&relabel[..], &["--dry-run=client", "-o", "json"]].concat()).await?;
    lab.plan(&manifest, &[])
        .await?
        .says(0, &["drained, MIG layout all-3g.40gb", "2 pods evicted, 2 waves"])?;

    let share = async |on: bool| {
        let policy = json!({"shareBudget": {"nodeMaintenance": on}});
        lab.patch("NVIDIADriver", "default", json!({"spec": {"upgradePolicy": policy}})).await?;
        lab.says_soon(&["status", "-o", "json"], &["\"observed\": true"]).await
    };
    share(true).await?;
    lab.plugin(&["status", "--watch"]).await?.says(0, &[])?;
    lab.fail_layout("all-3g.40gb");
    lab.kubectl(&relabel).await?;
    let request = "default/nvidia-operator-gpu-0";
    lab.eventually("it has asked", || lab.get("NodeMaintenance", request)).await?;
    ensure!(lab.runs(&jobs[0]).await?);
    lab.patch(
        "NodeMaintenance",
        request,
        json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}),
    )
    .await?;

    lab.plugin(&["status", "--watch"])
        .await?
        .says(HALTED, &["MaintenanceHalted", "cannot apply layout all-3g.40gb"])?;
    let failed = lab.get("Node", "gpu-0").await?;
    ensure!(!failed["metadata"]["labels"].to_string().contains(deploy::ANY_PAUSE), "{}", failed["metadata"]);
    ensure!(lab.runs(&jobs[1]).await?);

    share(false).await?;
    lab.kubectl(&["label", "nodes", "gpu-0", "gpu-1", "--overwrite", "nvidia.com/mig.config=all-1g.10gb"])
        .await?;
    for node in nodes {
        lab.has_had(node, "all-1g.10gb").await?;
    }
    let is_withdrawn = || async {
        ensure!(lab.list("NodeMaintenance", "").await?.is_empty());
        Ok(())
    };
    lab.eventually("the request is withdrawn", is_withdrawn).await?;
    lab.says_soon(&["status"], &["(112 allocatable)"]).await
}

async fn a_machine_is_waited_for(lab: &Fixture) -> Result<()> {
    lab.label_node("gpu-1", json!({keys::WORKLOAD: "vm-passthrough"})).await?;
    lab.has_had("gpu-1", "vm-passthrough").await?;
    ensure!(lab.driver_pod("gpu-1").await.is_err());
    let container =
        json!({"name": "compute", "image": "vm", "resources": {"limits": {"nvidia.com/GA102GL_A10": 1}}});
    let machine = lab
        .run_job(GpuJob::on("gpu-1").named("machine").spec_field("containers", json!([container])))
        .await?;

    lab.label_node("gpu-1", json!({keys::WORKLOAD: "container"})).await?;
    lab.says_soon(&["status"], &["WaitingForIdle", "a virtual machine is evicted only under"]).await?;
    ensure!(lab.runs(&machine).await? && lab.driver_pod("gpu-1").await.is_err());
    lab.finish_job(&machine).await?;
    lab.has_had("gpu-1", "container").await.map(drop)
}
