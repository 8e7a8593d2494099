//! Starting and stopping the lab.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use kube::Client;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::cluster::Cluster;
use crate::control_plane::{ControlPlane, client_from};
use crate::kubelet::{self, Kubelet};
use crate::process::Process;
use crate::{
    NAMESPACE, NodeSpec, Tools, WORKLOAD_NAMESPACE, chart_folder, hooks, locked, read_yaml, workspace_root,
};

/// A running cluster. Dropping it ends every process that it started and removes its files.
///
/// It begins with one node, [`CONTROL_PLANE_NODE`](crate::CONTROL_PLANE_NODE), which has no GPU.
pub struct Lab {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) kubelet: Arc<Kubelet>,
    pub(crate) operators: Mutex<Vec<Arc<Process>>>,
    /// Whether installing the chart should leave the CRDs alone.
    pub(crate) has_crds: bool,
    pub(crate) tasks: Mutex<JoinSet<()>>,
}

/// Options for starting a [`Lab`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LabBuilder {
    crd_folder: Option<PathBuf>,
    extra_crds: Vec<Value>,
    api_server_args: Vec<String>,
    runs_manager: bool,
}

impl LabBuilder {
    /// Installs the CRDs in this folder instead of the chart's.
    pub fn crd_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.crd_folder = Some(folder.into());
        self
    }

    /// Leaves the operator's CRDs to the test or to helm. Garbage collection learns of them up to 30 s late.
    pub fn without_crds(mut self) -> Self {
        self.crd_folder = None;
        self
    }

    /// Installs one more CRD.
    pub fn extra_crd(mut self, crd: Value) -> Self {
        self.extra_crds.push(crd);
        self
    }

    /// Passes one more flag to the API server, after the lab's own.
    pub fn api_server_arg(mut self, flag: &str) -> Self {
        self.api_server_args.push(flag.into());
        self
    }

    /// Lets every driver-manager succeed at once without a request, so that only the operator is measured.
    pub fn without_manager(mut self) -> Self {
        self.runs_manager = false;
        self
    }

    /// Starts the cluster. The simulated kubelets run on the caller's tokio runtime.
    pub async fn start(self) -> Result<Lab> {
        let read =
            |folder: &Path| crds_in(folder).with_context(|| format!("reading CRDs in {}", folder.display()));
        let crds = self.crd_folder.as_deref().map(read).transpose()?.unwrap_or_default();
        let tools = tokio::task::spawn_blocking(Tools::find).await??;
        // A flag may change what a new API server stores.
        let prepared = self.api_server_args.is_empty().then(|| prepared_data(&tools, &crds)).transpose()?;
        let data = prepared.as_deref().filter(|folder| folder.exists());
        let (plane, client) = ControlPlane::start(tools, data, self.api_server_args).await?;
        let cluster = Arc::new(Cluster::new(plane, client));
        let kubelet = Arc::new(Kubelet::new(cluster.clone(), self.runs_manager));
        let mut tasks = JoinSet::new();
        tasks.spawn(kubelet::run(kubelet.clone()));
        tasks.spawn(hooks::run(cluster.clone()));
        let lab = Lab {
            cluster,
            kubelet,
            operators: Mutex::default(),
            has_crds: self.crd_folder.is_some(),
            tasks: Mutex::new(tasks),
        };

        if data.is_some() {
            lab.until_served(&crds).await?;
        } else {
            lab.apply_crds(crds).await?;
            let plane = &lab.cluster.plane;
            prepared.iter().try_for_each(|folder| plane.etcd.keep_data(&plane.sandbox, folder))?;
        }
        lab.apply_crds(self.extra_crds).await?;
        lab.cluster.plane.start_controllers()?;
        lab.add_namespace(NAMESPACE).await?;
        lab.add_namespace(WORKLOAD_NAMESPACE).await?;
        lab.add_node(NodeSpec::control_plane()).await?;
        Ok(lab)
    }
}

