//! Deleting and restoring resources, other people's drivers, and what a rollout remembers.

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, OperatorOptions, OwnerReferences, Pods};
use serde_json::{Value, json};

use crate::support::*;

const BAD: &str = "600.0.1";

fn owners(object: &Value) -> Vec<&str> {
    items(&object["metadata"]["ownerReferences"]).iter().map(|owner| text(&owner["kind"])).collect()
}

fn rollout(resource: &Value) -> &Value {
    &resource["status"]["rollout"]
}

/// The DaemonSets that name a resource, whoever owns them, and the companions of an NVIDIADriver.
async fn objects(group: &Group<'_>) -> Result<Vec<Value>> {
    let account = match group.kind {
        "ClusterPolicy" => "nvidia-driver".into(),
        _ => format!("nvidia-gpu-driver-{}-ubuntu24.04", group.name),
    };
    let mut found = group.lab.list("DaemonSet", "").await?;
    found.retain(|set| set["spec"]["template"]["spec"]["serviceAccountName"] == account);
    for kind in ["ServiceAccount", "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"] {
        found.extend(group.lab.find(kind, &account).await?);
    }
    Ok(found)
}

async fn owned_by(group: &Group<'_>, kinds: &[&str]) -> Result<()> {
    let check = || async {
        let all = objects(group).await?;
        ensure!(all.len() == 6, "{} objects", all.len());
        all.iter().try_for_each(|object| verify!(owners(object) == kinds, "{}", object["metadata"]))
    };
    group.lab.eventually(&format!("the objects of {} are owned by {kinds:?}", group.name), check).await
}

async fn is_anchored(group: &Group<'_>) -> Result<()> {
    owned_by(group, &[group.kind, "ClusterRole"]).await
}

async fn delete(group: &Group<'_>, cascade: &str) -> Result<()> {
    let cascade = format!("--cascade={cascade}");
    group.lab.kubectl(&["delete", group.kind, &group.name, &cascade, "--wait=false"]).await.map(drop)
}

async fn is_gone(group: &Group<'_>) -> Result<()> {
    let check = || async { verify!(group.lab.find(group.kind, &group.name).await?.is_none()) };
    group.lab.eventually(&format!("{} is gone", group.name), check).await
}

async fn leaves_nothing(group: &Group<'_>) -> Result<()> {
    is_gone(group).await?;
    let check = || async { verify!(objects(group).await?.is_empty() && group.pod_uids().await?.is_empty()) };
    group.lab.eventually(&format!("the objects of {} are gone", group.name), check).await
}

async fn has_anchors(lab: &Lab, count: usize) -> Result<()> {
    let check = || async {
        for label in [keys::ANCHOR, keys::WITNESS] {
            let found = lab.list("ClusterRole", label).await?.len();
            ensure!(found == count, "{found} with {label}");
        }
        Ok(())
    };
    lab.eventually(&format!("there are {count} anchors"), check).await
}

/// Waits until the DaemonSet's copy of the rollout has `word` in it.
async fn remembers(group: &Group<'_>, word: &str) -> Result<()> {
    let check = || async {
        let memory = objects(group).await?[0]["metadata"]["annotations"][keys::DAEMON_SET_MEMORY].clone();
        verify!(text(&memory).contains(word), "{memory}")
    };
    group.lab.eventually(&format!("{} remembers {word}", group.name), check).await
}

