//! Runs a program in each pod of a Deployment, as a kubelet would.

use std::collections::HashSet;
use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use crate::container::command_for;
use crate::operator::{METRICS_FLAG, PROBE_FLAG};
use crate::{Lab, locked};

const BETWEEN_LOOKS: Duration = Duration::from_millis(200);

impl Lab {
    /// Starts `binary` once in each pod with the label `app`, now and later, with the arguments and the permissions of
    /// its container. It must take the operator's flags for ports. A process ends with its pod.
    pub async fn run_in_pods(&self, app: &str, binary: &Path) -> Result<Infallible> {
        let mut started = HashSet::new();
        loop {
            for pod in self.live_pods(app).await? {
                let text = |field: &str| pod["metadata"][field].as_str().unwrap_or_default().to_owned();
                if started.insert(text("uid")) {
                    let mut command =
                        command_for(&self.cluster, binary, &text("name"), &pod["spec"], &[]).await?;
                    command.args([METRICS_FLAG, PROBE_FLAG].map(|flag| format!("{flag}=127.0.0.1:0")));
                    let process = self.cluster.plane.sandbox.spawn(&text("name"), &mut command)?;
                    self.kubelet.attach(text("uid"), process.clone());
                    locked(&self.operators).push(process);
                }
            }
            tokio::time::sleep(BETWEEN_LOOKS).await;
        }
    }

    /// The pods with the label `app` that are on a node and are not being deleted.
    pub async fn live_pods(&self, app: &str) -> Result<Vec<Value>> {
        let mut pods = self.list("Pod", &format!("app={app}")).await?;
        pods.retain(|pod| {
            pod["metadata"]["deletionTimestamp"].is_null() && pod["spec"]["nodeName"].is_string()
        });
        Ok(pods)
    }
}
