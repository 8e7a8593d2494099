//! The commands of the installation and migration guides, as they are written there.

use anyhow::{Context, Result};
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, NodeSpec, OperatorOptions, workspace_root};
use serde_json::json;

use crate::support::*;
use crate::takeover::foreign_fleet;

/// The shell blocks under the heading that starts with `heading`.
fn commands(page: &str, heading: &str) -> Result<String> {
    let text = std::fs::read_to_string(workspace_root().join("docs").join(page))?;
    let section =
        text.split("\n## ").find(|section| section.starts_with(heading)).context("no such heading")?;
    let blocks: String =
        section.split("```sh\n").skip(1).filter_map(|block| block.split("```").next()).collect();
    Some(blocks).filter(|blocks| !blocks.is_empty()).context("no commands")
}

async fn run(lab: &Lab, commands: &str) -> Result<()> {
    let script = format!(
        r#"set -e; PATH="$1:$PATH" NVIDIA_CHART="$2/theirs" IMAGE_REPOSITORY=registry.example; cd "$3"; {commands}"#
    );
    let tools = lab.tools().path("helm").parent().context("no folder")?.to_owned();
    let [tools, folder, root] =
        [tools, lab.folder().into(), workspace_root()].map(|path| path.to_string_lossy().into_owned());
    lab.run_program("bash", &["-c", &script, "guide", &tools, &folder, &root]).await.map(drop)
}

/// A chart with what matters of NVIDIA's: a Deployment, and a ClusterPolicy that a value turns off.
fn write_their_chart(lab: &Lab) -> Result<()> {
    let chart = lab.folder().join("theirs");
    let labels = json!({"app": "gpu-operator"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "operator", "image": "registry.example/theirs"}]}});
    let spec = json!({"replicas": 1, "selector": {"matchLabels": labels}, "template": template});
    let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "gpu-operator"}, "spec": spec});
    let policy = cluster_policy(json!({"driver": {"useNvidiaDriverCRD": true}}));
    std::fs::create_dir_all(chart.join("templates"))?;
    for (file, text) in [
        ("Chart.yaml", "{apiVersion: v2, name: gpu-operator, version: 1.0.0}".into()),
        ("values.yaml", "clusterPolicy: {deployCR: true}".into()),
        ("templates/operator.yaml", deployment.to_string()),
        (
            "templates/policy.yaml",
            format!("{{{{ if .Values.clusterPolicy.deployCR }}}}{policy}{{{{ end }}}}"),
        ),
    ] {
        std::fs::write(chart.join(file), text)?;
    }
    Ok(())
}

#[tokio::test]
async fn the_migration_and_the_way_back_restart_no_driver() -> Result<()> {
    let lab = Lab::start().await?;
    write_their_chart(&lab)?;
    run(&lab, r#"helm install gpu-operator "$NVIDIA_CHART" --namespace gpu-operator"#).await?;
    let fleet = foreign_fleet(&lab, "fleet", NodeSpec::new("gpu").times(2)).await?;
    let uids = fleet.pod_uids().await?;

    for step in ["1.", "2.", "3."] {
        run(&lab, &commands("migrating.md", step)?).await?;
    }
    lab.start_operator(BINARY, OperatorOptions::default()).await?;
    for step in ["4.", "5.", "The way back"] {
        run(&lab, &commands("migrating.md", step)?).await?;
        lab.get("ClusterPolicy", "cluster-policy").await?;
    }
    fleet.stays_untouched(&uids).await?;
    let labels = &fleet.node(0).await?["metadata"]["labels"];
    assert_eq!(
        [keys::OWNER, keys::deploy::DRIVER, keys::POOL].map(|key| text(&labels[key])),
        ["fleet", "true", ""]
    );
    Ok(())
}

#[tokio::test]
async fn the_installation_guide_ends_with_a_ready_driver() -> Result<()> {
    let lab = Lab::start().await?;
    let nodes = lab.add_nodes([NodeSpec::new("gpu").undiscovered()]).await?;
    run(&lab, &commands("install.md", "2.")?.replace("NODE", "gpu")).await?;
    let install = commands("install.md", "3.")?.replace("--create-namespace", "--skip-crds");
    tokio::try_join!(run(&lab, &install), lab.start_operator(BINARY, OperatorOptions::default()))?;
    let fleet = Group::of(&lab, "NVIDIADriver", "default", &nodes);
    fleet.pods_run("595.91.07-ubuntu24.04").await?;
    assert_eq!(fleet.node(0).await?["metadata"]["labels"][keys::deploy::DRA_DRIVER], "true");
    Ok(())
}
