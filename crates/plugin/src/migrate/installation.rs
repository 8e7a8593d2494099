//! What there is of NVIDIA's operator and of ours, and who installed it.

use std::collections::BTreeSet;

use gpu_driver_decide::ResourceKind;
use kube::Client;
use kube::api::ListParams;
use serde_json::Value;

use super::release::{Release, is_theirs};
use crate::fetch::{Collection, items, text};
use crate::{Error, operator};

pub(super) const RELEASE_NAME: &str = "meta.helm.sh/release-name";

pub(super) struct Installation {
    pub(super) namespace: String,
    /// The Deployment of NVIDIA's operator.
    pub(super) theirs: Option<Value>,
    /// Ours, which may only be observing.
    pub(super) ours: Option<Value>,
    pub(super) is_openshift: bool,
    pub(super) resources: Vec<(ResourceKind, Value)>,
    /// Each release that holds NVIDIA's operator, or why they cannot be read.
    pub(super) releases: Result<BTreeSet<Release>, String>,
}

/// What would put NVIDIA's operator back, besides Helm.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Installer<'a> {
    Flux {
        namespace: &'a str,
        name: &'a str,
    },
    ArgoCd {
        application: &'a str,
    },
    Olm {
        version: &'a str,
    },
    FluxKustomization {
        name: &'a str,
    },
    /// A tool has applied what it rendered from the chart, as Argo CD does, or Helm's record is out of sight.
    Unknown,
}

impl Installation {
    pub(super) async fn find(client: &Client, namespace: Option<&str>) -> Result<Self, Error> {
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

        let mut resources = Vec::new();
        for kind in ResourceKind::ALL {
            let all = Collection::of(&kind.api(), None).list(client, ListParams::default()).await;
            resources.extend(
                all.map_err(Error::during(format!("list {}", kind.crd_name())))?
                    .into_iter()
                    .map(|it| (*kind, it)),
            );
        }
        let ours = operator::deployments(client, Some(&namespace))
            .await
            .map_err(Error::during("list deployments"))?;
        let constraints = Collection::v1("security.openshift.io", "securitycontextconstraints", None);
        let is_openshift = constraints.get(client, "privileged").await.is_ok_and(|it| it.is_some());
        let mut found = Self {
            namespace,
            is_openshift,
            theirs: theirs.pop(),
            ours: ours.into_iter().next(),
            resources,
            releases: Ok(BTreeSet::new()),
        };
        found.releases = found.read_releases(client).await;
        Ok(found)
    }

    async fn read_releases(&self, client: &Client) -> Result<BTreeSet<Release>, String> {
        // Flux keeps a release beside its HelmRelease.
        let of_flux = self.installer().and_then(|installer| match installer {
            Installer::Flux { namespace, .. } => Some(namespace),
            _ => None,
        });
        let mut found = BTreeSet::new();
        for namespace in of_flux.into_iter().chain([&*self.namespace]) {
            let latest = ListParams::default().labels("owner=helm,status!=superseded");
            let secrets = Collection::v1("", "secrets", Some(namespace)).list::<Value>(client, latest).await;
            found.extend(secrets.map_err(|error| error.to_string())?.iter().filter_map(Release::in_secret));
        }
        Ok(found)
    }

    /// The releases that have been read, or else the one that the Deployment names.
    pub(super) fn likely_releases(&self) -> BTreeSet<Release> {
        self.releases.clone().unwrap_or_else(|_| {
            let named =
                self.theirs.iter().filter_map(|it| it["metadata"]["annotations"][RELEASE_NAME].as_str());
            named
                .map(|name| Release { namespace: self.namespace.clone(), name: name.into(), wrapper: None })
                .collect()
        })
    }

    pub(super) fn installer(&self) -> Option<Installer<'_>> {
        let meta = &self.theirs.as_ref()?["metadata"];
        let label = |key: &str| meta["labels"][key].as_str();
        let flux = label("helm.toolkit.fluxcd.io/namespace").zip(label("helm.toolkit.fluxcd.io/name"));
        let tracked = meta["annotations"]["argocd.argoproj.io/tracking-id"].as_str();
        let application =
            tracked.and_then(|id| id.split(':').next()).or(label("argocd.argoproj.io/instance"));
        let version =
            items(&meta["ownerReferences"]).iter().find(|owner| owner["kind"] == "ClusterServiceVersion");
        let lacks_release =
            label("app.kubernetes.io/managed-by") == Some("Helm") && self.likely_releases().is_empty();
        flux.map(|(namespace, name)| Installer::Flux { namespace, name })
            .or(application.map(|application| Installer::ArgoCd { application }))
            .or(version.map(|owner| Installer::Olm { version: text(&owner["name"]) }))
            .or(label("kustomize.toolkit.fluxcd.io/name").map(|name| Installer::FluxKustomization { name }))
            .or(lacks_release.then_some(Installer::Unknown))
    }
}
