//! The commands of the guides, as they are written there.

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, NodeSpec, OperatorOptions, condition, workspace_binary, workspace_root};
use serde_json::json;

use crate::support::*;

/// The shell blocks under the heading that starts with `heading`.
pub(crate) fn commands(page: &str, heading: &str) -> Result<String> {
    let text = std::fs::read_to_string(workspace_root().join("docs").join(page))?;
    let section =
        text.split("\n## ").find(|section| section.starts_with(heading)).context("no such heading")?;
    let blocks: String =
        section.split("```sh\n").skip(1).filter_map(|block| block.split("```").next()).collect();
    Some(blocks).filter(|blocks| !blocks.is_empty()).context("no commands")
}

/// Runs them with the plugin installed, in a folder that looks like the repository's root.
pub(crate) async fn run(lab: &Lab, commands: &str) -> Result<String> {
    let script = format!(
        r#"set -e; export PATH="$1:$2:$PATH" NVIDIA_CHART="$3/theirs" RELEASE=gpu-operator IMAGE_REPOSITORY=registry.example
        export HELM_QPS=1000 HELM_BURST_LIMIT=1000
        cd "$3"; ln -sf "$4/charts" "$4/docs" .
{commands}"#
    );
    let (helm, plugin) = (lab.tools().path("helm"), workspace_binary("kubectl-gpu_driver")?);
    let folders = [helm.parent().context("no folder")?, plugin.parent().context("no folder")?, lab.folder()];
    let [tools, programs, folder] = folders.map(|path| path.to_string_lossy());
    let root = workspace_root();
    lab.run_program("bash", &["-c", &script, "guide", &tools, &programs, &folder, &root.to_string_lossy()])
        .await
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
        let set_health = async |is_sick: &str| {
            let patch = json!({"status": {"conditions": [{"type": "GpuMemWatch", "status": is_sick}]}});
            lab.kubectl(&["patch", "node", "gpu", "--subresource=status", "--patch", &patch.to_string()])
                .await
        };
        set_health("True").await?;
        let is_sick =
            async || anyhow::Ok(!condition(&lab.get("Node", "gpu").await?, keys::GPU_UNHEALTHY).is_null());
        lab.eventually("the node is sick", || async { is_sick().await?.then_some(()).context("it is well") })
            .await?;
        run(&lab, &commands("install.md", "Uninstalling")?).await?;
        ensure!(!is_sick().await?, "the node has kept its condition");
        set_health("False").await?;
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
