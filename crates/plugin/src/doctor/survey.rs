//! Reading what the checks need. Unlike a [`Snapshot`](crate::Snapshot), it can do without any kind.

use gpu_driver_api::{ClusterPolicy, GpuCluster, NvidiaDriver};
use gpu_driver_decide::{Resource, ResourceKind, Site, WatchedDaemonSet};
use gpu_driver_model::{DaemonSetOutline, Node, Pod};
use gpu_driver_node::RequestError;
use gpu_driver_placement::active_policy;
use kube::Client;
use kube::api::ListParams;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::dry_run::DryRun;
use crate::fetch::{Collection, server_version};
use crate::load::site_of;
use crate::{Error, OperatorStatus, operator};

/// Stands for every image that only the chart's values will name. No check depends on it.
const SOME_IMAGE: &str = "registry.example/gpu-driver-operator:0";

/// What was read, or which right is missing.
pub(super) type Seen<T> = Result<T, String>;

pub(super) struct Survey {
    pub(super) namespace: String,
    pub(super) operator: OperatorStatus,
    /// The operator's Deployment, if it has one that may be read.
    pub(super) deployment: Option<Value>,
    pub(super) namespace_object: Seen<Option<Value>>,
    /// Those of the three that are installed.
    pub(super) crds: Seen<Vec<Value>>,
    pub(super) resources: Seen<Resources>,
    pub(super) nodes: Seen<Vec<Node>>,
    pub(super) all_daemon_sets: Seen<Vec<DaemonSetOutline>>,
    /// Those of other namespaces that have to do with GPUs.
    pub(super) others_pods: Seen<Vec<Pod>>,
    // The rest is of the operator's namespace.
    pub(super) daemon_sets: Vec<WatchedDaemonSet>,
    pub(super) pods: Seen<Vec<Pod>>,
    pub(super) quotas: Seen<Vec<Value>>,
    pub(super) limit_ranges: Vec<Value>,
    pub(super) dry_run: DryRun,
}

#[derive(Clone, Default)]
pub(super) struct Resources {
    pub(super) drivers: Vec<Resource<NvidiaDriver>>,
    pub(super) policies: Vec<Resource<ClusterPolicy>>,
    pub(super) gpu_clusters: Vec<Resource<GpuCluster>>,
}

impl Resources {
    pub(super) fn is_configured(&self) -> bool {
        !self.policies.is_empty() || !self.gpu_clusters.is_empty()
    }

    pub(super) fn policy(&self) -> Option<&ClusterPolicy> {
        active_policy(self.policies.iter().map(|policy| &policy.object))
    }
}

impl Survey {
    pub(super) async fn take(client: &Client, namespace: Option<&str>) -> Result<Self, Error> {
        server_version(client).await?;
        let namespace = operator::namespace(client, namespace).await?;
        let own = |group, plural| Collection::v1(group, plural, Some(&namespace));
        let in_own = |kind: &str| format!("{kind} in namespace {namespace}");
        let namespace_object = Collection::v1("", "namespaces", None).get(client, &namespace).await;
        let deployments = operator::deployments(client, Some(&namespace)).await;
        let daemon_sets = list(client, own("apps", "daemonsets"), &in_own("DaemonSets")).await?;
        let limit_ranges = list(client, own("", "limitranges"), &in_own("LimitRanges")).await?;
        Ok(Self {
            operator: OperatorStatus::look_up(client, &namespace).await,
            deployment: deployments.ok().and_then(|mut all| all.pop()),
            namespace_object: seen(&format!("read namespace {namespace}"), namespace_object)?,
            crds: read_crds(client).await?,
            resources: read_resources(client).await?,
            nodes: list(client, Collection::v1("", "nodes", None), "nodes").await?,
            all_daemon_sets: list(client, Collection::v1("apps", "daemonsets", None), "all DaemonSets")
                .await?,
            others_pods: read_others_pods(client, &namespace).await?,
            daemon_sets: daemon_sets.unwrap_or_default(),
            pods: list(client, own("", "pods"), &in_own("pods")).await?,
            quotas: list(client, own("", "resourcequotas"), &in_own("ResourceQuotas")).await?,
            limit_ranges: limit_ranges.unwrap_or_default(),
            dry_run: DryRun::NotMade("no driver pod could be made up".into()),
            namespace: namespace.clone(),
        })
    }

    /// An operator that only observes is a trial before the install.
    pub(super) fn is_installed(&self) -> bool {
        self.deployment.as_ref().is_some_and(|it| !operator::has_flag(it, "observe"))
    }

    /// The operator's settings, or likely ones.
    pub(super) fn site(&self) -> Site {
        let deployment = self.deployment.as_ref().and_then(|it| Deserialize::deserialize(it).ok());
        deployment.and_then(|it| site_of(&it, &self.namespace)).unwrap_or_else(|| {
            let is_image = |variable: &str| {
                variable == "DRIVER_MANAGER_IMAGE"
                    || variable.starts_with("DEFAULT_") && variable.ends_with("_IMAGE")
            };
            Site::from_environment(&self.namespace, |it| if is_image(it) { SOME_IMAGE } else { "" }.into())
        })
    }
}

/// A missing right spoils some checks. Any other failure spoils the command.
fn seen<T>(action: &str, answer: Result<T, RequestError>) -> Result<Seen<T>, Error> {
    match answer {
        Err(error) if error.code() == Some(403) => Ok(Err(format!("you may not {action}"))),
        answer => answer.map(Ok).map_err(Error::during(action)),
    }
}

async fn list<T: DeserializeOwned>(
    client: &Client,
    kind: Collection,
    what: &str,
) -> Result<Seen<Vec<T>>, Error> {
    seen(&format!("list {what}"), kind.list(client, ListParams::default()).await)
}

async fn read_others_pods(client: &Client, namespace: &str) -> Result<Seen<Vec<Pod>>, Error> {
    let matters = |pod: &Pod| {
        pod.namespace != namespace
            && (pod.requests_gpu || pod.expects_visible_devices || pod.shows_gpu_sharing)
    };
    let all = Collection::v1("", "pods", None);
    seen(
        "list all pods",
        all.list_trimmed(client, ListParams::default(), |pod| Some(pod).filter(matters)).await,
    )
}

async fn read_crds(client: &Client) -> Result<Seen<Vec<Value>>, Error> {
    let read = async {
        let mut installed = Vec::new();
        for kind in ResourceKind::ALL {
            installed.extend(Collection::crds().get(client, kind.crd_name()).await?);
        }
        Ok(installed)
    };
    seen("read CustomResourceDefinitions", read.await)
}

async fn read_resources(client: &Client) -> Result<Seen<Resources>, Error> {
    let (of, all) = (|kind: ResourceKind| Collection::of(&kind.api(), None), ListParams::default);
    let read = async {
        Ok(Resources {
            drivers: of(ResourceKind::NvidiaDriver).list(client, all()).await?,
            policies: of(ResourceKind::ClusterPolicy).list(client, all()).await?,
            gpu_clusters: of(ResourceKind::GpuCluster).list(client, all()).await?,
        })
    };
    seen("list NVIDIADrivers, ClusterPolicies and GPUClusters", read.await)
}
