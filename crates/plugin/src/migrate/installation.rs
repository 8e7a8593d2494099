//! What there is of NVIDIA's operator and of ours.

use std::collections::BTreeSet;

use gpu_driver_decide::{ResourceId, ResourceKind};
use kube::Client;
use kube::api::ListParams;
use serde_json::Value;

use super::installer::Installer;
use super::release::{DISCOVERY, NVIDIA, OURS, Release, SAVED_RELEASE, is_from_chart, is_theirs, release_of};
use crate::fetch::{Collection, name_of, text};
use crate::{Error, operator};

#[derive(Default)]
pub(super) struct Installation {
    pub(super) namespace: String,
    /// The Deployment of NVIDIA's operator.
    pub(super) theirs: Option<Value>,
    /// Ours, which may only be observing.
    pub(super) ours: Option<Value>,
    pub(super) is_openshift: bool,
    pub(super) resources: Vec<(ResourceKind, Value)>,
    /// Those of the namespace that either operator's chart has made.
    pub(super) config_maps: Vec<Value>,
    /// The workers of Node Feature Discovery, in any namespace.
    pub(super) discovery: Vec<Value>,
    /// The latest revision of each release of the namespace.
    pub(super) releases: Vec<Release>,
    /// NVIDIA's release, as it was before an earlier migration.
    pub(super) saved: Option<Release>,
    /// Why the releases cannot be read.
    pub(super) hidden_releases: Option<String>,
}

impl Installation {
    pub(super) async fn find(client: &Client, namespace: Option<&str>) -> Result<Self, Error> {
        let (namespace, theirs) = find_theirs(client, namespace).await?;
        let mut resources = Vec::new();
        for kind in ResourceKind::ALL {
            let all = Collection::of(&kind.api(), None).list(client, ListParams::default()).await;
            let all = all.map_err(Error::during(format!("list {}", kind.crd_name())))?;
            resources.extend(all.into_iter().map(|it| (*kind, it)));
        }
        let ours = operator::deployments(client, Some(&namespace)).await;
        let ours = ours.map_err(Error::during("list deployments"))?.into_iter().next();
        let constraints = Collection::v1("security.openshift.io", "securitycontextconstraints", None);
        let is_openshift = constraints.get(client, "privileged").await.is_ok_and(|it| it.is_some());

        let config_maps = Collection::v1("", "configmaps", Some(&namespace));
        let of_charts = ListParams::default().labels("helm.sh/chart");
        let config_maps =
            config_maps.list_trimmed(client, of_charts, |it| Some(it).filter(is_from_either_chart));
        let config_maps = config_maps.await.map_err(Error::during("list configmaps"))?;
        let daemon_sets = Collection::v1("apps", "daemonsets", None);
        let discovery =
            daemon_sets.list_trimmed(client, ListParams::default(), |it| Some(it).filter(is_discovery));
        let discovery = discovery.await.map_err(Error::during("list daemonsets"))?;

        let mut found = Self {
            namespace,
            theirs,
            ours,
            is_openshift,
            resources,
            config_maps,
            discovery,
            ..Self::default()
        };
        found.hidden_releases = found.read_releases(client).await.err().map(|error| error.to_string());
        Ok(found)
    }

    async fn read_releases(&mut self, client: &Client) -> Result<(), gpu_driver_node::RequestError> {
        // Flux keeps a release beside its HelmRelease.
        let installers =
            [&self.theirs, &self.ours].into_iter().flatten().filter_map(|it| Installer::of(it, true));
        let of_flux = installers.filter_map(|installer| match installer {
            Installer::Flux { namespace, .. } => Some(namespace.to_owned()),
            _ => None,
        });
        for namespace in of_flux.chain([self.namespace.clone()]).collect::<BTreeSet<_>>() {
            let latest = ListParams::default().labels("owner=helm,status!=superseded");
            let secrets =
                Collection::v1("", "secrets", Some(&namespace)).list::<Value>(client, latest).await?;
            self.releases.extend(secrets.iter().filter_map(Release::in_secret));
        }
        self.releases
            .sort_by_key(|it| (it.namespace.clone(), it.name.clone(), std::cmp::Reverse(it.revision)));
        self.releases.dedup_by_key(|it| (it.namespace.clone(), it.name.clone()));
        let saved = Collection::v1("", "secrets", Some(&self.namespace)).get(client, SAVED_RELEASE).await?;
        self.saved = saved.as_ref().and_then(Release::in_secret);
        Ok(())
    }

    pub(super) fn expect_resources(&self) -> Result<(), Error> {
        if self.resources.is_empty() {
            let problem = "there is no ClusterPolicy, GPUCluster or NVIDIADriver; check --context, or just install the chart";
            return Err(Error::NotFound(problem.into()));
        }
        Ok(())
    }

