//! The commands of the installation and migration guides, as they are written there.

use anyhow::{Context, Result, ensure};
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
async fn the_installation_guide_ends_with_a_gpu_pod_and_uninstalling_leaves_nothing() -> Result<()> {
    let lab = Lab::start().await?;
    lab.add_nodes(
        [NodeSpec::new("discovered"), NodeSpec::new("gpu").undiscovered()].map(NodeSpec::needs_plugin),
    )
    .await?;
    let mut paths = vec![(&["3.", "4."][..], "ClusterPolicy", "cluster-policy")];
    paths.extend(lab.has_dra().then_some((&["With DRA"][..], "GPUCluster", "gpu-cluster")));
    for (steps, kind, name) in paths {
        run(&lab, &commands("install.md", "Without Node Feature")?.replace("NODE", "gpu")).await?;
        let install: String = steps.iter().map(|step| commands("install.md", step)).collect::<Result<_>>()?;
        let install = install.replace("--create-namespace", "--skip-crds").replace("=30m", "=2m");
        tokio::try_join!(run(&lab, &install), lab.start_operator(BINARY, OperatorOptions::default()))?;
        lab.eventually("the pod has run", || async {
            let pod = lab.get("Pod", "nvidia-smi").await?;
            ensure!(pod["status"]["phase"] == "Succeeded", "its status is {}", pod["status"]);
            Ok(())
        })
        .await?;
        lab.driver_pod("gpu").await?;
        let status = lab.get(kind, name).await?["status"].take();
        ensure!(status["notActedOn"].as_array().is_none_or(Vec::is_empty), "{status}");

        lab.kubectl(&["delete", "pod", "nvidia-smi"]).await?;
        run(&lab, &commands("install.md", "Uninstalling")?).await?;
        lab.eventually("nothing of the drivers and components is left", || async {
            ensure!(lab.find(kind, name).await?.is_none(), "the {kind} is there");
            for kind in
                ["DaemonSet", "Pod", "RuntimeClass"].into_iter().chain(lab.has_dra().then_some("DeviceClass"))
            {
                let left = lab.list(kind, "").await?;
                ensure!(left.is_empty(), "there is the {kind} {}", left[0]["metadata"]);
            }
            Ok(())
        })
        .await?;
    }
    Ok(())
}
