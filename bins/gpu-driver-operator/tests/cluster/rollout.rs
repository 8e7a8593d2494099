//! Installs and upgrades that go well.

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, OperatorOptions, Pods, condition};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_rollout_keeps_to_its_budget_and_leaves_other_peoples_cordons() -> Result<()> {
    let values =
        json!({"driver": {"version": OLD, "upgradePolicy": {"maxParallelUpgrades": 2, "maxUnavailable": 4}}});
    let cluster = Cluster::on(Lab::start().await?, drivers_only(values)).await?;
    let specs = [NodeSpec::new("a").times(5), NodeSpec::new("b").os("rhel", "9.6").times(3)].concat();
    let fleet = Group::of(&cluster, "NVIDIADriver", "default", &cluster.add_nodes(specs).await?);
    cluster.add_validator().await?;
    fleet.runs(OLD).await?;
    assert!(image(&cluster.driver_pod("b-0").await?).ends_with("driver:580.65.06-rhel9"));
    cluster.run_jobs_on(&fleet.nodes).await?;
    cluster.set_cordoned("a-3", true).await?;

    let monitor = cluster.monitor().await?;
    let held = cluster.hold_unready(Pods::drivers().image(NEW));
    fleet.upgrade().await?;
    fleet.in_state(7, "upgrade-required").await?;
    cluster.set_cordoned("b-2", true).await?;
    let counts = json!({"desired": 8, "ready": 6, "updated": 2, "upgrading": 2, "waiting": 6, "failed": 0});
    let resource = fleet.status("counts its nodes", |resource| resource["status"]["nodes"] == counts).await?;
    assert_eq!(
        (text(&resource["status"]["state"]), text(&condition(&resource, "Progressing")["status"])),
        ("notReady", "True")
    );
    assert_eq!(cluster.operator.metric("gpu_operator_nodes_upgrades_in_progress").await?, 2.0);
    assert_eq!(
        cluster.operator.metric(r#"gpu_driver_nodes{driver="default",state="upgrade-required"}"#).await?,
        6.0
    );
    assert_eq!(
        cluster.operator.metric(r#"gpu_driver_nodes_waiting{driver="default",reason="Restarting"}"#).await?,
        2.0
    );
    let table = cluster.kubectl(&["get", "nvd"]).await?;
    assert!(
        table.split_whitespace().collect::<Vec<_>>().ends_with(&["8", "6", "2", "2", "6", "0"]),
        "{table}"
    );

    // Were `ready` to flash at any point, this would return with nodes still to go.
    cluster.release(held);
    cluster.kubectl(&["wait", "--for=condition=Ready", "nvd/default", "--timeout=90s"]).await?;
    assert!(cluster.driver_pods().await?.iter().all(|pod| image(pod).contains(NEW)));

    let history = monitor.sync().await?;
    assert_safe(&monitor).await?;
    assert_eq!(
        (history.peak_in_progress, history.peak_unavailable, history.driver_deletions.len()),
        (2, 4, 8)
    );
    assert!(
        history.driver_deletions.iter().all(|deletion| deletion.cordoned && deletion.gpu_pods.is_empty())
    );
    for (index, name) in fleet.nodes.iter().enumerate() {
        let administrators = ["a-3", "b-2"].contains(&name.as_str());
        assert_eq!(
            upgrade_traces(&fleet.in_state(index, "upgrade-done").await?),
            Vec::from_iter(administrators.then_some("a cordon"))
        );
        assert_eq!(history.ever_uncordoned.contains(name), !administrators);
    }
    assert_eq!(
        cluster.operator.metric(r#"gpu_driver_node_out_of_service_seconds_count{driver="default"}"#).await?,
        8.0
    );
    let count_events = || async {
        let events = cluster.list("Event", "").await?;
        verify!(events.iter().filter(|event| event["reason"] == "GPUDriverUpgrade").count() == 16)
    };
    cluster.eventually("each node has an Event for its start and its end", count_events).await?;

    // Right after an edit, the old `Ready` must not satisfy the wait.
    cluster.set_cordoned("a-3", false).await?;
    fleet.set(json!({"version": OLD})).await?;
    cluster.kubectl(&["wait", "--for=condition=Ready", "nvd/default", "--timeout=90s"]).await?;
    assert!(cluster.driver_pods().await?.iter().all(|pod| image(pod).contains(OLD)));
    Ok(())
}

#[tokio::test]
async fn a_fleet_of_several_pages_is_upgraded_with_shared_fences() -> Result<()> {
    const NODES: usize = 45;
    let Cluster { lab, operator } =
        Cluster::on(Lab::builder().without_manager().start().await?, no_default_driver()).await?;
    let policy = json!({"upgradePolicy": {"maxParallelUpgrades": 0, "maxUnavailable": "100%"}});
    let fleet = Group::new(&lab, "many", NODES, policy).await?;
    operator.terminate().await;
    lab.run_jobs_on(&fleet.nodes).await?;
    let monitor = lab.monitor().await?;
    fleet.upgrade().await?;

    // This operator knows of the nodes and the jobs only from its lists.
    let _operator = lab.start_operator(BINARY, OperatorOptions::default()).await?;
    assert_eq!(fleet.runs(NEW).await?["status"]["nodes"]["updated"], NODES);
    assert_safe(&monitor).await?;
    let requests = lab.operator_requests()?;
    assert!(requests.iter().any(|request| request.resource == "nodes" && request.uri.contains("continue=")));
    let for_pods = || requests.iter().filter(|request| request.resource == "pods");
    assert!(for_pods().filter(|request| request.uri.contains("spec.nodeName")).count() < NODES / 2);
    assert_eq!(for_pods().filter(|request| request.verb == "patch").count(), 0);
    Ok(())
}

#[tokio::test]
async fn a_settled_cluster_gets_no_requests() -> Result<()> {
    let cluster = Cluster::start().await?;
    let group = Group::new(&cluster, "quiet", 3, json!({})).await?;
    let requests = || {
        anyhow::Ok(
            cluster
                .operator_requests()?
                .into_iter()
                .filter(|request| !request.is_background())
                .collect::<Vec<_>>(),
        )
    };
    let before = cluster
        .eventually("the last writes are done", || async {
            let count = requests()?.len();
            cluster
                .consistently(QUIET * 3 / 2, "nothing is sent", || async {
                    verify!(requests()?.len() == count)
                })
                .await?;
            Ok(count)
        })
        .await?;

    for (round, node) in group.nodes.iter().cycle().take(9).enumerate() {
        cluster.label_node(node, json!({"example.com/unrelated": round.to_string()})).await?;
        cluster.heartbeat(node).await?;
    }
    cluster.run_jobs_on(&group.nodes).await?;
    cluster.add_node(NodeSpec::new("cpu").gpus(0)).await?;
    cluster
        .consistently(QUIET * 2, "nothing is sent", || async {
            verify!(requests()?.len() == before, "{:?}", &requests()?[before..])
        })
        .await?;

    // A restart finds nothing to do either.
    assert!(cluster.operator.terminate().await.success());
    let operator = cluster.start_operator(BINARY, Default::default()).await?;
    cluster
        .eventually("it has decided", || async {
            verify!(operator.metric("gpu_operator_gpu_nodes_total").await? == 3.0)
        })
        .await?;
    let no_writes = || async {
        verify!(
            !requests()?[before..].iter().any(|request| request.is_write()),
            "{:?}",
            &requests()?[before..]
        )
    };
    cluster.consistently(QUIET, "nothing is written", no_writes).await
}

#[tokio::test]
async fn each_step_and_marker_does_its_job() -> Result<()> {
    let cluster = Cluster::start().await?;
    let monitor = cluster.monitor().await?;
    tokio::try_join!(
        jobs_are_awaited(&cluster),
        the_wait_for_jobs_ends_at_its_deadline(&cluster),
        every_kind_of_gpu_pod_is_evicted_and_no_other(&cluster),
        a_pod_only_change_may_spare_jobs(&cluster),
        skip_and_request(&cluster),
        a_busy_driver_gets_a_slot(&cluster),
    )?;
    // The monitor takes any claim for a GPU, and the last scenario deletes a driver pod by hand.
    let history = monitor.sync().await?;
    let mut pods: Vec<_> =
        history.drivers_replaced_under_jobs().into_iter().flat_map(|deletion| &deletion.gpu_pods).collect();
    pods.sort();
    let expected: &[&str] = if cluster.has_dra() { &["claims-nic", "job-busy-0"] } else { &["job-busy-0"] };
    assert_eq!(pods, expected);
    Ok(())
}

async fn jobs_are_awaited(lab: &Lab) -> Result<()> {
    let group = Group::new(
        lab,
        "await",
        1,
        json!({"upgradePolicy": {"waitForCompletion": {"podSelector": "phase in (train, tune)"}}}),
    )
    .await?;
    let job = lab.run_job(GpuJob::on("await-0").label("phase", "train")).await?;
    group.upgrade().await?;
    group.blocked(0, "WaitingForJobs", &job).await?;
    group.in_state(0, "wait-for-jobs-required").await?;
    ensure!(is_running(lab, &job).await?);
    lab.finish_job(&job).await?;
    group.runs(NEW).await?;
    ensure!(lab.find("Pod", &job).await?.is_some(), "a finished pod was evicted, and its log with it");
    Ok(())
}

async fn the_wait_for_jobs_ends_at_its_deadline(lab: &Lab) -> Result<()> {
    let policy = json!({"waitForCompletion": {"podSelector": "phase", "timeoutSeconds": 2}});
    let group = Group::new(lab, "deadline", 1, json!({"upgradePolicy": policy})).await?;
    let job = lab.run_job(GpuJob::on("deadline-0").label("phase", "train")).await?;
    group.upgrade().await?;
    group.runs(NEW).await?;
    verify!(!is_running(lab, &job).await?)
}

async fn every_kind_of_gpu_pod_is_evicted_and_no_other(lab: &Lab) -> Result<()> {
    let group =
        Group::new(lab, "kinds", 1, json!({"upgradePolicy": {"podDeletion": {"podSelector": "uses=gpu"}}}))
            .await?;
    let job = |name: &str| GpuJob::on("kinds-0").named(name);
    // Each pod, and whether it stays.
    let mut jobs = vec![
        (job("init").init_only_gpu(), false),
        (job("undeclared").without_gpu().label("uses", "gpu"), false),
        (job("cpu").without_gpu(), true),
    ];
    let claims = [("claims-gpu", "gpu.nvidia.com", false), ("claims-nic", "nic.example.com", true)];
    for (name, driver, stays) in claims.into_iter().filter(|_| lab.has_dra()) {
        let spec =
            json!({"devices": {"requests": [{"name": "device", "exactly": {"deviceClassName": driver}}]}});
        lab.create(json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name, "namespace": "default"}, "spec": spec})).await?;
        let results =
            json!([{"request": "device", "driver": driver, "pool": "kinds-0", "device": "device-0"}]);
        lab.patch_status(
            "ResourceClaim",
            &format!("default/{name}"),
            json!({"allocation": {"devices": {"results": results}}}),
        )
        .await?;
        let uses = json!([{"name": "device", "resourceClaimName": name}]);
        jobs.push((job(name).without_gpu().spec_field("resourceClaims", uses), stays));
    }
    let mut pods = Vec::new();
    for (job, stays) in jobs {
        pods.push((lab.run_job(job).await?, stays));
    }
    group.upgrade().await?;
    group.runs(NEW).await?;
    for (pod, stays) in pods {
        ensure!(is_running(lab, &pod).await? == stays, "{pod}");
    }
    Ok(())
}

