use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use gpu_driver_model::{Claim, Claims, Controller, Phase, Pod};
use k8s_openapi::api::core::v1;
use kube::Client;
use kube::api::{ApiResource, GetParams};
use kube::core::Request;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Instant;

use crate::retry::{is_transient, with_retries};
use crate::watch::{Start, watch_from};
use crate::{Change, RequestError, after, send};

/// The pods of one node, kept current by a watch.
pub struct NodePods {
    pub(crate) client: Client,
    pub(crate) patience: Duration,
    changes: BoxStream<'static, Change<Pod>>,
    /// Sorted by namespace and name.
    pods: Vec<Pod>,
    claims: Claims,
    /// By pod UID: the node labels in the required affinity of the pod's DaemonSet.
    daemon_set_affinities: BTreeMap<String, Vec<String>>,
}

impl NodePods {
    /// Lists the node's pods and starts to watch them. Outages are retried for as long as `patience`.
    pub async fn watch(
        client: &Client,
        node: &str,
        start: Start,
        patience: Duration,
    ) -> Result<Self, RequestError> {
        let kind = ApiResource::erase::<v1::Pod>(&());
        let mut this = Self {
            client: client.clone(),
            patience,
            changes: watch_from(start, client, &kind, None, "", &format!("spec.nodeName={node}")).boxed(),
            pods: Vec::new(),
            claims: Claims::default(),
            daemon_set_affinities: BTreeMap::new(),
        };
        let deadline = after(patience);
        // No timeout is needed here: the watch reports a list that takes too long as a failure.
        while let Some(change) = this.changes.next().await {
            match change {
                Change::Failed(error) if is_transient(&error) && Instant::now() < deadline => {}
                Change::Failed(error) => return Err(error),
                listed => return this.apply(listed).map(|()| this),
            }
        }
        Err(RequestError::TimedOut)
    }

    /// The pods, in a stable order.
    pub fn iter(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter()
    }

    /// The claims that [`Self::read_claims`] has read.
    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    /// Returns when a pod has changed, or at `deadline`.
    pub async fn changed(&mut self, deadline: Instant) -> Result<(), RequestError> {
        let mut next = tokio::time::timeout_at(deadline, self.changes.next()).await.ok();
        while let Some(Some(change)) = next {
            self.apply(change)?;
            next = self.changes.next().now_or_never();
        }
        Ok(())
    }

    /// Reads the claims of the pods, except those already seen allocated. A missing claim holds no GPU.
    pub async fn read_claims(&mut self) -> Result<(), RequestError> {
        let unknown: BTreeSet<_> = self
            .pods
            .iter()
            .filter(|pod| pod.phase != Phase::Finished || pod.terminating)
            .flat_map(|pod| pod.claims.iter().map(|name| (pod.namespace.clone(), name.clone())))
            .filter(|(namespace, name)| self.claims.get(namespace, name).is_none_or(|claim| !claim.allocated))
            .collect();
        for (namespace, name) in unknown {
            let claim = self.find_claim(&namespace, &name).await?.unwrap_or_else(|| {
                let mut missing = Claim::default();
                missing.namespace = namespace;
                missing.name = name;
                // Allocated, but without a GPU. An unallocated claim would count as one that may get a GPU.
                missing.allocated = true;
                missing
            });
            self.claims.insert(claim);
        }
        Ok(())
    }

    /// Tries each API version in turn, since a version that is not served gives 404 just as a missing claim
    /// does.
    async fn find_claim(&mut self, namespace: &str, name: &str) -> Result<Option<Claim>, RequestError> {
        for version in Claim::VERSIONS {
            let path = format!("/apis/resource.k8s.io/{version}/namespaces/{namespace}/resourceclaims");
            if let Some(claim) = get(&self.client, self.patience, &path, name).await? {
                return Ok(Some(claim));
            }
        }
        Ok(None)
    }

    /// Adds to each DaemonSet pod's `selects_on` the labels of its DaemonSet's required node affinity. The
    /// pod itself does not show them, as the DaemonSet controller replaces that affinity with the node's
    /// name. Pods for which `skip` holds are left as they are, which saves a request for each.
    pub async fn read_affinities(&mut self, skip: impl Fn(&Pod) -> bool) -> Result<(), RequestError> {
        let needs_lookup =
            |pod: &&mut Pod| pod.controller == Controller::DaemonSet && pod.driver.is_none() && !skip(pod);
        let pods: Vec<_> = self.pods.iter_mut().filter(needs_lookup).collect();
        for pod in pods {
            if !self.daemon_set_affinities.contains_key(&pod.uid) {
                let keys = affinity_keys(&self.client, self.patience, pod).await?;
                self.daemon_set_affinities.insert(pod.uid.clone(), keys);
            }
            let keys = self.daemon_set_affinities.get(&pod.uid).into_iter().flatten();
            let all: BTreeSet<_> = pod.selects_on.iter().chain(keys).cloned().collect();
            pod.selects_on = all.into_iter().collect();
        }
        Ok(())
    }

    fn apply(&mut self, change: Change<Pod>) -> Result<(), RequestError> {
        match change.into_update() {
            Ok(update) => update.fold_into(&mut self.pods),
            Err(error) if is_transient(&error) => tracing::warn!("watching the node's pods: {error}"),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// The labels for which the pod's DaemonSet demands certain values.
async fn affinity_keys(client: &Client, patience: Duration, pod: &Pod) -> Result<Vec<String>, RequestError> {
    const LONGEST_GENERATED_NAME: usize = 63;
    const TERMS: &str = "/spec/template/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";
    fn items(list: Option<&Value>) -> impl Iterator<Item = &Value> {
        list.and_then(Value::as_array).into_iter().flatten()
    }

    // A pod's name is its DaemonSet's plus a suffix, unless that was too long.
    let owner = if pod.name.len() < LONGEST_GENERATED_NAME {
        pod.name.rsplit_once('-').map(|(owner, _)| owner.to_owned())
    } else {
        let path = format!("/api/v1/namespaces/{}/pods", pod.namespace);
        let whole: Value = get(client, patience, &path, &pod.name).await?.unwrap_or_default();
        let controller =
            items(whole.pointer("/metadata/ownerReferences")).find(|owner| owner["controller"] == true);
        controller.and_then(|owner| owner["name"].as_str()).map(str::to_owned)
    };
    let Some(owner) = owner else { return Ok(Vec::new()) };
    let path = format!("/apis/apps/v1/namespaces/{}/daemonsets", pod.namespace);
    let daemon_set: Value = match get(client, patience, &path, &owner).await {
        // NVIDIA's vGPU and VFIO manager pods need not have this permission.
        Err(error) if error.code() == Some(403) => Value::Null,
        result => result?.unwrap_or_default(),
    };
    let expressions = items(daemon_set.pointer(TERMS)).flat_map(|term| items(term.get("matchExpressions")));
    let demands = expressions.filter(|expression| expression["operator"] == "In");
    Ok(demands.filter_map(|expression| Some(expression["key"].as_str()?.to_owned())).collect())
}

async fn get<T: DeserializeOwned>(
    client: &Client,
    patience: Duration,
    path: &str,
    name: &str,
) -> Result<Option<T>, RequestError> {
    match with_retries(patience, || send(client, Request::new(path).get(name, &GetParams::default()))).await {
        Err(error) if error.code() == Some(404) => Ok(None),
        result => result.map(Some),
    }
}
