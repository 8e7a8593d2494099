//! The operator as a process: flags, probes, the lease, crashes, and an API server in trouble.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, Operator, OperatorOptions, Pods};
use serde_json::json;

use crate::support::*;

fn short_lease() -> OperatorOptions {
    OperatorOptions::default().arg("-leader-lease-renew-deadline=6s")
}

async fn probe_gives(lab: &Lab, operator: &Operator, status: u16) -> Result<()> {
    lab.eventually(&format!("/readyz gives {status}"), || async {
        verify!(operator.probe("/readyz").await? == status)
    })
    .await
}

async fn leads(lab: &Lab, operator: &Operator) -> Result<()> {
    lab.eventually("it leads", || async {
        verify!(lab.get("Lease", keys::LEASE).await?["spec"]["holderIdentity"] == operator.pod_name())
    })
    .await
}

#[test]
fn bad_settings_are_refused_by_name() {
    for (args, namespace, code, word) in [
        (&["-leader-elect", "--zap-devel", "-zap-log-level=2"][..], None, 1, "OPERATOR_NAMESPACE"),
        (&[], Some("a/b"), 1, "not a namespace"),
        (&["--leader-lease-renew-deadline", "soon"], Some("a"), 2, "such as 60s"),
        (&["--kubeconfig", "/nonexistent"], Some("a"), 1, "--kubeconfig /nonexistent"),
    ] {
        let output = Command::new(BINARY)
            .args(args)
            .env_clear()
            .envs(namespace.map(|name| ("OPERATOR_NAMESPACE", name)))
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(code) && said.contains(word), "{args:?}: {said}");
    }
}

#[tokio::test]
async fn two_replicas_never_act_together() -> Result<()> {
    let lab = Lab::start().await?;
    lab.install_chart(merged(no_default_driver(), json!({"operator": {"replicas": 2}}))).await?;
    let first = lab.start_operator(BINARY, short_lease()).await?;
    leads(&lab, &first).await?;
    let second = lab.start_operator(BINARY, short_lease()).await?;
    probe_gives(&lab, &second, 200).await?;
    let allowed = || async {
        verify!(
            lab.get("PodDisruptionBudget", "gpu-driver-operator").await?["status"]["disruptionsAllowed"] == 1
        )
    };
    lab.eventually("one replica may be disrupted", allowed).await?;
    let group = Group::new(&lab, "led", 3, json!({})).await?;
    assert_eq!(second.metric("gpu_operator_reconciliation_total").await?, 0.0);

    // The first sleeps through its lease, with a change waiting in its watch.
    let monitor = lab.monitor().await?;
    first.freeze();
    group.upgrade().await?;
    leads(&lab, &second).await?;
    let acted = first.log().len();
    first.thaw();
    group.runs(NEW).await?;
    lab.eventually("the first has noticed", || async { verify!(first.log().contains("lost the lease")) })
        .await?;
    assert!(
        !first.log()[acted..].contains("DaemonSet") && !first.log()[acted..].contains("upgrade state"),
        "{}",
        first.log()
    );
    assert_eq!(monitor.sync().await?.peak_unavailable, 1);

    // A leader that is asked to stop hands over without making the other wait for the lease to end.
    assert!(second.terminate().await.success());
    assert_ne!(lab.get("Lease", keys::LEASE).await?["spec"]["holderIdentity"], second.pod_name());
    leads(&lab, &first).await
}

#[tokio::test]
async fn a_rollout_survives_kills_at_any_moment_and_keeps_its_deadlines() -> Result<()> {
    let Cluster { lab, mut operator } = Cluster::start().await?;
    let group = Group::new(
        &lab,
        "killed",
        6,
        json!({"upgradePolicy": {"maxParallelUpgrades": 2, "maxUnavailable": 3}}),
    )
    .await?;
    lab.run_jobs_on(&group.nodes).await?;
    lab.set_cordoned("killed-2", true).await?;
    let monitor = lab.monitor().await?;
    group.upgrade().await?;

    // Each process is killed as soon as it has written anything.
    let writes = || {
        anyhow::Ok(
            lab.operator_requests()?
                .iter()
                .filter(|request| request.is_write() && !request.is_background())
                .count(),
        )
    };
    let done = async || {
        anyhow::Ok(lab.driver_pods().await?.iter().filter(|pod| image(pod).contains(NEW)).count() == 6)
    };
    let mut kills = 0;
    while !done().await? {
        operator.kill().await;
        kills += 1;
        let before = writes()?;
        operator =
            lab.start_operator(BINARY, OperatorOptions::default().without_arg("--leader-elect")).await?;
        lab.eventually("it has written", || async { verify!(writes()? > before || done().await?) }).await?;
    }
    group.runs(NEW).await?;
    let history = monitor.sync().await?;
    assert!(
        kills >= 3 && history.peak_in_progress == 2 && !history.ever_uncordoned.contains("killed-2"),
        "{kills} kills, {history:?}"
    );
    assert_safe(&monitor).await?;

    // The deadline counts from what is stored on the node, not from the start of the process.
    lab.hold_unready(Pods::drivers().image(OLD));
    // A rollback would take both nodes on before the test has seen them, and a quick pull would let a third overtake.
    group.set(json!({"version": OLD, "upgradePolicy": {"onFailure": "Halt", "prePull": false}})).await?;
    group.blocked(0, "Restarting", "not ready").await?;
    group.blocked(1, "Restarting", "not ready").await?;
    operator.kill().await;
    let progress =
        serde_json::from_str(text(&group.node(0).await?["metadata"]["annotations"][keys::PROGRESS]))?;
    lab.annotate_node(
        "killed-0",
        json!({keys::PROGRESS: merged(progress, json!({"since": "2020-01-01T00:00:00Z"})).to_string()}),
    )
    .await?;
    lab.start_operator(BINARY, OperatorOptions::default().without_arg("--leader-elect")).await?;
    group.blocked(0, "RestartTimedOut", "").await?;
    group.in_state(1, "pod-restart-required").await.map(drop)
}

