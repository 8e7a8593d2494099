//! The operator's metrics, with their types and labels, as it serves them on a real control plane.

use std::path::Path;

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, NodeSpec, OperatorOptions, condition};
use serde_json::json;

/// These are left out of `/metrics` until a node waits, and until one has been upgraded.
const LATE_SERIES: [&str; 2] = ["gpu_driver_nodes_waiting{", "gpu_driver_node_out_of_service_seconds_count{"];

pub(super) fn of_operator(binary: &Path) -> Result<Vec<String>> {
    let exposition = tokio::runtime::Runtime::new()?.block_on(scrape_during_a_rollout(binary))?;
    Ok(of_exposition(&exposition))
}

/// Upgrades one node while another is skipped, so that every metric has a series.
async fn scrape_during_a_rollout(binary: &Path) -> Result<String> {
    let lab = Lab::start().await?;
    lab.add_nodes(NodeSpec::new("gpu").times(2)).await?;
    lab.install_chart(json!({"operator": {"upgradeCRD": false}, "deployComponents": false})).await?;
    let operator = lab.start_operator(binary, OperatorOptions::default()).await?;
    lab.eventually("the driver is ready on both nodes", || async {
        let driver = lab.get("NVIDIADriver", "default").await?;
        let is_ready = condition(&driver, "Ready")["status"] == "True";
        ensure!(is_ready && driver["status"]["nodes"]["updated"] == 2, "its status is {}", driver["status"]);
        Ok(())
    })
    .await?;

    lab.label_node("gpu-1", json!({keys::UPGRADE_SKIP: "true"})).await?;
    lab.patch("NVIDIADriver", "default", json!({"spec": {"version": "600.10.02"}})).await?;
    lab.eventually("every metric has a series", || async {
        let exposition = operator.metrics().await?;
        for series in LATE_SERIES {
            ensure!(exposition.contains(series), "there is no {series}…}}");
        }
        Ok(exposition)
    })
    .await
}

fn of_exposition(exposition: &str) -> Vec<String> {
    let mut facts = Vec::new();
    for line in exposition.lines() {
        if let Some((name, kind)) = line.strip_prefix("# TYPE ").and_then(|rest| rest.split_once(' ')) {
            facts.push(format!("metric {name}: {kind}"));
        } else if !line.starts_with('#')
            && let Some((name, labels)) = line.split_once('{')
        {
            let labels = labels.split(',').filter_map(|pair| pair.split_once('='));
            facts.extend(labels.map(|(label, _)| format!("metric {name} by {label}")));
        }
    }
    facts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compat::surface::gone;

    #[test]
    fn a_metric_may_not_lose_its_name_its_type_or_a_label() {
        let released = "# TYPE up gauge\nup 1\n# TYPE nodes gauge\nnodes{driver=\"a\",state=\"b\"} 2\n# EOF";
        for (from, to, lost) in [
            ("up", "alive", "metric up: gauge"),
            ("nodes gauge", "nodes counter", "metric nodes: gauge"),
            ("state", "phase", "metric nodes by state"),
        ] {
            assert_eq!(gone(of_exposition(released), of_exposition(&released.replace(from, to))), [lost]);
        }
    }
}
