//! Every watch of the operator, as one stream. Their number does not depend on the cluster's size.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use gpu_driver_api::keys;
use gpu_driver_decide::{Input, ResourceKind, Update};
use gpu_driver_model::{Claim, GpuSlice, Named, NodeMaintenance};
use gpu_driver_node::{RequestError, send, watch};
use gpu_driver_render::CompanionKind;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use kube::Client;
use kube::api::{ApiResource, GetParams};
use kube::core::Request;
use serde::de::DeserializeOwned;

use crate::kind::api_resource;
use crate::optional::while_installed;
use crate::report::Report;

const DRA: &str = "resource.k8s.io";
const DISCOVERY_RETRY: Duration = Duration::from_secs(2);

/// The plurals of the kinds that only components need. Drivers can be managed without the right to list them.
pub const COMPONENT_KINDS: &[&str] = &[
    "services",
    "servicemonitors",
    "nodemaintenances",
    "deployments",
    "runtimeclasses",
    "deviceclasses",
    "resourceclaimtemplates",
    "resourceslices",
    "validatingadmissionpolicies",
    "validatingadmissionpolicybindings",
];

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

struct Watches<'a> {
    client: &'a Client,
    /// What the cluster serves, to report before all else.
    discovered: Vec<Input>,
    all: Vec<(ApiResource, BoxStream<'static, Result<Report, RequestError>>)>,
}

impl<'a> Watches<'a> {
    async fn open(client: &'a Client, namespace: &str) -> Result<Self, RequestError> {
        let mut watches = Self { client, discovered: Vec::new(), all: Vec::new() };
        watches.add_built_in_kinds(namespace);
        watches.add_custom_resources();
        for version in Claim::VERSIONS {
            if served_kinds(client, DRA, version).await?.is_some() {
                watches.add_dra_kinds(version, namespace);
                break;
            }
        }
        let admission = served_kinds(client, "admissionregistration.k8s.io", "v1").await?;
        watches.add_component_kinds(namespace, &admission.unwrap_or_default());
        let openshift = served_kinds(client, "config.openshift.io", "v1").await?.is_some();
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
        self.add(v1("batch", "jobs"), Scope::all(), Input::Jobs);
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
        for &kind in CompanionKind::ALL.iter().filter(|kind| !COMPONENT_KINDS.contains(&kind.resource().1)) {
            if kind != CompanionKind::SecurityContextConstraints || openshift {
                self.add_companion(kind, "v1", namespace, keys::MANAGED.0);
            }
        }
    }

    /// These are watched whoever has made them, so that someone else's object is seen before it is written over.
    /// `admission_kinds` are those of `admissionregistration.k8s.io`, which has no policies before Kubernetes 1.30.
    fn add_component_kinds(&mut self, namespace: &str, admission_kinds: &[String]) {
        for kind in [CompanionKind::Service, CompanionKind::Deployment, CompanionKind::RuntimeClass] {
            self.add_companion(kind, "v1", namespace, "");
        }
        for kind in
            [CompanionKind::ValidatingAdmissionPolicy, CompanionKind::ValidatingAdmissionPolicyBinding]
        {
            if admission_kinds.iter().any(|plural| plural == kind.resource().1) {
                self.add_companion(kind, "v1", namespace, "");
            }
        }
        let (group, plural) = CompanionKind::ServiceMonitor.resource();
        self.add_optional(api_resource(group, "v1", plural), Some(namespace), |update| match update {
            Some(update) => Input::Companions(CompanionKind::ServiceMonitor, update),
            None => Input::NotServed(CompanionKind::ServiceMonitor),
        });
        let (group, version, plural) = NodeMaintenance::API;
        self.add_optional(api_resource(group, version, plural), None, Input::NodeMaintenances);
    }

    fn add_optional<T>(
        &mut self,
        kind: ApiResource,
        namespace: Option<&str>,
        input: fn(Option<Update<T>>) -> Input,
    ) where
        T: Named + DeserializeOwned + Clone + Send + 'static,
    {
        let reports = while_installed(self.client, &kind, namespace, input);
        self.all.push((kind, reports));
    }

    fn add_dra_kinds(&mut self, version: &'static str, namespace: &str) {
        self.add(api_resource(DRA, version, "resourceclaims"), Scope::all(), Input::Claims);
        let of_gpus = Scope { fields: GpuSlice::FIELDS.into(), ..Scope::all() };
        self.add(api_resource(DRA, version, "resourceslices"), of_gpus, Input::Slices);
        for kind in [CompanionKind::DeviceClass, CompanionKind::ResourceClaimTemplate] {
            self.add_companion(kind, version, namespace, "");
        }
        self.discovered.push(Input::DraVersion(version));
    }

    fn add_companion(&mut self, kind: CompanionKind, version: &str, namespace: &str, labels: &str) {
        let (group, plural) = kind.resource();
        let scope = Scope { namespace: kind.is_namespaced().then_some(namespace), labels, ..Scope::all() };
        self.add(api_resource(group, version, plural), scope, move |update| Input::Companions(kind, update));
    }

    fn add<T>(&mut self, kind: ApiResource, scope: Scope, input: impl Fn(Update<T>) -> Input + Send + 'static)
    where
        T: Named + DeserializeOwned + Clone + Send + 'static,
    {
        let changes = watch(self.client, &kind, scope.namespace, scope.labels, &scope.fields);
        let reports = changes.map(move |change| Ok(Report::new(change.into_update()?, &input)));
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
        let discovered = stream::iter(self.discovered).map(Observation::Changed);
        discovered.chain(stream::select_all(numbered).flat_map(observe)).boxed()
    }
}

/// The plurals of the kinds in this version of an API group. `None` if the cluster does not have it.
async fn served_kinds(
    client: &Client,
    group: &str,
    version: &str,
) -> Result<Option<Vec<String>>, RequestError> {
    let request = Request::new(format!("/apis/{group}")).get(version, &GetParams::default());
    match send::<APIResourceList>(client, request).await {
        Err(error) if error.code() == Some(404) => Ok(None),
        answer => Ok(Some(answer?.resources.into_iter().map(|kind| kind.name).collect())),
    }
}