#[tokio::test]
async fn each_way_of_deleting_a_resource_spares_its_jobs() -> Result<()> {
    let cluster = Cluster::on(Lab::start().await?, no_resources()).await?;
    cluster.create(gpu_cluster(json!({"draDriver": {}}))).await?;
    let waits =
        json!({"autoUpgrade": true, "maxParallelUpgrades": 1, "waitForCompletion": {"podSelector": "long"}});
    let pruned = Group::new(&cluster, "pruned", 2, json!({"upgradePolicy": waits})).await?;
    let orphaned = Group::new(&cluster, "orphaned", 2, json!({"upgradePolicy": waits})).await?;
    let forced = Group::new(&cluster, "forced", 1, json!({})).await?;
    let own =
        json!({"repository": "registry.example", "image": "driver", "version": OLD, "upgradePolicy": waits});
    let own = cluster_policy(json!({"driver": own}));
    cluster.create(own.clone()).await?;
    let nodes = cluster.add_nodes([NodeSpec::new("policy")]).await?;
    let policy = Group::of(&cluster, "ClusterPolicy", "cluster-policy", &nodes);
    policy.runs(OLD).await?;
    let mut jobs = Vec::new();
    for group in [&pruned, &orphaned, &forced, &policy] {
        is_anchored(group).await?;
        for node in &group.nodes {
            jobs.push(cluster.run_job(GpuJob::on(node).label("long", "true")).await?);
        }
    }
    let monitor = cluster.monitor().await?;

    // The operator sees this deletion happen.
    let policy_pods = policy.pod_uids().await?;
    delete(&policy, "orphan").await?;
    is_gone(&policy).await?;
    owned_by(&policy, &[]).await?;
    cluster.create(own).await?;
    is_anchored(&policy).await?;
    assert_eq!(policy.pod_uids().await?, policy_pods);

    // These it finds when the garbage collector has done its part, and they look alike.
    orphaned.upgrade().await?;
    orphaned.in_state(0, "wait-for-jobs-required").await?;
    let (orphans, forced_pods) = (orphaned.pod_uids().await?, forced.pod_uids().await?);
    cluster.operator.kill().await;
    for (group, cascade) in [(&pruned, "foreground"), (&policy, "foreground"), (&orphaned, "orphan")] {
        delete(group, cascade).await?;
        let is_collected = || async {
            verify!(
                cluster.get(group.kind, &group.name).await?["metadata"]["finalizers"]
                    == json!([keys::FINALIZER])
            )
        };
        cluster.eventually("only our finalizer is left", is_collected).await?;
        owned_by(group, &["ClusterRole"]).await?;
    }
    cluster.patch(forced.kind, "forced", json!({"metadata": {"finalizers": null}})).await?;
    delete(&forced, "background").await?;
    cluster.start_operator(BINARY, OperatorOptions::default()).await?;

    is_gone(&orphaned).await?;
    orphaned.released().await?;
    owned_by(&orphaned, &[]).await?;
    pruned.in_state(0, "wait-for-jobs-required").await?;
    policy.in_state(0, "wait-for-jobs-required").await?;
    tokio::try_join!(orphaned.stays_untouched(&orphans), forced.stays_untouched(&forced_pods))?;
    assert_eq!(pruned.in_state(1, "upgrade-required").await?["spec"]["unschedulable"], Value::Null);
    assert_eq!((objects(&pruned).await?.len(), pruned.pod_uids().await?.len()), (6, 2));
    cluster.get("ConfigMap", "nvidia-driver-startup-probe").await?;
    for job in &jobs {
        assert!(is_running(&cluster, job).await?, "{job}");
    }

    for job in &jobs {
        cluster.finish_job(job).await?;
    }
    for group in [&pruned, &policy, &forced] {
        leaves_nothing(group).await?;
        group.released().await?;
    }
    has_anchors(&cluster, 0).await?;
    assert_eq!(orphaned.pod_uids().await?, orphans);
    assert_safe(&monitor).await
}

