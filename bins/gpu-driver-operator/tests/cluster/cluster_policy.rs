//! A ClusterPolicy's own driver.

use anyhow::Result;
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, condition};
use serde_json::{Value, json};

use crate::support::*;

fn own_driver(more: Value) -> Value {
    let policy = json!({"autoUpgrade": true, "maxParallelUpgrades": 1, "maxUnavailable": "100%"});
    merged(
        json!({"driver": {"repository": "registry.example/nvidia", "image": "policy", "version": OLD, "upgradePolicy": policy}}),
        more,
    )
}

#[tokio::test]
async fn both_kinds_upgrade_side_by_side_each_under_its_own_policy() -> Result<()> {
    let cluster = Cluster::on(Lab::start().await?, no_resources()).await?;
    cluster.create(gpu_cluster(json!({"draDriver": {}, "dcgm": {"enabled": false}}))).await?;
    cluster
        .create(cluster_policy(own_driver(
            json!({"toolkit": {}, "gfd": {"enabled": false}, "psa": {"enabled": true}}),
        )))
        .await?;
    cluster.create(driver("fallback", json!({"default": true, "image": "fallback"}))).await?;
    let own = Group::new(
        &cluster,
        "own",
        2,
        json!({"upgradePolicy": {"maxParallelUpgrades": 2, "maxUnavailable": 2}}),
    )
    .await?;
    let nodes = cluster
        .add_nodes([NodeSpec::new("ubuntu"), NodeSpec::new("rocky").os("rocky", "9.6"), NodeSpec::new("z")])
        .await?;
    let policy = Group::of(&cluster, "ClusterPolicy", "cluster-policy", &nodes);
    let resource = policy.runs("/policy:580").await?;
    assert!(image(&cluster.driver_pod("rocky").await?).ends_with("-rocky9"));
    assert!(text(&resource["status"]["notActedOn"][0]).contains("until you ask: runtimeClasses, toolkit,"));
    let resource = Group::of(&cluster, "GPUCluster", "gpu-cluster", &[]).ready().await?;
    assert!(text(&condition(&resource, "Ready")["message"]).contains("until you ask: draDriver"));
    assert_eq!(
        cluster.get("Namespace", "gpu-operator").await?["metadata"]["labels"]["pod-security.kubernetes.io/enforce"],
        "privileged"
    );
    for (node, present, absent) in [
        (policy.node(0).await?, deploy::DEVICE_PLUGIN, deploy::DRA_DRIVER),
        (own.node(0).await?, deploy::DRA_DRIVER, deploy::DEVICE_PLUGIN),
    ] {
        assert!(
            node["metadata"]["labels"][present] == "true" && node["metadata"]["labels"][absent].is_null()
        );
    }

    cluster.run_jobs_on(&[nodes, own.nodes.clone()].concat()).await?;
    let (monitor, held) =
        (cluster.monitor().await?, cluster.hold_unready(gpu_driver_lab::Pods::drivers().image(NEW)));
    policy.set(json!({"driver": {"version": NEW}})).await?;
    own.upgrade().await?;
    policy
        .status("upgrades one node", |resource| {
            resource["status"]["nodes"]["upgrading"] == 1 && resource["status"]["nodes"]["waiting"] == 2
        })
        .await?;
    policy.reports("notReady", "OperandNotReady", &["states not ready: [state-driver]"]).await?;
    own.status("upgrades two", |resource| resource["status"]["nodes"]["upgrading"] == 2).await?;
    cluster.release(held);
    policy.runs(NEW).await?;
    own.runs(NEW).await?;
    assert_eq!(monitor.sync().await?.peak_unavailable, 3);
    assert_safe(&monitor).await
}

