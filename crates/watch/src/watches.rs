//! Every watch of the operator, as one stream. Their number does not depend on the cluster's size.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use gpu_driver_api::keys;
use gpu_driver_decide::{Input, ResourceKind, Update};
use gpu_driver_model::{Claim, Named};
use gpu_driver_node::{RequestError, send, watch};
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
/// `namespace` is the operator's. `dispensable` has the plurals of kinds that the caller can do without: if
/// listing one of them is forbidden, that is reported, but does not hold up [`Observation::Synced`].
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

/// The collection with this plural name, as far as its URL goes. The core group is empty.
pub fn api_resource(group: &str, version: &str, plural: &str) -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, plural), plural)
}

/// Which objects of a kind are watched. An empty selector selects all.
#[derive(Default)]
struct Scope<'a> {
    namespace: Option<&'a str>,
    labels: &'a str,
    fields: String,
}

impl<'a> Scope<'a> {
    fn all() -> Self {
        Self::default()
    }

    fn within(namespace: &'a str) -> Self {
        Self { namespace: Some(namespace), ..Self::all() }
    }

    fn named(name: &str) -> Self {
        Self { fields: format!("metadata.name={name}"), ..Self::all() }
    }
}

/// What one watch reports.
struct Report {
    input: Input,
    is_list: bool,
}

struct Watches<'a> {
    client: &'a Client,
    all: Vec<(ApiResource, BoxStream<'static, Result<Report, RequestError>>)>,
}

impl<'a> Watches<'a> {
    async fn open(client: &'a Client, namespace: &str) -> Result<Self, RequestError> {
        let mut watches = Self { client, all: Vec::new() };
        watches.add_built_in_kinds(namespace);
        watches.add_custom_resources();
        for version in Claim::VERSIONS {
            if is_served(client, "resource.k8s.io", version).await? {
                let claims = api_resource("resource.k8s.io", version, "resourceclaims");
                watches.add(claims, Scope::all(), Input::Claims);
                break;
            }
        }
        let openshift = is_served(client, "config.openshift.io", "v1").await?;
        if openshift {
            watches.add_openshift_kinds();
        }
        watches.add_companions(namespace, openshift);
        Ok(watches)
    }

    fn add_built_in_kinds(&mut self, namespace: &str) {
        let v1 = |group, plural| api_resource(group, "v1", plural);
        let not_helm_releases =
            Scope { fields: "type!=helm.sh/release.v1".into(), ..Scope::within(namespace) };
        self.add(v1("", "nodes"), Scope::all(), Input::Nodes);
        self.add(v1("", "pods"), Scope::all(), Input::Pods);
        self.add(v1("policy", "poddisruptionbudgets"), Scope::all(), Input::Budgets);
        self.add(v1("apps", "daemonsets"), Scope::all(), Input::Outlines);
        self.add(v1("apps", "daemonsets"), Scope::within(namespace), Input::Sets);
        self.add(v1("apps", "controllerrevisions"), Scope::within(namespace), Input::Revisions);
        self.add(v1("", "configmaps"), Scope::within(namespace), Input::ConfigMaps);
        self.add(v1("", "secrets"), not_helm_releases, Input::Secrets);
        self.add(v1("", "namespaces"), Scope::named(namespace), Input::Namespace);
    }

    fn add_custom_resources(&mut self) {
        self.add(ResourceKind::NvidiaDriver.api(), Scope::all(), Input::Drivers);
        self.add(ResourceKind::ClusterPolicy.api(), Scope::all(), Input::Policies);
        self.add(ResourceKind::GpuCluster.api(), Scope::all(), Input::GpuClusters);
        for resource in ResourceKind::ALL {
            let crds = api_resource("apiextensions.k8s.io", "v1", "customresourcedefinitions");
            self.add(crds, Scope::named(resource.crd_name()), Input::Schemas);
        }
    }

    fn add_openshift_kinds(&mut self) {
        let config = |plural| api_resource("config.openshift.io", "v1", plural);
        self.add(config("clusterversions"), Scope::named("version"), Input::ClusterVersion);
        self.add(config("proxies"), Scope::named("cluster"), Input::Proxy);
        let driver_toolkit = Scope { namespace: Some("openshift"), ..Scope::named("driver-toolkit") };
        self.add(
            api_resource("image.openshift.io", "v1", "imagestreams"),
            driver_toolkit,
            Input::ImageStream,
        );
    }

    /// The objects that the operator writes beside DaemonSets, such as ServiceAccounts and Roles.
    fn add_companions(&mut self, namespace: &str, openshift: bool) {
        for &companion in CompanionKind::ALL {
            if companion > CompanionKind::SecurityContextConstraints
                || (companion == CompanionKind::SecurityContextConstraints && !openshift)
            {
                continue;
            }
            let (group, plural) = companion.resource();
            let namespace = companion.is_namespaced().then_some(namespace);
            let ours = Scope { namespace, labels: keys::MANAGED.0, ..Scope::all() };
            self.add(api_resource(group, "v1", plural), ours, move |update| {
                Input::Companions(companion, update)
            });
        }
    }

    fn add<T>(&mut self, kind: ApiResource, scope: Scope, input: impl Fn(Update<T>) -> Input + Send + 'static)
    where
        T: Named + DeserializeOwned + Clone + Send + 'static,
    {
        let changes = watch(self.client, &kind, scope.namespace, scope.labels, &scope.fields);
        let reports = changes.map(move |change| {
            let update = change.into_update()?;
            let is_list = matches!(update, Update::Listed(_));
            Ok(Report { input: input(update), is_list })
        });
        self.all.push((kind, reports.boxed()));
    }

    /// All reports as one stream, with [`Observation::Synced`] after the last watch's first list.
    fn merge(self, dispensable: &'static [&'static str]) -> BoxStream<'static, Observation> {
        let (kinds, reports): (Vec<_>, Vec<_>) = self.all.into_iter().unzip();
        let mut unlisted: BTreeSet<_> = (0..kinds.len()).collect();
        let numbered = reports
            .into_iter()
            .enumerate()
            .map(|(index, reports)| reports.map(move |report| (index, report)));
        let observe = move |(index, report): (usize, Result<Report, RequestError>)| {
            let plural = &kinds[index].plural;
            let (observation, counts_as_listed) = match report {
                Ok(Report { input, is_list }) => (Some(Observation::Changed(input)), is_list),
                Err(error) => match error.code() {
                    // The API server no longer has the version that the watch had reached. The watch lists again.
                    Some(410) => (None, false),
                    // NVIDIA's older releases have no GPUCluster; a kind that is not installed has no objects.
                    Some(404) if plural != "nvidiadrivers" => (None, true),
                    code => (
                        Some(Observation::Failed { kind: plural.clone(), error }),
                        code == Some(403) && dispensable.contains(&plural.as_str()),
                    ),
                },
            };
            let synced = counts_as_listed && unlisted.remove(&index) && unlisted.is_empty();
            stream::iter(observation.into_iter().chain(synced.then_some(Observation::Synced)))
        };
        stream::select_all(numbered).flat_map(observe).boxed()
    }
}

/// Whether the cluster has this version of an API group.
async fn is_served(client: &Client, group: &str, version: &str) -> Result<bool, RequestError> {
    let request = Request::new(format!("/apis/{group}")).get(version, &GetParams::default());
    match send::<IgnoredAny>(client, request).await {
        Err(error) if error.code() == Some(404) => Ok(false),
        answer => answer.map(|_| true),
    }
}