    pub(super) fn their_release(&self) -> Option<&Release> {
        self.releases.iter().find(|it| it.is_theirs)
    }

    /// The release of NVIDIA's own chart, as it is or as it was before the migration.
    pub(super) fn former_release(&self) -> Option<&Release> {
        self.their_release().or(self.saved.as_ref()).filter(|it| !it.is_wrapper())
    }

    pub(super) fn our_release(&self) -> Option<&Release> {
        self.releases.iter().find(|it| it.chart == OURS)
    }

    pub(super) fn our_release_name(&self) -> &str {
        self.our_release().map_or(OURS, |it| &it.name)
    }

    /// The resource of this kind that a chart makes, if it did make it. Others have an owner of their own.
    pub(super) fn of_chart(&self, kind: ResourceKind) -> Option<&Value> {
        let named =
            |name| self.resources.iter().find(|(it, resource)| *it == kind && name_of(resource) == name);
        match kind {
            ResourceKind::ClusterPolicy => named("cluster-policy").filter(|(_, it)| is_from_either_chart(it)),
            ResourceKind::NvidiaDriver => named("default").filter(|(_, it)| self.came_with_the_others(it)),
            _ => named("gpu-cluster").filter(|(_, it)| is_from_either_chart(it)),
        }
        .map(|(_, resource)| resource)
    }

    /// A ClusterPolicy or GPUCluster that a chart has made.
    pub(super) fn stack_of_chart(&self) -> Option<&Value> {
        self.of_chart(ResourceKind::ClusterPolicy).or_else(|| self.of_chart(ResourceKind::GpuCluster))
    }

    /// Neither chart labels its NVIDIADriver, so the tool that applied it must tell.
    fn came_with_the_others(&self, driver: &Value) -> bool {
        self.stack_of_chart().is_some_and(|stack| {
            let is_of_helm = driver["metadata"]["labels"]["app.kubernetes.io/managed-by"] == "Helm";
            // A hand-over that was interrupted has left them in the releases of two operators.
            let is_operators =
                |name| self.releases.iter().any(|it| it.name == name && (it.is_theirs || it.chart == OURS));
            let release = release_of(driver);
            let in_same_release = release == release_of(stack) || release.is_some_and(is_operators);
            let installer = Installer::of(driver, true);
            (is_of_helm && in_same_release)
                || (installer.is_some() && installer == Installer::of(stack, true))
        })
    }

    /// Whether a chart has made resources that our release does not have yet.
    pub(super) fn has_resources_to_adopt(&self) -> bool {
        self.stack_of_chart().is_some_and(|stack| match self.our_release() {
            Some(release) => {
                !(release.is_deployed && release.has_resources && release_of(stack) == Some(&release.name))
            }
            None => !(self.ours.is_some() && is_from_chart(stack, OURS)),
        })
    }

    pub(super) fn resource_ids(&self) -> impl Iterator<Item = ResourceId> {
        self.resources.iter().map(|(kind, it)| ResourceId { kind: *kind, name: name_of(it).into() })
    }
}

/// The operators' namespace, and the Deployment of NVIDIA's.
async fn find_theirs(client: &Client, namespace: Option<&str>) -> Result<(String, Option<Value>), Error> {
    let given = match namespace {
        Some(_) => Some(operator::namespace(client, namespace).await?),
        None => None,
    };
    let deployments = Collection::v1("apps", "deployments", given.as_deref());
    let theirs =
        deployments.list_trimmed(client, ListParams::default(), |it| Some(it).filter(is_theirs)).await;
    let mut theirs: Vec<Value> = theirs.map_err(Error::during("list deployments"))?;
    let namespaces: BTreeSet<_> =
        theirs.iter().map(|it| text(&it["metadata"]["namespace"]).to_owned()).collect();
    if namespaces.len() > 1 {
        let all = Vec::from_iter(namespaces).join(", ");
        return Err(Error::NotFound(format!(
            "NVIDIA's operator is in several namespaces; name one with -n: {all}"
        )));
    }
    let namespace =
        operator::namespace(client, namespaces.first().or(given.as_ref()).map(String::as_str)).await?;
    Ok((namespace, theirs.pop()))
}

fn is_from_either_chart(object: &Value) -> bool {
    is_from_chart(object, NVIDIA) || is_from_chart(object, OURS)
}

fn is_discovery(daemon_set: &Value) -> bool {
    name_of(daemon_set).contains("nfd-worker")
        || name_of(daemon_set).contains(DISCOVERY)
        || daemon_set["metadata"]["labels"]["app.kubernetes.io/name"] == DISCOVERY
}