#[tokio::test]
async fn switching_delegation_on_and_off_moves_nodes_within_the_budget() -> Result<()> {
    let cluster = Cluster::on(Lab::start().await?, no_resources()).await?;
    let nodes = cluster.add_nodes(NodeSpec::new("gpu").times(3)).await?;
    cluster.create(cluster_policy(own_driver(json!({})))).await?;
    cluster
        .create(driver("default", json!({"default": true, "upgradePolicy": {"maxUnavailable": "100%"}})))
        .await?;
    let (policy, delegate) = (
        Group::of(&cluster, "ClusterPolicy", "cluster-policy", &nodes),
        Group::of(&cluster, "NVIDIADriver", "default", &nodes),
    );
    policy.runs("/policy:").await?;
    assert_eq!(policy.daemon_sets().await?[0]["metadata"]["name"], "nvidia-driver-daemonset");
    let monitor = cluster.monitor().await?;

    for (delegates, receiver, giver, image) in
        [(true, &delegate, &policy, "/driver:"), (false, &policy, &delegate, "/policy:")]
    {
        cluster.run_jobs_on(&nodes).await?;
        policy.set(json!({"driver": {"useNvidiaDriverCRD": delegates}})).await?;
        receiver.runs(image).await?;
        cluster
            .eventually("the old DaemonSet is gone", || async {
                verify!(giver.daemon_sets().await?.is_empty())
            })
            .await?;
        assert_eq!(policy.node(0).await?["metadata"]["labels"][keys::OWNER].is_string(), delegates);
    }

    // Deleting the policy takes its driver away in the same way.
    cluster.run_jobs_on(&nodes).await?;
    cluster.delete("ClusterPolicy", "cluster-policy").await?;
    cluster
        .eventually("it is gone", || async {
            verify!(cluster.find("ClusterPolicy", "cluster-policy").await?.is_none())
        })
        .await?;
    policy.released().await?;
    let history = monitor.sync().await?;
    assert_eq!((history.peak_unavailable, history.driver_deletions.len()), (1, 9));
    assert_safe(&monitor).await
}

#[tokio::test]
async fn workload_labels_choose_between_the_driver_and_the_vgpu_manager() -> Result<()> {
    let cluster = Cluster::on(Lab::start().await?, no_resources()).await?;
    let manager = json!({"enabled": true, "repository": "registry.example/nvidia", "image": "vgpu-manager", "version": OLD});
    let sandbox = json!({"sandboxWorkloads": {"enabled": true, "defaultWorkload": "vm-passthrough"}, "vgpuManager": manager});
    cluster.create(cluster_policy(own_driver(sandbox))).await?;
    let specs = [("container", "container"), ("vgpu", "vm-vgpu"), ("passthrough", "")]
        .map(|(name, workload)| NodeSpec::new(name).label(keys::WORKLOAD, workload));
    let all = Group::of(&cluster, "ClusterPolicy", "cluster-policy", &cluster.add_nodes(specs).await?);
    let only = |node: usize| Group { nodes: vec![all.nodes[node].clone()], ..all.clone() };
    only(0).runs("/policy:").await?;
    only(1).runs("/vgpu-manager:580").await?;
    all.node_where(2, "is for passthrough", |node| {
        node["metadata"]["labels"][deploy::VFIO_MANAGER] == "true"
    })
    .await?;
    assert!(only(2).pod_uids().await?.is_empty());

    // A virtual machine holds its vGPU under a resource name of its own, and is never evicted.
    let launcher = json!([{"name": "vm", "image": "registry.example/vm", "resources": {"limits": {"nvidia.com/GRID_A100-4C": 1}}}]);
    let vm = cluster.run_job(GpuJob::on("vgpu").spec_field("containers", launcher.clone())).await?;
    all.set(json!({"vgpuManager": {"version": NEW}})).await?;
    all.blocked(1, "WaitingForIdle", &vm).await?;
    cluster.finish_job(&vm).await?;
    only(1).runs("/vgpu-manager:595").await?;

    cluster.label_node("container", json!({keys::WORKLOAD: "vm-vgpu"})).await?;
    only(0).runs("/vgpu-manager:595").await?;

    // The driver that receives a vGPU host knows nothing of virtual machines, and must wait for them too.
    let vm =
        cluster.run_job(GpuJob::on("vgpu").named("second-vm").spec_field("containers", launcher)).await?;
    cluster.label_node("vgpu", json!({keys::WORKLOAD: "container"})).await?;
    all.blocked(1, "WaitingForIdle", &vm).await?;
    only(1).pods_run("/vgpu-manager:595").await?;
    cluster.finish_job(&vm).await?;
    only(1).runs("/policy:").await?;
    all.released().await
}
