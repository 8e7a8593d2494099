//! Reading the cluster as the operator does, with a person's rights.

use std::pin::pin;
use std::sync::LazyLock;

use futures::StreamExt;
use gpu_driver_api::keys;
use gpu_driver_decide::Site;
use gpu_driver_model::pod_spec;
use gpu_driver_node::{RequestError, send};
use gpu_driver_render::components::PART_LABEL;
use gpu_driver_watch::{COMPONENT_KINDS, Observation, watch_cluster};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use kube::api::ListParams;
use kube::core::Request;
use kube::{Client, ResourceExt};
use serde::de::DeserializeOwned;

use crate::drivers::{self, List};
use crate::{Error, Snapshot};

pub(crate) const OPERATOR_SELECTOR: &str = "app.kubernetes.io/component=gpu-driver-operator";
/// A placeholder for driver-manager's image when the cluster does not show it. No decision about a node
/// depends on it.
const SOME_MANAGER: &str = "gpu-driver-operator";
/// Kinds that people with view-only rights often cannot list, besides [`COMPONENT_KINDS`]. Only Secrets, Jobs,
/// ResourceClaims and ResourceSlices affect what happens to a node, and reports say when those were hidden.
const DISPENSABLE: &[&str] = &[
    "secrets",
    "resourceclaims",
    "jobs",
    "customresourcedefinitions",
    "namespaces",
    "serviceaccounts",
    "roles",
    "rolebindings",
    "clusterroles",
    "clusterrolebindings",
    "securitycontextconstraints",
];

static ALL_DISPENSABLE: LazyLock<Vec<&str>> = LazyLock::new(|| [DISPENSABLE, COMPONENT_KINDS].concat());

impl Snapshot {
    /// Lists everything that the operator watches. Without `namespace`, the operator's is looked up.
    pub async fn load(client: &Client, namespace: Option<&str>) -> Result<Self, Error> {
        let namespace = match namespace {
            Some(namespace) => namespace.to_owned(),
            None => find_namespace(client).await?,
        };
        let deployed = list::<Deployment>(client, Some(&namespace), "deployments", OPERATOR_SELECTOR).await;
        let site = deployed.ok().and_then(|all| site_of(all.first()?, &namespace));
        let site_guessed = site.is_none();
        let site = match site {
            Some(site) => site,
            None => guess_site(client, &namespace).await?,
        };
        let mut snapshot = Self::load_for(client, site).await?;
        snapshot.site_guessed = site_guessed;
        let reported = snapshot.drivers().find_map(|driver| driver.status?.namespace);
        match reported.filter(|reported| *reported != namespace && site_guessed) {
            Some(reported) => Err(Error::NotFound(format!(
                "the operator runs in namespace {reported}, not in {namespace}; leave out -n"
            ))),
            None => Ok(snapshot),
        }
    }

    /// Lists everything that an operator with these settings would watch.
    pub(crate) async fn load_for(client: &Client, site: Site) -> Result<Self, Error> {
        let mut observations = pin!(watch_cluster(client, &site.namespace, &ALL_DISPENSABLE));
        let mut snapshot = Self::new(site);
        loop {
            match observations.next().await {
                Some(Observation::Changed(input)) => snapshot.apply(input),
                Some(Observation::Failed { kind, error }) => snapshot.do_without(&kind, error)?,
                Some(Observation::Synced) | None => return Ok(snapshot),
                Some(_) => {}
            }
        }
    }

    fn do_without(&mut self, kind: &str, error: RequestError) -> Result<(), Error> {
        if error.code() != Some(403) || !ALL_DISPENSABLE.contains(&kind) {
            return Err(Error::during(format!("list and watch {kind}"))(error));
        }
        let is_new = self.hidden.insert(kind.into());
        let note = match kind {
            "resourceclaims" => {
                "you may not list ResourceClaims, so every pod with a claim counts as a GPU pod"
            }
            "jobs" => "you may not list Jobs, so those that an eviction would fail are not known",
            _ => return Ok(()),
        };
        self.notes.extend(is_new.then(|| note.into()));
        Ok(())
    }
}

async fn list<T: DeserializeOwned>(
    client: &Client,
    namespace: Option<&str>,
    plural: &str,
    labels: &str,
) -> Result<Vec<T>, Error> {
    let scope = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    let request =
        Request::new(format!("/apis/apps/v1{scope}/{plural}")).list(&ListParams::default().labels(labels));
    Ok(send::<List<T>>(client, request).await.map_err(Error::during(format!("list {plural}")))?.items)
}

async fn find_namespace(client: &Client) -> Result<String, Error> {
    if let Some(namespace) =
        drivers::list(client).await?.into_iter().find_map(|driver| driver.status?.namespace)
    {
        return Ok(namespace);
    }
    let deployed =
        list::<Deployment>(client, None, "deployments", OPERATOR_SELECTOR).await.unwrap_or_default();
    deployed.into_iter().find_map(|deployment| deployment.metadata.namespace).ok_or_else(|| {
        Error::NotFound("no resource's status names the operator's namespace; give it with -n".into())
    })
}

/// The operator's settings, from the environment of its Deployment.
pub(crate) fn site_of(deployment: &Deployment, namespace: &str) -> Option<Site> {
    let containers = &deployment.spec.as_ref()?.template.spec.as_ref()?.containers;
    let env = |name: &str| {
        let mut all = containers.iter().flat_map(|container| container.env.iter().flatten());
        all.find(|variable| variable.name == name)
            .and_then(|variable| variable.value.clone())
            .unwrap_or_default()
    };
    Some(Site::from_environment(namespace, env)).filter(|site| !site.manager_image.is_empty())
}

/// The settings of an operator that runs some other way, or whose Deployment may not be read.
async fn guess_site(client: &Client, namespace: &str) -> Result<Site, Error> {
    let sets = list::<DaemonSet>(client, Some(namespace), "daemonsets", "").await?;
    let mut init_containers = sets.iter().filter_map(|set| pod_spec(set)?.init_containers.as_ref()).flatten();
    let manager = init_containers.find(|container| container.name == keys::MANAGER_CONTAINER);
    let mut site = Site::new(namespace, manager.and_then(|it| it.image.as_deref()).unwrap_or(SOME_MANAGER));

    // A component whose spec names no image runs the operator's default.
    let image_of = |component: &str| {
        let set = sets.iter().find(|set| set.labels().get(PART_LABEL).is_some_and(|it| it == component));
        set.and_then(|set| pod_spec(set)?.containers.first()?.image.clone()).unwrap_or_default()
    };
    let images = &mut site.default_images;
    images.toolkit = image_of("toolkit");
    images.device_plugin = image_of("devicePlugin");
    images.gfd = image_of("gfd");
    images.dcgm = image_of("dcgm");
    images.dcgm_exporter = image_of("dcgmExporter");
    images.mig_manager = image_of("migManager");
    images.dra_driver = image_of("draDriver");
    images.vfio_manager = image_of("vfioManager");
    images.vgpu_device_manager = image_of("vgpuDeviceManager");
    images.sandbox_device_plugin = image_of("sandboxDevicePlugin");
    images.kata_sandbox_device_plugin = image_of("kataSandboxDevicePlugin");
    images.cc_manager = image_of("ccManager");
    Ok(site)
}
