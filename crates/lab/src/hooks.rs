//! Runs Helm's hook Jobs, which no Job controller or kubelet does here.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use http::Method;
use k8s_openapi::api::batch::v1::Job;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::cluster::{Cluster, MERGE_PATCH};
use crate::container::command_for;
use crate::{NAMESPACE, RETRY_PAUSE, now, workspace_binary};

/// Hooks append their output to this file in the lab's folder.
pub(crate) const LOG_NAME: &str = "hooks";
/// The folder, in the lab's, with the programs of other projects' hooks.
pub(crate) const PROGRAMS: &str = "programs";

pub(crate) async fn run(cluster: Arc<Cluster>) {
    let api = Api::<Job>::namespaced(cluster.client.clone(), NAMESPACE);
    let mut jobs = pin!(watcher(api, watcher::Config::default()).applied_objects());
    let mut seen = HashSet::new();
    while let Some(job) = jobs.next().await {
        match job {
            Ok(job) if job.annotations().contains_key("helm.sh/hook") && seen.insert(job.uid()) => {
                let outcome = execute(&cluster, &job).await;
                if let Err(error) = report(&cluster, &job, outcome).await {
                    tracing::warn!("helm will not learn that {} ended: {error:#}", job.name_any());
                }
            }
            Ok(_) => {}
            Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}

async fn execute(cluster: &Cluster, job: &Job) -> Result<()> {
    let pod_spec = &serde_json::to_value(job)?["spec"]["template"]["spec"];
    let program = pod_spec["containers"][0]["command"][0].as_str().context("the Job has no command")?;
    let name = program.rsplit('/').next().unwrap_or(program);
    let given = cluster.plane.sandbox.folder().join(PROGRAMS).join(name);
    let binary = if given.exists() { given } else { workspace_binary(name)? };
    let mut command = command_for(cluster, &binary, &job.name_any(), pod_spec, &[]).await?;
    let status = cluster.plane.sandbox.spawn(LOG_NAME, &mut command)?.exited().await;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(())
}

async fn report(cluster: &Cluster, job: &Job, outcome: Result<()>) -> Result<()> {
    let time = now();
    let conditions = |kinds: [&str; 2], reason: &str, message: &str| {
        kinds.map(|kind| {
            json!({"type": kind, "status": "True", "reason": reason, "message": message, "lastTransitionTime": time})
        })
    };
    // The API server refuses a final condition without the one that announces it.
    let status = match outcome {
        Ok(()) => json!({
            "startTime": time, "completionTime": time, "succeeded": 1,
            "conditions": conditions(["SuccessCriteriaMet", "Complete"], "CompletionsReached", ""),
        }),
        Err(error) => json!({
            "startTime": time, "failed": 1,
            "conditions": conditions(["FailureTarget", "Failed"], "BackoffLimitExceeded", &format!("{error:#}")),
        }),
    };
    let path = format!("{}/status", cluster.path("Job", &job.name_any()).await?);
    cluster.send(Method::PATCH, &path, MERGE_PATCH, &json!({"status": status})).await.map(drop)
}
