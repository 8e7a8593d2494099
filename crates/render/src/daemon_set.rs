//! The DaemonSet of one pool.

use std::collections::BTreeMap;

use gpu_driver_api::keys;
use gpu_driver_model::pod_spec;
use gpu_driver_placement::{Pool, Revision};
use k8s_openapi::api::apps::v1::{DaemonSet, DaemonSetSpec, DaemonSetUpdateStrategy};
use k8s_openapi::api::core::v1::{
    Affinity, NodeAffinity, NodeSelector, NodeSelectorTerm, PodAffinityTerm, PodAntiAffinity, PodSpec,
    PodTemplateSpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement, ObjectMeta};

use crate::pod::Blueprint;
use crate::record::requirement;
use crate::{Bundle, Driver, Error, Kind, Record, Site, companions, names, pool_label, takeover, trial};

/// A DaemonSet that exists.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Live<'a> {
    /// The object.
    pub set: &'a DaemonSet,
    /// Its record, with any change that is to be stored.
    pub record: &'a Record,
    /// Its earlier templates.
    pub revisions: &'a [&'a Revision],
}

impl<'a> Live<'a> {
    /// A DaemonSet with its record and revisions.
    pub fn new(set: &'a DaemonSet, record: &'a Record, revisions: &'a [&'a Revision]) -> Self {
        Self { set, record, revisions }
    }
}

/// What a pool's DaemonSet should be.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rendered {
    /// The object to create or, if it has a resource version, to replace. `None` if the live one is right.
    pub write: Option<DaemonSet>,
    /// The driver image.
    pub image: String,
}

/// Renders the DaemonSet of one pool. A live one keeps its name and selector.
pub fn render(driver: &Driver, pool: &Pool, site: &Site, live: Option<Live>) -> Result<Rendered, Error> {
    let name =
        live.and_then(|live| live.set.metadata.name.clone()).unwrap_or_else(|| driver.daemon_set_name(pool));
    driver.render_as(&name, pool, site, live)
}

impl Driver {
    /// As [`render`], under a name of the caller's choice.
    pub fn render_as(
        &self,
        name: &str,
        pool: &Pool,
        site: &Site,
        live: Option<Live>,
    ) -> Result<Rendered, Error> {
        let bundle = self.bundle(name, pool, site, live)?;
        let driver_container = pod_spec(&bundle.daemon_set).and_then(|spec| spec.containers.first());
        let image = driver_container.and_then(|container| container.image.clone()).unwrap_or_default();
        Ok(Rendered { write: bundle.into_daemon_set_write(live.map(|live| live.set)), image })
    }

