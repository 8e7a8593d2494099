//! Runs the operator whenever the chart's Deployment has a pod, as a kubelet would.

use std::path::Path;

use anyhow::{Result, ensure};
use gpu_driver_lab::{Lab, OPERATOR, OperatorOptions};

use super::BETWEEN_LOOKS;

/// Returns only with an error. A `helm upgrade` may replace the pod, which ends its process.
pub(crate) async fn keep_running(lab: &Lab, binary: &Path) -> Result<()> {
    loop {
        while !has_pod(lab).await? {
            tokio::time::sleep(BETWEEN_LOOKS).await;
        }
        let operator = lab.start_operator(binary, OperatorOptions::default()).await?;
        let status = loop {
            match operator.exit_status() {
                Some(status) => break status,
                None => tokio::time::sleep(BETWEEN_LOOKS).await,
            }
        };
        ensure!(status.success(), "the operator ended with {status}\n{}", lab.diagnostics());
    }
}

async fn has_pod(lab: &Lab) -> Result<bool> {
    let deployment = lab.find("Deployment", OPERATOR).await?.unwrap_or_default();
    let counts = [&deployment["spec"]["replicas"], &deployment["status"]["replicas"]];
    Ok(counts.iter().all(|count| count.as_u64().is_some_and(|count| count > 0)))
}