/// Where etcd's data is kept once an API server has stored its own objects and these CRDs. That is a third of the
/// work of starting, so later labs begin with a copy.
fn prepared_data(tools: &Tools, crds: &[Value]) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    for program in ["etcd", "kube-apiserver"].map(|name| tools.path(name)) {
        let file = program.metadata().with_context(|| format!("reading {}", program.display()))?;
        (&program, file.len(), file.modified()?).hash(&mut hasher);
    }
    crds.hash(&mut hasher);
    Ok(workspace_root().join(format!("target/lab/{:016x}", hasher.finish())))
}

fn crds_in(folder: &Path) -> Result<Vec<Value>> {
    let mut crds = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "yaml") {
            crds.extend(read_yaml(path)?);
        }
    }
    Ok(crds)
}

impl Lab {
    /// Starts a cluster with the chart's CRDs.
    pub async fn start() -> Result<Self> {
        Self::builder().start().await
    }

    /// Options for a cluster that differs from [`Lab::start`]'s.
    pub fn builder() -> LabBuilder {
        LabBuilder {
            crd_folder: Some(chart_folder().join("crds")),
            extra_crds: Vec::new(),
            api_server_args: Vec::new(),
            runs_manager: true,
        }
    }

    /// An administrator's client.
    pub fn client(&self) -> Client {
        self.cluster.client.clone()
    }

    /// An administrator's kubeconfig, whose default namespace is [`NAMESPACE`].
    pub fn kubeconfig(&self) -> PathBuf {
        self.cluster.plane.admin_kubeconfig()
    }

    /// A kubeconfig with a token of this ServiceAccount, which must exist.
    pub async fn kubeconfig_for(&self, service_account: &str) -> Result<PathBuf> {
        self.cluster.kubeconfig_for(service_account).await
    }

    /// A kubeconfig with the token that a kubelet would give this pod, which names the pod and its node.
    pub async fn kubeconfig_of_pod(&self, name: &str) -> Result<PathBuf> {
        self.cluster.kubeconfig_of_pod(&serde_json::from_value(self.get("Pod", name).await?)?).await
    }

    /// A client with that token.
    pub async fn client_of_pod(&self, name: &str) -> Result<Client> {
        client_from(&self.kubeconfig_of_pod(name).await?).await
    }

    /// A client with the permissions of this ServiceAccount.
    pub async fn client_for(&self, service_account: &str) -> Result<Client> {
        client_from(&self.kubeconfig_for(service_account).await?).await
    }

    /// The lab's scratch folder, which holds every program's log.
    pub fn folder(&self) -> &Path {
        self.cluster.plane.sandbox.folder()
    }

    /// The programs that the lab runs.
    pub fn tools(&self) -> &Tools {
        &self.cluster.plane.tools
    }

    /// The process ids of etcd and the three Kubernetes servers.
    pub fn control_plane_pids(&self) -> Vec<u32> {
        self.cluster.plane.processes().iter().map(|process| process.pid).collect()
    }

    /// Makes a namespace in which pods can be created at once.
    pub async fn add_namespace(&self, name: &str) -> Result<()> {
        self.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})).await?;
        let metadata = json!({"name": "default", "namespace": name});
        self.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}))
            .await
            .map(drop)
    }

    /// Ends the controller manager and the scheduler, so that many objects can be put in place undisturbed.
    pub async fn stop_controllers(&self) {
        self.cluster.plane.stop_controllers().await;
    }

    /// Starts them again after [`Lab::stop_controllers`]. They act once they have listed everything.
    pub fn start_controllers(&self) -> Result<()> {
        self.cluster.plane.start_controllers()
    }

    /// Kills the API server, starts another on the same port and waits until it is ready.
    pub async fn restart_api_server(&self) -> Result<()> {
        self.cluster.plane.stop_api_server().await?;
        self.cluster.plane.start_api_server().await.map(drop)
    }

    /// Makes the API server hang, with its connections open, until [`Lab::thaw_api_server`].
    pub fn freeze_api_server(&self) {
        self.cluster.plane.signal_api_server(Signal::STOP);
    }

    /// Lets a frozen API server go on.
    pub fn thaw_api_server(&self) {
        self.cluster.plane.signal_api_server(Signal::CONT);
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.diagnostics());
        }
        locked(&self.tasks).abort_all();
        // The aborted tasks hold the cluster until the runtime next runs, which may be never.
        self.cluster.plane.sandbox.clear();
    }
}