    /// The DaemonSet of one pool, with its companions. A live one keeps its selector.
    pub fn bundle(&self, name: &str, pool: &Pool, site: &Site, live: Option<Live>) -> Result<Bundle, Error> {
        let blueprint = Blueprint::new(&self.recipe, pool, site)?;
        let kind = self.recipe.install.kind;
        let mut record = live.map(|live| live.record.clone()).unwrap_or_default();
        record.pool = pool.clone();
        record.contents.clone_from(&blueprint.contents_fingerprint);
        record.names_manager = !self.recipe.pod.manager_image.is_empty();
        record.default_images.extend(self.default_images.clone());
        if let Some(live) = live {
            takeover::pair_digest(&blueprint, live, &mut record);
        }
        let digest =
            record.digests.get(&blueprint.install_fingerprint).unwrap_or(&blueprint.install_fingerprint);

        let account = self.account_name(pool);
        let mut spec = PodSpec {
            service_account_name: Some(account.clone()),
            tolerations: Some(self.tolerations.clone()),
            affinity: Some(Affinity {
                pod_anti_affinity: Some(one_driver_per_node()),
                ..Affinity::default()
            }),
            ..blueprint.spec(digest)
        };
        place(&mut spec, name, kind, &self.owner.name, &record);

        let selector = live
            .and_then(|live| Some(live.set.spec.as_ref()?.selector.clone()))
            .unwrap_or_else(|| self.selector(name));
        let mut pod_labels = self.pod_labels(pool, &blueprint);
        pod_labels.extend(selector.match_labels.clone().unwrap_or_default());
        let mut labels = with(&pod_labels, [keys::STATE_DRIVER, keys::MANAGED]);
        labels.extend(
            blueprint
                .toolkit
                .as_ref()
                .map(|toolkit| (keys::TOOLKIT_RHCOS.into(), names::safe(toolkit.rhcos))),
        );
        if let Some(settings) = &blueprint.settings_fingerprint {
            pod_labels.insert(keys::SETTINGS_FINGERPRINT.into(), settings.clone());
        }
        let main_container = spec.containers.first().map_or("", |container| &container.name);
        let pod_annotations = with(
            &self.annotations,
            [
                ("kubectl.kubernetes.io/default-container", main_container),
                (keys::WORKLOAD_FINGERPRINT, &blueprint.workload_fingerprint),
            ],
        );
        let template = PodTemplateSpec {
            metadata: Some(ObjectMeta {
                labels: Some(pod_labels),
                annotations: Some(pod_annotations),
                ..ObjectMeta::default()
            }),
            spec: Some(spec),
        };
        let wanted = DaemonSet {
            metadata: ObjectMeta {
                name: Some(name.into()),
                namespace: Some(site.namespace.clone()),
                labels: Some(labels),
                annotations: Some(with(&self.annotations, [("openshift.io/scc", account.as_str())])),
                owner_references: Some(vec![self.owner.clone()]),
                ..ObjectMeta::default()
            },
            spec: Some(DaemonSetSpec {
                selector,
                template,
                update_strategy: on_delete(),
                ..DaemonSetSpec::default()
            }),
            status: None,
        };
        Ok(Bundle { daemon_set: wanted, companions: companions([(self, pool)], site), record: Some(record) })
    }

    /// A ClusterPolicy's DaemonSets share their `app` label, so their selectors need the pool too. The
    /// one with the plain name does without, so that NVIDIA's operator could take it back.
    fn selector(&self, name: &str) -> LabelSelector {
        let mut labels =
            BTreeMap::from([(keys::APP.to_owned(), self.plain_name().unwrap_or(name).to_owned())]);
        if self.plain_name().is_some_and(|plain| plain != name) {
            labels.insert(keys::POOL.into(), pool_label(name));
        }
        LabelSelector { match_labels: Some(labels), match_expressions: None }
    }

