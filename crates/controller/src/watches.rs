//! Every watch of the operator, as one stream. Their number does not depend on the cluster's size.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use gpu_driver_api::keys;
use gpu_driver_decide::{Input, ResourceKind, Update};
use gpu_driver_model::{Claim, Named};
use gpu_driver_node::{Change, RequestError, send, watch};
use gpu_driver_render::CompanionKind;
use kube::Client;
use kube::api::{ApiResource, GetParams};
use kube::core::{GroupVersionKind, Request};
use serde::de::{DeserializeOwned, IgnoredAny};

const DISCOVERY_RETRY: Duration = Duration::from_secs(2);

/// What the watches report.
#[derive(Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "nearly all are changes")]
pub enum Observation {
    /// Something to give to the [`Cluster`](gpu_driver_decide::Cluster).
    Changed(Input),
    /// Every watch has now listed. It comes once.
    Synced,
    /// A request failed, and will be tried again.
    Failed {
        /// The plural of the kind, such as `secrets`.
        kind: String,
        /// The cause.
        error: RequestError,
    },
}

/// Lists and watches everything that a decision needs, for ever.
///
/// A kind that may not be listed at the start counts as empty for [`Observation::Synced`], after a
/// [`Observation::Failed`], only if it is named in `dispensable`.
pub fn watch_cluster(
    client: &Client,
    namespace: &str,
    dispensable: &'static [&'static str],
) -> impl Stream<Item = Observation> + Send + use<> {
    let (client, namespace) = (client.clone(), namespace.to_owned());
    let started = stream::unfold(Some(Duration::ZERO), move |pause| {
        let (client, namespace) = (client.clone(), namespace.clone());
        async move {
            tokio::time::sleep(pause?).await;
            Some(match Watches::open(&client, &namespace).await {
                Ok(watches) => (watches.merge(dispensable), None),
                Err(error) => (
                    stream::iter([Observation::Failed { kind: "API groups".into(), error }]).boxed(),
                    Some(DISCOVERY_RETRY),
                ),
            })
        }
    });
    started.flatten()
}

pub(crate) fn kind(group: &str, version: &str, plural: &str) -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, plural), plural)
}

pub(crate) fn crd_kind() -> ApiResource {
    kind("apiextensions.k8s.io", "v1", "customresourcedefinitions")
}

/// What one watch reports, and whether that is a list.
type Report = Result<(Input, bool), RequestError>;

struct Watches<'a> {
    client: &'a Client,
    all: Vec<(ApiResource, BoxStream<'static, Report>)>,
}

