//! `preflight_check`, which changes nothing and so may run on this machine.

use anyhow::{Result, ensure};
use gpu_driver_host::Holder;
use gpu_driver_manager::{Settings, Verdict, preflight_check};

use crate::command_line::run;
use crate::fixture::{ACCOUNT, Case, scenarios};

scenarios![preflight_prints_each_check, preflight_names_holders_and_changes_nothing];

async fn preflight_prints_each_check(case: Case<'_>) -> Result<()> {
    let report = async |account: &str, node: &str| {
        let (kubeconfig, node) = (case.lab.kubeconfig_for(account).await?, node.to_owned());
        let preflight = move || {
            run(&["preflight_check"], &[("NODE_NAME", &node), ("KUBECONFIG", &kubeconfig.to_string_lossy())])
        };
        tokio::task::spawn_blocking(preflight).await?
    };
    let (_, output) = report(ACCOUNT, &case.name).await?;
    ensure!(output.matches("ok    permission to").count() == 10, "{output}");
    for line in
        ["ok    API server: v1.", &format!("ok    node {}: schedulable", case.name), "mount /sys", "modules:"]
    {
        ensure!(output.contains(line), "{line:?} is not in {output}");
    }
    let (status, output) = report("default", &case.name).await?;
    ensure!(
        status == Some(1) && output.contains("FAIL  permission to create pods/eviction: denied"),
        "{output}"
    );
    let (_, output) = report(ACCOUNT, "absent").await?;
    ensure!(output.contains(r#"FAIL  node absent: nodes "absent" not found"#), "{output}");
    Ok(())
}

async fn preflight_names_holders_and_changes_nothing(case: Case<'_>) -> Result<()> {
    let job = case.lab.run_job(case.job("train")).await?;
    case.host.open(Holder::new(8, "Xorg", "/dev/nvidia0"));
    let before = case.node().await?;

    let settings = Settings::read(|variable| (variable == "NODE_NAME").then(|| case.name.clone()))?;
    let checks = preflight_check(&case.lab.client_for(ACCOUNT).await?, &case.host, &settings).await;
    let found = |text: &str| checks.iter().any(|check| check.finding.contains(text));
    ensure!(found("nvidia_modeset, nvidia_uvm, nvidia") && found("(Xorg)") && found(&job), "{checks:#?}");
    ensure!(checks.iter().all(|check| check.verdict != Verdict::Failed), "{checks:#?}");
    ensure!(case.node().await? == before && case.host.changes().is_empty());
    Ok(())
}
