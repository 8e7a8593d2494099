//! Training jobs that restart whole when any of their pods goes, as under JobSet or Kubeflow.

use std::pin::pin;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::{Lab, OPENS_GPU, RETRY_PAUSE, WORKLOAD_NAMESPACE, claims, is_ready, locked};

const JOB_LABEL: &str = "jobset.sigs.k8s.io/jobset-name";

/// The jobs of [`Lab::run_gangs`]. Once this is dropped their pods stay, and are no longer restarted.
#[must_use]
pub struct Gangs {
    sizes: Vec<usize>,
    restarts: Arc<Mutex<Vec<usize>>>,
    controllers: JoinSet<()>,
}

impl Gangs {
    /// The name of the job that a pod is a part of.
    pub fn job_of(pod: &Value) -> Option<&str> {
        pod["metadata"]["labels"][JOB_LABEL].as_str()
    }

    /// Each job's name, with how often it has restarted so far.
    pub fn restarts_by_job(&self) -> Vec<(String, usize)> {
        (0..).map(job_name).zip(self.restarts()).collect()
    }

    /// How often each job has restarted so far.
    pub fn restarts(&self) -> Vec<usize> {
        locked(&self.restarts).clone()
    }

    /// The restarts for each job, on average.
    pub fn mean_restarts(&self) -> f64 {
        self.restarts().iter().sum::<usize>() as f64 / self.sizes.len().max(1) as f64
    }
}

/// The controller of one job.
struct Gang {
    pods: Api<Pod>,
    index: usize,
    size: usize,
    template: Value,
    restarts: Arc<Mutex<Vec<usize>>>,
    /// How many pods of the present attempt have been created.
    created: usize,
    is_stopping: bool,
}

fn job_name(index: usize) -> String {
    format!("train-{index}")
}

fn selector(index: usize) -> String {
    format!("{JOB_LABEL}={}", job_name(index))
}

impl Gang {
    async fn run(mut self) {
        let config = watcher::Config::default().labels(&selector(self.index));
        let mut changes = pin!(watcher(self.pods.clone(), config));
        while let Some(change) = changes.next().await {
            if change.is_err() {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            while self.reconcile().await.is_err() {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// Reads afresh, since a watch that lags behind the job's own writes would count restarts that were none.
    async fn reconcile(&mut self) -> Result<()> {
        let own = ListParams::default().labels(&selector(self.index));
        let pods = self.pods.list_metadata(&own).await?.items;
        let running: Vec<_> = pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()).collect();
        if running.len() < self.created {
            locked(&self.restarts)[self.index] += 1;
            (self.created, self.is_stopping) = (0, true);
        }
        if self.is_stopping && !pods.is_empty() {
            for pod in running {
                self.pods.delete(&pod.name_any(), &DeleteParams::default()).await?;
            }
            return Ok(());
        }
        self.is_stopping = false;
        while self.created < self.size {
            self.pods.create(&PostParams::default(), &serde_json::from_value(self.template.clone())?).await?;
            self.created += 1;
        }
        Ok(())
    }
}

impl Lab {
    /// Starts one job for each of `sizes`, with that many pods of `gpus_per_pod` GPUs, and waits until all run.
    /// They are named `train-0` and so on, and labelled as a JobSet's. The real scheduler places each pod.
    pub async fn run_gangs(&self, sizes: &[usize], gpus_per_pod: u32) -> Result<Gangs> {
        let resources = json!({"limits": {"nvidia.com/gpu": gpus_per_pod.to_string()}});
        self.start_gangs(sizes, resources, Value::Null).await
    }

    /// [`Lab::run_gangs`], with pods that get their GPUs through ResourceClaims.
    pub async fn run_gangs_by_claim(&self, sizes: &[usize], gpus_per_pod: u32) -> Result<Gangs> {
        let name = format!("gpus-{gpus_per_pod}");
        let request =
            json!({"name": "gpus", "exactly": {"deviceClassName": claims::DRIVER, "count": gpus_per_pod}});
        self.apply(json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate",
            "metadata": {"name": name, "namespace": WORKLOAD_NAMESPACE},
            "spec": {"spec": {"devices": {"requests": [request]}}},
        }))
        .await?;
        let claims = json!([{"name": "gpus", "resourceClaimTemplateName": name}]);
        self.start_gangs(sizes, json!({"claims": [{"name": "gpus"}]}), claims).await
    }

    async fn start_gangs(&self, sizes: &[usize], resources: Value, claims: Value) -> Result<Gangs> {
        let owner = self.job_owner().await?;
        let restarts = Arc::new(Mutex::new(vec![0; sizes.len()]));
        let mut controllers = JoinSet::new();
        for (index, &size) in sizes.iter().enumerate() {
            let name = job_name(index);
            let labels = json!({JOB_LABEL: name, OPENS_GPU: "job"});
            let container =
                json!({"name": "train", "image": "registry.example/workload:v1", "resources": resources});
            let template = json!({
                "metadata": {"generateName": format!("{name}-"), "labels": labels, "ownerReferences": [owner]},
                "spec": {"restartPolicy": "OnFailure", "containers": [container], "resourceClaims": claims},
            });
            let (pods, restarts) = (Api::namespaced(self.client(), WORKLOAD_NAMESPACE), restarts.clone());
            let gang = Gang { pods, index, size, template, restarts, created: 0, is_stopping: false };
            controllers.spawn(gang.run());
        }
        let gangs = Gangs { sizes: sizes.into(), restarts, controllers };
        self.await_gangs(&gangs).await?;
        Ok(gangs)
    }

    /// Waits until every pod of every job runs.
    pub async fn await_gangs(&self, gangs: &Gangs) -> Result<()> {
        self.eventually("every job runs", || async {
            let pods = self.list("Pod", JOB_LABEL).await?;
            for (index, size) in gangs.sizes.iter().enumerate() {
                let name = job_name(index);
                let own = pods.iter().filter(|pod| pod["metadata"]["labels"][JOB_LABEL] == name);
                let ready = own.filter(|pod| is_ready(pod)).count();
                ensure!(ready == *size, "{ready} of the {size} pods of {name} run");
            }
            Ok(())
        })
        .await
    }

    /// Ends the jobs, and waits until their pods have gone.
    pub async fn end_gangs(&self, mut gangs: Gangs) -> Result<()> {
        gangs.controllers.shutdown().await;
        let pods = Api::<Pod>::namespaced(self.client(), WORKLOAD_NAMESPACE);
        pods.delete_collection(&DeleteParams::default(), &ListParams::default().labels(JOB_LABEL)).await?;
        self.eventually("the jobs have gone", || async {
            let left = self.list("Pod", JOB_LABEL).await?.len();
            ensure!(left == 0, "{left} pods are left");
            Ok(())
        })
        .await
    }
}