#[tokio::test]
async fn a_rollback_and_a_promotion_survive_a_restore() -> Result<()> {
    let cluster = Cluster::start().await?;
    cluster.crash_loop(BAD, 11);
    let rolls_back = json!({"upgradePolicy": {"onFailure": "Rollback"}});

    // One node has never worked, so the first rollout never completes.
    cluster.hold_unready(Pods::drivers().on("broken-2"));
    let broken = Group::create(&cluster, "broken", 3, rolls_back.clone()).await?;
    broken.status("has two healthy nodes", |it| it["status"]["nodes"]["ready"] == 2).await?;
    broken.set(json!({"version": BAD})).await?;

    // The spec is edited before any pod is ready.
    let starting = cluster.hold_unready(Pods::drivers().image("hasty"));
    let spec = json!({"image": "hasty", "upgradePolicy": {"paused": true}});
    let hasty = Group::create(&cluster, "hasty", 2, merged(rolls_back, spec)).await?;
    cluster.eventually("hasty has pods", || async { verify!(hasty.pod_uids().await?.len() == 2) }).await?;
    hasty.set(json!({"version": BAD})).await?;
    hasty.blocked(0, "Paused", "").await?;
    cluster.release(starting);
    hasty.pods_run(OLD).await?;
    hasty.set(json!({"upgradePolicy": {"paused": false}})).await?;

    let canary = json!({"upgradePolicy": {"canary": {"manual": true}}});
    let promoted = Group::new(&cluster, "promoted", 2, canary).await?;
    promoted.upgrade().await?;
    let waiting =
        promoted.status("awaits promotion", |it| rollout(it)["phase"] == "AwaitingPromotion").await?;
    let promotion = json!({
        "metadata": {"annotations": {keys::PROMOTE: rollout(&waiting)["id"]}},
        "spec": {"upgradePolicy": {"paused": true}},
    });
    cluster.patch(promoted.kind, "promoted", promotion).await?;
    remembers(&promoted, "canariesPassed").await?;

    for group in [&broken, &hasty] {
        group.reports("notReady", "RolledBack", &[OLD]).await?;
        group.in_state(0, "upgrade-done").await?;
        remembers(group, "RolledBack").await?;
    }
    let pods = [broken.pod_uids().await?, hasty.pod_uids().await?];
    let wipe = r#"--patch=[{"op": "remove", "path": "/status"}]"#;
    cluster.kubectl(&["patch", broken.kind, "broken", "--subresource=status", "--type=json", wipe]).await?;
    broken.reports("notReady", "RolledBack", &[OLD]).await?;

    cluster.operator.kill().await;
    cluster.restore_from_backup(promoted.kind, "promoted", OwnerReferences::Stripped).await?;
    let restored = cluster.restore_from_backup(hasty.kind, "hasty", OwnerReferences::Stale).await?;
    cluster.start_controllers()?;
    cluster.start_operator(BINARY, OperatorOptions::default()).await?;
    for group in [&hasty, &promoted] {
        is_anchored(group).await?;
    }
    has_anchors(&cluster, 3).await?;
    assert_eq!(
        objects(&hasty).await?[0]["metadata"]["ownerReferences"][0]["uid"],
        restored["metadata"]["uid"]
    );
    hasty.reports("notReady", "RolledBack", &[OLD]).await?;
    tokio::try_join!(broken.stays_untouched(&pods[0]), hasty.stays_untouched(&pods[1]))?;
    promoted.set(json!({"upgradePolicy": {"paused": false}})).await?;
    promoted.runs(NEW).await?;

    // Without the operator, a resource takes its objects with it.
    cluster.uninstall_chart().await?;
    has_anchors(&cluster, 0).await?;
    delete(&hasty, "background").await?;
    leaves_nothing(&hasty).await
}

#[tokio::test]
async fn other_peoples_drivers_and_cordons_stay_theirs() -> Result<()> {
    let cluster = Cluster::start().await?;
    cluster.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "other"}})).await?;
    let labels = json!({"app": "theirs", keys::COMPONENT: keys::DRIVER_COMPONENT});
    let pod = json!({"nodeSelector": {keys::HOSTNAME: "shared-1"}, "containers": [{"name": "driver", "image": "theirs"}]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    let metadata = json!({"name": "theirs", "namespace": "other"});
    cluster
        .create(json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec}))
        .await?;
    let shared = Group::create(&cluster, "shared", 2, json!({})).await?;
    shared.in_state(0, "upgrade-done").await?;
    shared.blocked(1, "DriverUnavailable", "DaemonSet other/theirs").await?;
    shared.reports("notReady", "DriverNotReady", &["other/theirs"]).await?;
    assert_eq!(shared.node(1).await?["metadata"]["labels"][keys::POOL], Value::Null);
    cluster.delete("DaemonSet", "other/theirs").await?;
    shared.runs(OLD).await?;

    // A state label does not make an administrator's cordon ours, on a node with our driver or with none.
    let nodes = cluster.add_nodes([NodeSpec::new("driverless")]).await?;
    let driverless = Group::of(&cluster, "NVIDIADriver", "shared", &nodes);
    for group in [&shared, &driverless] {
        cluster.set_cordoned(&group.nodes[0], true).await?;
        cluster.label_node(&group.nodes[0], json!({keys::UPGRADE_STATE: "uncordon-required"})).await?;
        let is_over = |node: &Value| {
            ["", "upgrade-done"].contains(&text(&node["metadata"]["labels"][keys::UPGRADE_STATE]))
        };
        assert_eq!(upgrade_traces(&group.node_where(0, "is tidied", is_over).await?), ["a cordon"]);
    }

    let waits = json!({"upgradePolicy": {"waitForCompletion": {"podSelector": "long"}}});
    let garbled = Group::new(&cluster, "garbled", 1, waits).await?;
    let job = cluster.run_job(GpuJob::on("garbled-0").label("long", "true")).await?;
    garbled.upgrade().await?;
    garbled.in_state(0, "wait-for-jobs-required").await?;
    cluster.annotate_node("garbled-0", json!({keys::PROGRESS: "garbage"})).await?;
    cluster.finish_job(&job).await?;
    garbled.runs(NEW).await?;
    garbled.released().await
}