impl<'a> Watches<'a> {
    async fn open(client: &'a Client, namespace: &str) -> Result<Self, RequestError> {
        let mut watches = Self { client, all: Vec::new() };
        let (here, named) = (Some(namespace), |name: &str| format!("metadata.name={name}"));
        watches.add(kind("", "v1", "nodes"), None, "", "", Input::Nodes);
        watches.add(kind("", "v1", "pods"), None, "", "", Input::Pods);
        watches.add(kind("policy", "v1", "poddisruptionbudgets"), None, "", "", Input::Budgets);
        watches.add(kind("apps", "v1", "daemonsets"), None, "", "", Input::Outlines);
        watches.add(kind("apps", "v1", "daemonsets"), here, "", "", Input::Sets);
        watches.add(kind("apps", "v1", "controllerrevisions"), here, "", "", Input::Revisions);
        watches.add(kind("", "v1", "configmaps"), here, "", "", Input::ConfigMaps);
        watches.add(kind("", "v1", "secrets"), here, "", "type!=helm.sh/release.v1", Input::Secrets);
        watches.add(kind("", "v1", "namespaces"), None, "", &named(namespace), Input::Namespace);
        watches.add(ResourceKind::NvidiaDriver.api(), None, "", "", Input::Drivers);
        watches.add(ResourceKind::ClusterPolicy.api(), None, "", "", Input::Policies);
        watches.add(ResourceKind::GpuCluster.api(), None, "", "", Input::GpuClusters);
        for resource in ResourceKind::ALL {
            watches.add(crd_kind(), None, "", &named(resource.crd_name()), Input::Schemas);
        }

        for version in Claim::VERSIONS {
            if is_served(client, "resource.k8s.io", version).await? {
                watches.add(kind("resource.k8s.io", version, "resourceclaims"), None, "", "", Input::Claims);
                break;
            }
        }
        let openshift = is_served(client, "config.openshift.io", "v1").await?;
        if openshift {
            watches.add(
                kind("config.openshift.io", "v1", "clusterversions"),
                None,
                "",
                &named("version"),
                Input::ClusterVersion,
            );
            watches.add(
                kind("config.openshift.io", "v1", "proxies"),
                None,
                "",
                &named("cluster"),
                Input::Proxy,
            );
            watches.add(
                kind("image.openshift.io", "v1", "imagestreams"),
                Some("openshift"),
                "",
                &named("driver-toolkit"),
                Input::ImageStream,
            );
        }
        for &companion in CompanionKind::ALL
            .iter()
            .filter(|kind| openshift || **kind != CompanionKind::SecurityContextConstraints)
        {
            let (group, plural) = companion.resource();
            let scope = here.filter(|_| companion.is_namespaced());
            watches.add(kind(group, "v1", plural), scope, keys::MANAGED.0, "", move |update| {
                Input::Companions(companion, update)
            });
        }
        Ok(watches)
    }

    fn add<T>(
        &mut self,
        kind: ApiResource,
        namespace: Option<&str>,
        labels: &str,
        fields: &str,
        input: impl Fn(Update<T>) -> Input + Send + 'static,
    ) where
        T: Named + DeserializeOwned + Clone + Send + 'static,
    {
        let reports = watch(self.client, &kind, namespace, labels, fields).map(move |change| match change {
            Change::Listed(all) => Ok((input(Update::Listed(all)), true)),
            Change::Applied(object) => Ok((input(Update::Applied(object)), false)),
            Change::Deleted(object) => Ok((input(Update::Deleted(object)), false)),
            Change::Failed(error) => Err(error),
        });
        self.all.push((kind, reports.boxed()));
    }

    fn merge(self, dispensable: &'static [&'static str]) -> BoxStream<'static, Observation> {
        let (kinds, reports): (Vec<_>, Vec<_>) = self.all.into_iter().unzip();
        let mut unlisted: BTreeSet<_> = (0..kinds.len()).collect();
        let numbered = reports
            .into_iter()
            .enumerate()
            .map(|(index, reports)| reports.map(move |report| (index, report)));
        let observe = move |(index, report): (usize, Report)| {
            let kind = &kinds[index];
            let (observation, listed) = match report {
                Ok((input, listed)) => (Some(Observation::Changed(input)), listed),
                Err(error) => match error.code() {
                    // The watch has lost its place, and lists again.
                    Some(410) => (None, false),
                    // NVIDIA's older releases have no GPUCluster; a kind that is not installed has no objects.
                    Some(404) if kind.plural != "nvidiadrivers" => (None, true),
                    code => (
                        Some(Observation::Failed { kind: kind.plural.clone(), error }),
                        code == Some(403) && dispensable.contains(&kind.plural.as_str()),
                    ),
                },
            };
            let synced = listed && unlisted.remove(&index) && unlisted.is_empty();
            stream::iter(observation.into_iter().chain(synced.then_some(Observation::Synced)))
        };
        stream::select_all(numbered).flat_map(observe).boxed()
    }
}

async fn is_served(client: &Client, group: &str, version: &str) -> Result<bool, RequestError> {
    match send::<IgnoredAny>(
        client,
        Request::new(format!("/apis/{group}")).get(version, &GetParams::default()),
    )
    .await
    {
        Err(error) if error.code() == Some(404) => Ok(false),
        answer => answer.map(|_| true),
    }
}
