//! The chart's alerts and the queries of its dashboard, under promtool.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{ToolSearch, chart_folder};
use serde_json::{Value, json};

use crate::chart_values::Manifests;

const CASES: &str = include_str!("alerts.yaml");

/// Runs promtool in a folder that holds the cases, and `rules` as `rules.json`.
fn promtool(args: &[&str], rules: &Value) -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("rules.json"), rules.to_string())?;
    std::fs::write(folder.path().join("alerts.yaml"), CASES)?;
    let program = ToolSearch::from_environment()?.find_promtool()?;
    let output = Command::new(program).args(args).current_dir(&folder).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    Ok(())
}

#[test]
fn every_alert_fires_for_its_cause_and_for_no_other() -> Result<()> {
    let manifests =
        Manifests::render(json!({"operator": {"metrics": {"prometheusRule": {"enabled": true}}}}))?;
    let rules = &manifests.first("PrometheusRule")["spec"];
    for rule in rules["groups"][0]["rules"].as_array().context("there are no rules")? {
        let name = rule["alert"].as_str().context("a rule has no name")?;
        ensure!(CASES.contains(&format!("- alertname: {name}\n")), "no case makes {name} fire");
    }
    promtool(&["test", "rules", "alerts.yaml"], rules)
}

#[test]
fn every_query_of_the_dashboard_is_valid() -> Result<()> {
    let dashboard: Value =
        serde_json::from_slice(&std::fs::read(chart_folder().join("dashboards/gpu-drivers.json"))?)?;
    let panels = dashboard["panels"].as_array().context("there are no panels")?;
    let targets = panels.iter().flat_map(|panel| panel["targets"].as_array().into_iter().flatten());
    let rules: Vec<_> = targets
        .filter_map(|target| target["expr"].as_str())
        .map(|query| query.replace("$driver", ".*").replace("$__range", "1h"))
        .enumerate()
        .map(|(position, query)| json!({"record": format!("query_{position}"), "expr": query}))
        .collect();
    ensure!(rules.len() >= panels.len(), "a panel has no query");
    promtool(&["check", "rules", "rules.json"], &json!({"groups": [{"name": "dashboard", "rules": rules}]}))
}
