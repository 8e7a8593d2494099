//! The guest's pods work under the admission policies, with the tokens that the kubelet gives them.

use anyhow::{Context, Result};
use gpu_driver_lab::CONTROL_PLANE_NODE;

use crate::node_test::NODE;
use crate::node_test::node::RealNode;

pub(super) async fn are_confined(node: &RealNode) -> Result<String> {
    let logs = "grep -h 'ValidatingAdmissionPolicy.*denied' /var/log/pods/*/*/*.log || true";
    node.expect(logs, "").await.context("a program was refused")?;

    let pod = node.lab.driver_pod(NODE).await?;
    let uid = pod["metadata"]["uid"].as_str().unwrap_or_default();
    let file = format!("/var/lib/kubelet/pods/{uid}/volumes/*projected/kube-api-access-*/token");
    let token = format!("--token={}", node.guest.shell(&format!("cat {file}")).await?);
    let patch = r#"--patch={"spec": {"unschedulable": true}}"#;
    let cordon =
        async |name| node.lab.kubectl(&[&token, "patch", "node", name, patch, "--dry-run=server"]).await;
    cordon(NODE).await?;
    let refusal =
        cordon(CONTROL_PLANE_NODE).await.err().context("the driver's pod may cordon another node")?;
    let refusal = format!("{refusal:#}");
    let (_, policy) = refusal.split_once("ValidatingAdmissionPolicy").with_context(|| refusal.clone())?;
    Ok(format!("no pod's log has a refusal; the driver's token, on another node:{policy}"))
}
