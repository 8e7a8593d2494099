//! A driver that is not proven reaches only the canaries, and a first install that fails is counted.

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, NodeSpec, OperatorOptions};
use serde_json::{Value, json};

use crate::support::{BINARY, Cluster, Group, NEW, OLD, assert_safe, items, text};

const BAD: &str = "600.1.1";
const BROKEN: &str = "600.2.2";

fn on<'a>(group: &Group<'a>, nodes: &[&str]) -> Group<'a> {
    Group { nodes: nodes.iter().map(|node| (*node).into()).collect(), ..group.clone() }
}

async fn join(group: &mut Group<'_>, node: NodeSpec) -> Result<()> {
    group.nodes.push(node.name().into());
    group.lab.add_node(node.label("group", &group.name)).await
}

/// Returns once the pod has gone.
async fn delete_driver_pod(lab: &Lab, node: &str) -> Result<()> {
    let pod = lab.driver_pod(node).await?;
    let name = text(&pod["metadata"]["name"]);
    lab.delete("Pod", name).await?;
    lab.eventually("the driver pod goes", || async { verify!(lab.find("Pod", name).await?.is_none()) }).await
}

fn phase_is(phase: &str) -> impl Fn(&Value) -> bool {
    move |resource| resource["status"]["rollout"]["phase"] == phase
}

/// Waits until neither the DaemonSets nor the nodes carry anything of a trial.
async fn trial_is_over(group: &Group<'_>) -> Result<()> {
    let check = || async {
        for set in group.daemon_sets().await? {
            ensure!(!set["spec"].to_string().contains(keys::TRIAL), "{}", set["spec"]);
        }
        for node in 0..group.nodes.len() {
            let labels = group.node(node).await?["metadata"]["labels"].to_string();
            ensure!(!labels.contains(keys::TRIAL), "{labels}");
        }
        Ok(())
    };
    group.lab.eventually("the trial is over", check).await
}

/// Without canaries, the first node is the trial.
async fn a_bad_driver_does_not_spread(lab: &Lab) -> Result<()> {
    lab.crash_loop(BAD, 11);
    let mut group = Group::new(lab, "bad", 2, json!({"upgradePolicy": {"onFailure": "Halt"}})).await?;
    let [first, second] = [0, 1].map(|node| group.nodes[node].clone());
    group.set(json!({"version": BAD})).await?;
    group.in_state(0, "upgrade-failed").await?;
    join(&mut group, NodeSpec::new("bad-late")).await?;
    delete_driver_pod(lab, &second).await?;
    let others = on(&group, &[&second, "bad-late"]);
    others.pods_run(OLD).await?;

    // After a revert their pods are current, and stay.
    let proven = others.pod_uids().await?;
    group.set(json!({"version": OLD})).await?;
    on(&group, &[&first]).runs(OLD).await?;
    trial_is_over(&group).await?;
    verify!(others.pod_uids().await? == proven)
}

async fn a_failed_install_is_counted_and_recovers(cluster: &Cluster) -> Result<()> {
    cluster.crash_loop(BROKEN, 11);
    let group = Group::create(cluster, "first", 2, json!({"version": BROKEN})).await?;
    let failed = |count: i32| move |resource: &Value| resource["status"]["nodes"]["failed"] == count;
    group.status("has two failed nodes", failed(2)).await?;
    group.blocked(0, "DriverCrashLooping", "").await?;
    ensure!(group.node(0).await?["metadata"]["labels"][keys::UPGRADE_STATE].is_null());
    let in_metrics = || async {
        let by_state =
            cluster.operator.metric(r#"gpu_driver_nodes{driver="first",state="upgrade-failed"}"#).await?;
        verify!(
            by_state >= 2.0 && cluster.operator.metric("gpu_operator_nodes_upgrades_failed").await? >= 2.0
        )
    };
    cluster.eventually("the metrics count them", in_metrics).await?;
    group.set(json!({"version": OLD})).await?;
    group.runs(OLD).await?;
    group.in_state(0, "upgrade-done").await.map(drop)
}

#[tokio::test]
async fn only_canaries_get_a_driver_that_is_not_proven() -> Result<()> {
    let cluster = Cluster::start().await?;
    let monitor = cluster.monitor().await?;
    let canaries = async {
        let mut group =
            Group::new(&cluster, "soak", 2, json!({"upgradePolicy": {"canary": {"manual": true}}})).await?;
        group.upgrade().await?;
        group.status("awaits promotion", phase_is("AwaitingPromotion")).await?;
        let [canary, second] = [0, 1].map(|node| group.nodes[node].clone());
        join(&mut group, NodeSpec::new("soak-late")).await?;
        delete_driver_pod(&cluster, &canary).await?;
        on(&group, &[&canary]).pods_run(NEW).await?;
        on(&group, &[&second, "soak-late"]).pods_run(OLD).await?;
        anyhow::Ok((group, canary, second))
    };
    let ((mut group, canary, second), (), ()) = tokio::try_join!(
        canaries,
        a_bad_driver_does_not_spread(&cluster),
        a_failed_install_is_counted_and_recovers(&cluster)
    )?;

    // It is Kubernetes that gives a node the proven driver, so that needs no operator.
    cluster.operator.terminate().await;
    delete_driver_pod(&cluster, &second).await?;
    on(&group, &[&second]).pods_run(OLD).await?;
    let _operator = cluster.start_operator(BINARY, OperatorOptions::default()).await?;

    // A new pool starts on the proven driver too, and then has a canary of its own.
    join(&mut group, NodeSpec::new("soak-rhel").os("rhel", "9.6")).await?;
    let has_both = |it: &Value| {
        items(&it["status"]["rollout"]["canaries"]).len() == 2 && phase_is("AwaitingPromotion")(it)
    };
    let waiting = group.status("has a canary in each pool", has_both).await?;
    let canaries = on(&group, &[&canary, "soak-rhel"]);
    let before = canaries.pod_uids().await?;
    let promotion = json!({"metadata": {"annotations": {keys::PROMOTE: waiting["status"]["rollout"]["id"]}}});
    cluster.patch(group.kind, &group.name, promotion).await?;
    group.runs(NEW).await?;
    trial_is_over(&group).await?;
    ensure!(canaries.pod_uids().await? == before, "the end of the trial restarted a canary");
    assert_safe(&monitor).await
}