    fn pod_labels(&self, pool: &Pool, blueprint: &Blueprint) -> BTreeMap<String, String> {
        let kind = self.recipe.install.kind;
        let mut labels = self.labels.clone();
        labels.retain(|key, _| {
            key != "app.kubernetes.io/part-of" && (kind.is_policy() || !key.starts_with("app.kubernetes.io/"))
        });
        let toolkit = blueprint.toolkit.as_ref();
        let ours = [
            (
                keys::COMPONENT,
                Some(
                    if kind.is_vgpu_host() { keys::HOST_MANAGER_COMPONENT } else { keys::DRIVER_COMPONENT }
                        .into(),
                ),
            ),
            (keys::OS_VERSION, Some(names::safe(names::os_label(pool)))),
            (keys::PRECOMPILED, Some(self.recipe.install.precompiled.to_string())),
            (keys::PRECOMPILED_KERNEL, pool.kernel.as_deref().map(names::kernel_label)),
            (keys::TOOLKIT, toolkit.map(|_| "true".into())),
            (
                keys::TOOLKIT_IMAGE_MISSING,
                toolkit.filter(|toolkit| toolkit.image.is_none()).map(|_| "true".into()),
            ),
        ];
        labels.extend(ours.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
        labels
    }
}

fn with<const N: usize>(map: &BTreeMap<String, String>, more: [(&str, &str); N]) -> BTreeMap<String, String> {
    map.clone().into_iter().chain(more.map(|(key, value)| (key.into(), value.into()))).collect()
}

fn on_delete() -> Option<DaemonSetUpdateStrategy> {
    Some(DaemonSetUpdateStrategy { type_: Some("OnDelete".into()), rolling_update: None })
}

fn one_driver_per_node() -> PodAntiAffinity {
    let components = [keys::DRIVER_COMPONENT, keys::HOST_MANAGER_COMPONENT].map(Into::into).into();
    let drivers = LabelSelectorRequirement {
        key: keys::COMPONENT.into(),
        operator: "In".into(),
        values: Some(components),
    };
    let term = PodAffinityTerm {
        label_selector: Some(LabelSelector { match_expressions: Some(vec![drivers]), match_labels: None }),
        topology_key: keys::HOSTNAME.into(),
        ..PodAffinityTerm::default()
    };
    PodAntiAffinity {
        required_during_scheduling_ignored_during_execution: Some(vec![term]),
        ..PodAntiAffinity::default()
    }
}

fn require(spec: &mut PodSpec, terms: Vec<NodeSelectorTerm>) {
    let required = (!terms.is_empty()).then_some(NodeSelector { node_selector_terms: terms });
    let affinity = required.map(|required| NodeAffinity {
        required_during_scheduling_ignored_during_execution: Some(required),
        ..NodeAffinity::default()
    });
    spec.affinity.get_or_insert_default().node_affinity = affinity;
}

/// Makes a pod follow the operator's labels, and its inherited placement where those are absent.
fn place(spec: &mut PodSpec, name: &str, kind: Kind, resource: &str, record: &Record) {
    let pool = pool_label(name);
    let mut ours = BTreeMap::from([(keys::POOL, pool.as_str()), (kind.deploy_label(), "true")]);
    ours.extend((!kind.is_policy()).then_some((keys::OWNER, resource)));
    let mut terms = record.inherited.clone();
    for term in &mut terms {
        term.match_expressions.get_or_insert_default().push(requirement(keys::POOL, "DoesNotExist", &[]));
    }
    if terms.is_empty() {
        spec.node_selector = Some(ours.into_iter().map(|(key, value)| (key.into(), value.into())).collect());
    } else {
        spec.node_selector = None;
        let expressions = ours.into_iter().map(|(key, value)| requirement(key, "In", &[value])).collect();
        terms.insert(0, NodeSelectorTerm { match_expressions: Some(expressions), match_fields: None });
    }
    require(spec, terms);
}

/// A copy of `set` that can be written back, after `edit` has changed its pod.
fn edited(set: &DaemonSet, edit: impl FnOnce(&mut PodSpec)) -> DaemonSet {
    let mut copy = DaemonSet { status: None, ..set.clone() };
    copy.metadata.managed_fields = None;
    // Without its hash, NVIDIA's operator rewrites this DaemonSet if it is installed again.
    copy.metadata.annotations.get_or_insert_default().remove("nvidia.com/last-applied-hash");
    let spec = copy.spec.get_or_insert_default();
    spec.update_strategy = on_delete();
    trial::lift(&mut spec.template);
    edit(spec.template.spec.get_or_insert_default());
    copy
}

/// Makes a DaemonSet that cannot be rendered follow the operator's labels, so that its nodes can leave
/// it one by one. What its pods run stays. `None` if it follows them already.
pub fn adopt(set: &DaemonSet, record: &Record, kind: Kind, resource: &str) -> Option<DaemonSet> {
    let name = set.metadata.name.as_deref().filter(|_| !record.is_adopted())?;
    record.clone().stamp(edited(set, |spec| place(spec, name, kind, resource, record)), Some(set))
}

/// Pins a DaemonSet to the nodes with these host names, so that its pods outlive the operator's labels.
pub fn disown(set: &DaemonSet, hosts: &[&str]) -> DaemonSet {
    let pinned = match hosts {
        // An empty term matches no node.
        [] => NodeSelectorTerm::default(),
        _ => NodeSelectorTerm {
            match_expressions: Some(vec![requirement(keys::HOSTNAME, "In", hosts)]),
            match_fields: None,
        },
    };
    let mut copy = edited(set, |spec| {
        spec.node_selector = None;
        require(spec, vec![pinned]);
    });
    Record::of(set).disowned().write(&mut copy);
    copy
}
