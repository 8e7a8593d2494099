//! The DaemonSet of one pool.

use std::collections::BTreeMap;

use gpu_driver_api::keys;
use gpu_driver_model::pod_spec;
use gpu_driver_placement::Pool;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{NodeSelectorTerm, PodAntiAffinity, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

use super::blueprint::Blueprint;
use super::containers::sort_volumes;
use super::names::{kernel_label, os_label};
use super::takeover;
use crate::lists::string_map;
use crate::meta::Meta;
use crate::names::safe;
use crate::pod::placement::{beside, narrowed, require, requirement, term};
use crate::pod::{PART_OF, on_delete};
use crate::{Bundle, Driver, Error, Kind, Live, Record, Site, companions, fingerprint, pool_label, trial};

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

    /// The DaemonSet of one pool, with its companions.
    pub fn bundle(&self, name: &str, pool: &Pool, site: &Site, live: Option<Live>) -> Result<Bundle, Error> {
        let blueprint = Blueprint::new(&self.recipe, pool, site)?;
        let kind = self.recipe.install.kind;
        let mut record = live.map_or_else(Record::new, |live| live.record.clone());
        record.pool = pool.clone();
        record.contents.clone_from(&blueprint.contents_fingerprint);
        record.names_manager = !self.recipe.pod.manager_image.is_empty();
        record.default_images.clone_from(&self.default_images);
        if let Some(live) = live {
            takeover::pair_digest(&blueprint, live, &mut record);
        }
        let digest = record
            .digests
            .get(&blueprint.install_fingerprint)
            .unwrap_or(&blueprint.install_fingerprint)
            .clone();
        // NVIDIA's script keeps the loaded modules while the digest is the same, and so would skip new parameters.
        let parameters = self.pinned_parameters.as_deref().or(self.recipe.parameters(site));
        let new_parameters =
            parameters.filter(|now| record.first_parameters.get_or_insert_with(|| (*now).into()) != now);
        let with_parameters =
            |it: String| new_parameters.map_or(it.clone(), |parameters| fingerprint(&(it, parameters)));
        let digest = &with_parameters(digest);

        let account = self.account_name(pool);
        let mut pod = blueprint.pod(name, &account, digest);
        self.add_build_cache(&mut pod, &blueprint, name);
        pod.spec.tolerations = Some(self.tolerations.clone());
        pod.spec.affinity.get_or_insert_default().pod_anti_affinity = Some(one_driver_per_node());
        place(&mut pod.spec, name, kind, &self.owner.name, &record);
        pod.selector = match live.and_then(|live| live.set.spec.as_ref()) {
            Some(live) => live.selector.match_labels.clone().unwrap_or_default(),
            None => self.selector(name),
        };
        pod.labels = self.pod_labels(pool, &blueprint);
        pod.annotations = string_map([
            (
                "kubectl.kubernetes.io/default-container",
                pod.containers.first().map_or("", |it| &it.spec.name),
            ),
            (keys::WORKLOAD_FINGERPRINT, &blueprint.workload_fingerprint),
        ]);

        let rhcos = blueprint.toolkit.as_ref().map(|toolkit| safe(toolkit.rhcos));
        let labels =
            rhcos.as_deref().map(|it| (keys::TOOLKIT_RHCOS, it)).into_iter().chain([keys::STATE_DRIVER]);
        let mut wanted =
            pod.into_daemon_set(&Meta::new(site, vec![self.owner.clone()], labels), self.annotations.clone());
        wanted.metadata.annotations.get_or_insert_default().insert("openshift.io/scc".into(), account);
        let template = &mut wanted.spec.get_or_insert_default().template;
        template.spec.iter_mut().for_each(sort_volumes);
        // So status can say why a pod failed, after a rollback has deleted it.
        for container in template.spec.iter_mut().flat_map(|spec| &mut spec.containers) {
            container.termination_message_policy = Some("FallbackToLogsOnError".into());
        }
        let settings =
            blueprint.settings_fingerprint.map(|it| (keys::SETTINGS_FINGERPRINT.into(), with_parameters(it)));
        template.metadata.get_or_insert_default().labels.get_or_insert_default().extend(settings);
        Ok(Bundle { daemon_set: wanted, companions: companions([(self, pool)], site), record: Some(record) })
    }

    /// A ClusterPolicy's DaemonSets share their `app` label, so their selectors need the pool too. The
    /// one with the plain name does without, so that NVIDIA's operator could take it back.
    fn selector(&self, name: &str) -> BTreeMap<String, String> {
        let mut labels = string_map([(keys::APP, self.plain_name().unwrap_or(name))]);
        if self.plain_name().is_some_and(|plain| plain != name) {
            labels.insert(keys::POOL.into(), pool_label(name));
        }
        labels
    }

    fn pod_labels(&self, pool: &Pool, blueprint: &Blueprint) -> BTreeMap<String, String> {
        let kind = self.recipe.install.kind;
        let mut labels = self.labels.clone();
        labels
            .retain(|key, _| key != PART_OF && (kind.is_policy() || !key.starts_with("app.kubernetes.io/")));
        let toolkit = blueprint.toolkit.as_ref();
        let ours = [
            (
                keys::COMPONENT,
                Some(
                    if kind.is_vgpu_host() { keys::HOST_MANAGER_COMPONENT } else { keys::DRIVER_COMPONENT }
                        .into(),
                ),
            ),
            (keys::OS_VERSION, Some(safe(os_label(pool)))),
            (keys::PRECOMPILED, Some(self.recipe.install.precompiled.to_string())),
            (keys::PRECOMPILED_KERNEL, pool.kernel.as_deref().map(kernel_label)),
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

fn one_driver_per_node() -> PodAntiAffinity {
    let components = [keys::DRIVER_COMPONENT, keys::HOST_MANAGER_COMPONENT].map(Into::into).into();
    let drivers = LabelSelectorRequirement {
        key: keys::COMPONENT.into(),
        operator: "In".into(),
        values: Some(components),
    };
    let term = beside(LabelSelector { match_expressions: Some(vec![drivers]), match_labels: None });
    PodAntiAffinity {
        required_during_scheduling_ignored_during_execution: Some(vec![term]),
        ..PodAntiAffinity::default()
    }
}

/// Makes a pod follow the operator's labels, and its inherited placement where those are absent.
fn place(spec: &mut PodSpec, name: &str, kind: Kind, resource: &str, record: &Record) {
    let pool = pool_label(name);
    let mut ours = BTreeMap::from([(keys::POOL, pool.as_str())]);
    ours.extend((!record.ignores_deploy_label).then_some((kind.deploy_label(), "true")));
    ours.extend((!kind.is_policy()).then_some((keys::OWNER, resource)));
    let mut terms = narrowed(record.inherited.clone(), &[requirement(keys::POOL, "DoesNotExist", &[])]);
    if terms.is_empty() {
        spec.node_selector = Some(string_map(ours));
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
    copy.metadata.annotations.get_or_insert_default().remove(keys::WRITTEN_BY_NVIDIA);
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
        _ => term(keys::HOSTNAME, "In", hosts),
    };
    let mut copy = edited(set, |spec| {
        spec.node_selector = None;
        require(spec, vec![pinned]);
    });
    Record::of(set).disowned().write(&mut copy);
    copy
}
