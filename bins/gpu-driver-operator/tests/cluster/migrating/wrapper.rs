//! NVIDIA's chart as a part of the user's own.

use anyhow::{Result, ensure};

use super::fleet::Fleet;

/// The same objects, in the same release.
const WRAP: &str = r#"
mkdir -p wrapper/charts wrapper/templates; cp -rL "$NVIDIA_CHART" wrapper/charts/gpu-operator
echo '{apiVersion: v2, name: platform, version: 1.0.0}' > wrapper/Chart.yaml
echo '{apiVersion: v1, kind: ConfigMap, metadata: {name: platform}}' > wrapper/templates/own.yaml
echo "{\"gpu-operator\": $(helm get values gpu-operator --namespace gpu-operator --output json)}" > wrapper/values.json
helm upgrade gpu-operator ./wrapper --namespace gpu-operator --values wrapper/values.json
"#;
const TAKE_OUT: &str = "rm -r wrapper/charts; helm upgrade gpu-operator ./wrapper --namespace gpu-operator";

pub(super) async fn keeps_its_release_and_gives_up_the_resources(fleet: &Fleet<'_>) -> Result<()> {
    let pods = fleet.pods(false).await?;
    fleet.run(WRAP).await?;
    let said = fleet.refusal("kubectl gpu-driver migrate --script | sh").await?;
    ensure!(
        said.matches("NO ").count() == 1 && said.contains("take NVIDIA's chart out of the chart platform"),
        "{said}"
    );

    fleet.run(TAKE_OUT).await?;
    for name in ["sharing", "platform"] {
        fleet.lab.get("ConfigMap", name).await?;
    }
    fleet.keeps(&pods).await?;
    let refusal = fleet.refusal("kubectl gpu-driver migrate --back --chart-version 1").await?;
    verify!(refusal.contains("is of the chart platform, and would lose its objects"), "{refusal}")
}
