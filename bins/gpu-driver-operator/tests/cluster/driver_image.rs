//! What NVIDIA's driver image makes necessary, and the resources that people bring with them.

use anyhow::{Result, ensure};
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, Pods};
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn no_driver_pod_restarts_under_a_job() -> Result<()> {
    let cluster = Cluster::start().await?;
    let monitor = cluster.monitor().await?;
    tokio::try_join!(
        a_pod_only_change_drains(&cluster, "default", json!({})),
        a_pod_only_change_drains(
            &cluster,
            "precompiled",
            json!({"usePrecompiled": true, "upgradePolicy": {"drainOnRestart": false}})
        ),
        new_contents_wait_for_the_job(&cluster),
        a_vgpu_manager_is_ready_with_its_modules(&cluster),
        a_host_driver_lifts_the_startup_taint(&cluster),
        no_terms_select_no_node(&cluster),
    )?;
    let restarted = monitor.sync().await?;
    verify!(
        restarted.drivers_restarted_under_jobs().is_empty(),
        "{:?}",
        restarted.drivers_restarted_under_jobs()
    )
}

async fn a_pod_only_change_drains(lab: &Lab, name: &str, spec: Value) -> Result<()> {
    let group = Group::new(lab, name, 1, spec).await?;
    let (job, before) = (lab.run_job(GpuJob::on(&group.nodes[0])).await?, group.pod_uids().await?);
    group.set(json!({"resources": {"requests": {"cpu": "0.1"}}})).await?;
    group.runs(OLD).await?;
    verify!(group.pod_uids().await? != before && !is_running(lab, &job).await?)
}

async fn new_contents_wait_for_the_job(lab: &Lab) -> Result<()> {
    let files =
        |data| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "mirror"}, "data": data});
    lab.apply(files(json!({"a.repo": "1"}))).await?;
    let nodes =
        lab.add_nodes(NodeSpec::new("amazon").os("amzn", "2023").label("group", "amazon").times(2)).await?;
    lab.create(driver(
        "amazon",
        json!({"nodeSelector": {"group": "amazon"}, "repoConfig": {"name": "mirror"}}),
    ))
    .await?;
    let group = Group::of(lab, "NVIDIADriver", "amazon", &nodes);
    group.runs(OLD).await?;
    let job = lab.run_job(GpuJob::on(&nodes[0])).await?;

    for data in [json!({"a.repo": "2"}), json!({"a.repo": "2", "b.repo": "1"})] {
        let before = group.pod_uids().await?;
        lab.apply(files(data)).await?;
        let idle_node_follows = || async {
            verify!(group.pod_uids().await?.get(&nodes[1]).is_some_and(|uid| *uid != before[&nodes[1]]))
        };
        lab.eventually("the idle node has a new pod", idle_node_follows).await?;
        group.in_state(1, "upgrade-done").await?;
        group.blocked(0, "WaitingForIdle", "ConfigMap or Secret").await?;
        ensure!(is_running(lab, &job).await? && group.pod_uids().await?[&nodes[0]] == before[&nodes[0]]);
    }
    lab.finish_job(&job).await?;
    group.ready().await?;
    verify!(lab.driver_pod(&nodes[0]).await?.to_string().contains("/etc/yum.repos.d/b.repo"))
}

async fn a_vgpu_manager_is_ready_with_its_modules(lab: &Lab) -> Result<()> {
    let loading = lab.hold_loading(Pods::all().on("host"));
    let node = NodeSpec::new("host").label("group", "host").label(deploy::VGPU_MANAGER, "true");
    let policy = json!({"sandboxWorkloads": {"enabled": true}});
    lab.patch("ClusterPolicy", "cluster-policy", json!({"spec": policy})).await?;
    let group = Group::of(
        lab,
        "NVIDIADriver",
        "host",
        &lab.add_nodes([node.label(keys::WORKLOAD, "vm-vgpu")]).await?,
    );
    lab.create(driver("host", json!({"nodeSelector": {"group": "host"}, "driverType": "vgpu-host-manager"})))
        .await?;
    let has_started = || async {
        let pod = lab.driver_pod("host").await?;
        verify!(pod["status"]["containerStatuses"][0]["state"]["running"].is_object(), "{}", pod["status"])
    };
    lab.eventually("the vGPU manager has started", has_started).await?;
    ensure!(!gpu_driver_lab::is_ready(&lab.driver_pod("host").await?));
    group.blocked(0, "DriverNotReady", "").await?;
    lab.release(loading);
    group.runs(OLD).await.map(drop)
}