#[tokio::test]
async fn a_rollout_survives_an_api_server_that_hangs_and_restarts() -> Result<()> {
    let lab = Lab::start().await?;
    lab.install_chart(no_default_driver()).await?;
    let operator = lab.start_operator(BINARY, short_lease()).await?;
    let group = Group::new(&lab, "outage", 4, json!({})).await?;
    probe_gives(&lab, &operator, 200).await?;
    lab.run_jobs_on(&group.nodes).await?;
    lab.set_start_delay(Duration::from_millis(500));
    let monitor = lab.monitor().await?;
    group.upgrade().await?;
    group.in_state(3, "upgrade-required").await?;

    lab.freeze_api_server();
    probe_gives(&lab, &operator, 503).await?;
    assert_eq!(operator.probe("/healthz").await?, 200);
    lab.thaw_api_server();
    group.in_state(1, "upgrade-done").await?;

    // A new API server has an empty watch cache, so only the watch that saw the very last write can resume.
    let lists = || {
        anyhow::Ok(
            lab.operator_requests()?
                .iter()
                .filter(|request| request.verb == "list" && ["nodes", "pods"].contains(&&*request.resource))
                .count(),
        )
    };
    let before = lists()?;
    lab.restart_api_server().await?;
    group.runs(NEW).await?;
    group.released().await?;
    probe_gives(&lab, &operator, 200).await?;
    assert!(lists()? > before && operator.exit_status().is_none());
    assert_eq!(monitor.sync().await?.peak_unavailable, 1);
    assert_safe(&monitor).await
}

#[tokio::test]
async fn a_rollout_survives_throttling_and_readiness_tells_of_missing_permissions() -> Result<()> {
    let lab = Lab::builder()
        .api_server_arg("--enable-priority-and-fairness=true")
        .api_server_arg("--runtime-config=flowcontrol.apiserver.k8s.io/v1=true")
        .api_server_arg("--max-requests-inflight=100")
        .api_server_arg("--max-mutating-requests-inflight=100");
    let Cluster { lab, operator } = Cluster::on(lab.start().await?, no_default_driver()).await?;
    let group = Group::new(
        &lab,
        "throttled",
        24,
        json!({"upgradePolicy": {"maxParallelUpgrades": 0, "maxUnavailable": "100%"}}),
    )
    .await?;
    let object = |kind: &str, spec| json!({"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "kind": kind, "metadata": {"name": "starved"}, "spec": spec});
    let limited = json!({"nominalConcurrencyShares": 1, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}});
    lab.create(object("PriorityLevelConfiguration", json!({"type": "Limited", "limited": limited}))).await?;
    let rule = json!({
        "subjects": [{"kind": "ServiceAccount", "serviceAccount": {"name": "gpu-driver-operator", "namespace": "gpu-operator"}}],
        "resourceRules": [{"verbs": ["*"], "apiGroups": [""], "resources": ["*"], "clusterScope": true, "namespaces": ["*"]}],
    });
    lab.create(object("FlowSchema", json!({"priorityLevelConfiguration": {"name": "starved"}, "matchingPrecedence": 100, "rules": [rule]}))).await?;
    lab.eventually("the limit is in force", || async {
        verify!(lab.get("FlowSchema", "starved").await?["status"]["conditions"].is_array())
    })
    .await?;
    group.upgrade().await?;
    lab.eventually("it has been throttled", || async {
        verify!(lab.operator_requests()?.iter().any(|request| request.code == 429))
    })
    .await?;
    lab.delete("FlowSchema", "starved").await?;
    group.runs(NEW).await?;
    group.released().await?;

    operator.terminate().await;
    lab.delete("ClusterRoleBinding", "gpu-driver-operator").await?;
    let operator = lab.start_operator(BINARY, OperatorOptions::default()).await?;
    lab.eventually("it says what it may not do", || async {
        verify!(operator.log().contains("cannot watch nodes"))
    })
    .await?;
    assert_eq!((operator.probe("/readyz").await?, operator.probe("/healthz").await?), (503, 200));
    Ok(())
}