async fn a_pod_only_change_may_spare_jobs(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "restart", 1, json!({"upgradePolicy": {"drainOnRestart": false}})).await?;
    let (job, before) = (lab.run_job(GpuJob::on("restart-0")).await?, group.pod_uids().await?);
    group.set(json!({"resources": {"requests": {"cpu": "0.1"}}})).await?;
    group.runs(OLD).await?;
    verify!(group.pod_uids().await? != before && is_running(lab, &job).await?)
}

async fn skip_and_request(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "marked", 2, json!({})).await?;
    lab.label_node("marked-0", json!({keys::UPGRADE_SKIP: "true"})).await?;
    group.upgrade().await?;
    Group { nodes: vec!["marked-1".into()], ..group.clone() }.pods_run(NEW).await?;
    group.blocked(0, "Skipped", "skip label").await?;
    lab.label_node("marked-0", json!({keys::UPGRADE_SKIP: null})).await?;
    group.runs(NEW).await?;

    let (jobs, before) = (lab.run_jobs_on(&group.nodes).await?, group.pod_uids().await?);
    lab.annotate_node("marked-0", json!({keys::UPGRADE_REQUESTED: "true"})).await?;
    lab.label_node("marked-1", json!({keys::UPGRADE_STATE: "upgrade-required"})).await?;
    for (node, job) in jobs.iter().enumerate() {
        ensure!(group.in_state(node, "upgrade-done").await.is_ok());
        lab.eventually("the job is evicted", || async { verify!(!is_running(lab, job).await?) }).await?;
    }
    group.released().await?;
    ensure!(group.node(0).await?["metadata"]["annotations"][keys::UPGRADE_REQUESTED].is_null());
    verify!(group.pod_uids().await? == before, "a current pod was restarted")
}