async fn a_host_driver_lifts_the_startup_taint(lab: &Lab) -> Result<()> {
    const TAINT: &str = "example.com/no-driver-yet";
    let node = NodeSpec::new("own").label("group", "own").label(deploy::DRIVER, deploy::PRE_INSTALLED);
    let group =
        Group::of(lab, "NVIDIADriver", "own", &lab.add_nodes([node.taint(TAINT, "NoSchedule")]).await?);
    lab.create(driver("own", json!({"nodeSelector": {"group": "own"}, "startupTaint": TAINT}))).await?;
    group.node_where(0, "loses its taint", |node| !node["spec"].to_string().contains(TAINT)).await.map(drop)
}

async fn no_terms_select_no_node(lab: &Lab) -> Result<()> {
    let affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": []}});
    let group = Group::create(lab, "nowhere", 1, json!({"nodeAffinity": affinity})).await?;
    let resource = group.status("has been seen", |_| true).await?;
    verify!(
        resource["status"]["nodes"]["desired"] == 0 && group.daemon_sets().await?.is_empty(),
        "{resource}"
    )
}

#[tokio::test]
async fn a_cluster_policy_supplies_what_people_leave_out() -> Result<()> {
    let values = |version| merged(no_resources(), json!({"driver": {"version": version}}));
    let cluster = Cluster::on(Lab::start().await?, values(OLD)).await?;
    let nodes = cluster.add_nodes([NodeSpec::new("gpu")]).await?;
    cluster
        .create(cluster_policy(json!({"driver": {"enabled": true}, "gdrcopy": {"enabled": true}})))
        .await?;
    let policy = Group::of(&cluster, "ClusterPolicy", "cluster-policy", &nodes);
    policy.runs(&format!("nvcr.io/nvidia/driver:{OLD}-")).await?;

    // The value cannot change it from now on. A chart with another default leaves it as it is, and status says so.
    let uids = policy.pod_uids().await?;
    let refusal = format!("{:#}", cluster.upgrade_chart(values(NEW)).await.unwrap_err());
    assert!(refusal.contains("would have no effect: driver.version"), "{refusal}");
    cluster.upgrade_chart(no_resources()).await?;
    let has_stopped = || async { verify!(cluster.operator.exit_status().is_some()) };
    cluster.eventually("the old operator has stopped", has_stopped).await?;
    cluster.start_operator(BINARY, Default::default()).await?;
    let is_told =
        |it: &Value| it["status"]["state"] == "ready" && it["status"]["notActedOn"].to_string().contains(NEW);
    policy.status("keeps its image", is_told).await?;
    assert_eq!(policy.pod_uids().await?, uids);

    // An NVIDIADriver that says nothing of upgrades follows the ClusterPolicy, also when that changes.
    cluster.create(driver("research", json!({}))).await?;
    let delegating =
        |auto: bool| json!({"driver": {"useNvidiaDriverCRD": true, "upgradePolicy": {"autoUpgrade": auto}}});
    policy.set(delegating(false)).await?;
    let research = Group::of(&cluster, "NVIDIADriver", "research", &nodes);
    research.runs("registry.example/nvidia/driver").await?;
    let job = cluster.run_job(GpuJob::on("gpu")).await?;
    research.upgrade().await?;
    research.blocked(0, "AutoUpgradeOff", "").await?;
    assert!(is_running(&cluster, &job).await?);
    policy.set(delegating(true)).await?;
    research.runs(NEW).await.map(drop)
}
