//! Running a program as the chart's Deployment would.

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{Lab, OPERATOR, OperatorOptions};
use serde_json::json;

const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/stand-in-operator.sh");

#[tokio::test]
async fn it_has_the_deployments_settings_and_account_and_stops_with_its_pod() -> Result<()> {
    let lab = Lab::start().await?;
    lab.install_chart(json!({"operator": {"replicas": 2, "upgradeCRD": false, "version": "v9"}})).await?;
    let options = OperatorOptions::default().env("KUBECTL", &lab.tools().path("kubectl").to_string_lossy());
    let first = lab.start_operator(STAND_IN, options.clone()).await?;
    let second = lab.start_operator(STAND_IN, options.without_arg("--leader-elect").arg("--extra")).await?;
    lab.eventually("both have started", || async {
        ensure!(first.log().ends_with("started\n") && second.log().ends_with("started\n"));
        Ok(())
    })
    .await?;

    let settings =
        format!("namespace: gpu-operator, pod: {}, manager: gpu-driver-operator:v9", first.pod_name());
    assert!(first.log().contains(&settings), "{}", first.log());
    assert!(first.log().starts_with("arguments: --leader-elect --zap-log-level=info"), "{}", first.log());
    assert!(second.log().contains("--extra") && !second.log().contains("--leader-elect"), "{}", second.log());
    lab.eventually("the audit log has one allowed and one refused request of each", || async {
        let requests = lab.operator_requests()?;
        let count = |verb: &str, resource: &str, code| {
            requests
                .iter()
                .filter(|seen| seen.verb == verb && seen.resource == resource && seen.code == code)
                .count()
        };
        ensure!(count("get", "nodes", 200) == 2 && count("list", "secrets", 403) == 2, "{requests:?}");
        Ok(())
    })
    .await?;

    lab.eventually("the budget allows one disruption", || async {
        let status = lab.get("PodDisruptionBudget", OPERATOR).await?["status"].take();
        ensure!(status["currentHealthy"] == 2 && status["disruptionsAllowed"] == 1, "{status}");
        Ok(())
    })
    .await?;

    lab.delete("Pod", first.pod_name()).await?;
    let status =
        lab.eventually("the first stops", || async { first.exit_status().context("it runs") }).await?;
    assert_eq!(status.code(), Some(7), "it was sent SIGTERM");
    assert_eq!(second.exit_status(), None);

    lab.patch("Deployment", OPERATOR, json!({"spec": {"replicas": 0}})).await?;
    lab.eventually("the second's pod is gone", || async {
        ensure!(lab.find("Pod", second.pod_name()).await?.is_none());
        Ok(())
    })
    .await?;
    assert!(second.exit_status().is_some(), "a pod goes only after its process");
    Ok(())
}