/// A pod that is replaced outside the state machine asks for its slot through the safe-load annotation.
async fn a_busy_driver_gets_a_slot(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "busy", 2, json!({})).await?;
    let job = lab.run_job(GpuJob::on("busy-0")).await?;
    // Until the other node has proven the new driver, a deleted pod would come back with the old one.
    lab.label_node("busy-0", json!({keys::UPGRADE_SKIP: "true"})).await?;
    group.upgrade().await?;
    Group { nodes: vec!["busy-1".into()], ..group.clone() }.pods_run(NEW).await?;
    let pool = group.node(0).await?["metadata"]["labels"][keys::POOL].take();
    lab.eventually("the trial has ended", || async {
        let daemon_set = lab.get("DaemonSet", text(&pool)).await?;
        let is_observed = daemon_set["status"]["observedGeneration"] == daemon_set["metadata"]["generation"];
        verify!(
            is_observed && daemon_set["spec"]["template"]["metadata"]["annotations"][keys::TRIAL].is_null()
        )
    })
    .await?;
    group.set(json!({"upgradePolicy": {"maxUnavailable": 0}})).await?;
    group.status("has the new budget", |_| true).await?;
    lab.label_node("busy-0", json!({keys::UPGRADE_SKIP: null})).await?;
    group.blocked(0, "TooManyUnavailable", "").await?;
    lab.delete("Pod", text(&lab.driver_pod("busy-0").await?["metadata"]["name"])).await?;
    group
        .node_where(0, "asks for a slot", |node| node["metadata"]["annotations"][keys::SAFE_LOAD].is_string())
        .await?;
    ensure!(is_running(lab, &job).await?);
    group.set(json!({"upgradePolicy": {"maxUnavailable": 1}})).await?;
    group.runs(NEW).await?;
    ensure!(!is_running(lab, &job).await?);
    group.released().await
}
