//! Whether a running pod is what its DaemonSet asks for, also if NVIDIA's operator made it.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_api::keys;
use gpu_driver_model::{Phase, Pod, pod_spec};
use gpu_driver_placement::{REVISION_LABEL, Revision, workload_fingerprint};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Container, PodSpec, Probe, Volume, VolumeMount};
use serde_json::{Value, json};

use super::blueprint::Blueprint;
use super::containers::{PROBE_VOLUME, VFIO_VOLUME};
use super::files::{LIB_MODULES, SUBSCRIPTION_PREFIX, TRUSTED_CA};
use super::{build_cache, startup};
use crate::pod::{HOST_ROOT_VOLUME, NO_DEVICES};
use crate::template::{containers, literal_env, settings};
use crate::{Record, fingerprint, restart};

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

/// What it takes to bring a pod up to date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// Nothing: at most its placement or metadata differ.
    None,
    /// A new pod, with the modules left loaded.
    Pod,
    /// New modules.
    Install,
}

/// Judges pods against the template that their DaemonSet has now.
#[derive(Clone, Debug, Default)]
pub struct Currency {
    digest: String,
    /// Our own digest for the same install, if the template has NVIDIA's. A pod has it from before a way back.
    own_digest: Option<String>,
    workload: String,
    manager_image: String,
    restarted_at: Option<String>,
    /// For each template that NVIDIA's operator wrote: whether its modules, and its other settings, are the current ones.
    inherited: BTreeMap<String, (bool, bool)>,
    /// The template's [`keys::SETTINGS_FINGERPRINT`].
    settings: Option<String>,
    /// The revisions that have no such label, and have the template's settings all the same.
    with_same_settings: BTreeSet<String>,
}

impl Currency {
    /// Prepares to judge the pods of `live`.
    pub fn of(live: Live) -> Self {
        let Some((template, spec)) =
            live.set.spec.as_ref().map(|spec| &spec.template).zip(pod_spec(live.set))
        else {
            return Self::default();
        };
        let same_contents = live.record.inherited_contents == live.record.contents;
        let runs = |spec: &PodSpec| runs(spec, live.record.names_manager);
        let judged = inherited(live).map(|(hash, old)| {
            (hash.into(), (installs(old) == installs(spec), same_contents && runs(old) == runs(spec)))
        });
        let has_same_settings = |revision: &&Revision| {
            let Some(old) = &revision.template.spec else { return false };
            let is_ours = workload_fingerprint(&revision.template).is_some();
            reads_contents(old)
                && installs_whatever_keys(old) == installs_whatever_keys(spec)
                && runs(old) == runs(spec)
                && (!is_ours || pulls(old) == pulls(spec))
        };
        let with_same_settings = live.revisions.iter().copied().filter(has_same_settings);
        Self {
            restarted_at: restart::asked_at(live.set).map(Into::into),
            settings: settings(template).map(Into::into),
            with_same_settings: with_same_settings.map(|revision| revision.hash.clone()).collect(),
            digest: digest(spec).unwrap_or_default().into(),
            own_digest: live
                .record
                .digests
                .iter()
                .find(|(_, theirs)| digest(spec) == Some(theirs))
                .map(|(ours, _)| ours.clone()),
            workload: workload_fingerprint(template).unwrap_or_default().into(),
            manager_image: spec
                .init_containers
                .iter()
                .flatten()
                .find_map(|container| container.image.clone())
                .unwrap_or_default(),
            inherited: judged.collect(),
        }
    }

    /// What it takes to bring one of its pods up to date.
    pub fn change(&self, pod: &Pod) -> Change {
        let Some(driver) = &pod.driver else { return Change::Install };
        let same_digest = driver.digest == self.digest || self.own_digest.as_ref() == Some(&driver.digest);
        let (same_install, same_pod) = if driver.workload.is_empty() {
            let revision = pod.labels.get(REVISION_LABEL).and_then(|hash| self.inherited.get(hash));
            let (same_fields, same_pod) = revision.copied().unwrap_or((true, true));
            (if driver.digest.is_empty() { same_fields } else { same_digest }, same_pod)
        } else {
            (same_digest, driver.workload == self.workload)
        };
        match (same_install, same_pod && !self.must_restart(pod)) {
            (false, _) => Change::Install,
            (true, false) => Change::Pod,
            (true, true) => Change::None,
        }
    }

    /// Whether all that an outdated pod lacks is the present keys and values of its ConfigMaps and Secrets.
    pub fn lacks_only_contents(&self, pod: &Pod) -> bool {
        let has_same_settings = match pod.labels.get(keys::SETTINGS_FINGERPRINT) {
            Some(settings) => self.settings.as_deref() == Some(settings),
            None => pod.labels.get(REVISION_LABEL).is_some_and(|hash| self.with_same_settings.contains(hash)),
        };
        has_same_settings && !self.must_restart(pod)
    }

    /// Whether pods can be judged only with this revision at hand, since they do not carry our fingerprints.
    pub fn needs(revision: &Revision) -> bool {
        let template = &revision.template;
        let lacks_settings =
            settings(template).is_none() && template.spec.as_ref().is_some_and(reads_contents);
        workload_fingerprint(template).is_none() || lacks_settings
    }

    fn must_restart(&self, pod: &Pod) -> bool {
        let is_asked_to = self.restarted_at.as_deref().is_some_and(|date| *pod.restarted_at != *date);
        is_asked_to || self.is_stuck_in_old_manager(pod)
    }

    /// A new default driver-manager image restarts a pod only if the old image keeps it from starting.
    fn is_stuck_in_old_manager(&self, pod: &Pod) -> bool {
        let Some(driver) = &pod.driver else { return false };
        pod.phase == Phase::Pending
            && pod.runs_manager
            && (driver.pull_failed || driver.restarts > 0)
            && file_name(&driver.manager_image) != file_name(&self.manager_image)
    }
}

/// Whether it holds a ConfigMap or Secret that the driver's spec names.
fn is_users_source(volume: &Volume) -> bool {
    let is_built_in = [PROBE_VOLUME, TRUSTED_CA, build_cache::OFFERS_VOLUME].contains(&volume.name.as_str());
    (volume.config_map.is_some() || volume.secret.is_some()) && !is_built_in
}

fn reads_contents(spec: &PodSpec) -> bool {
    spec.volumes.iter().flatten().any(is_users_source)
        || spec.containers.iter().any(|each| each.env_from.is_some())
}

/// As [`installs`], but with each ConfigMap's files standing for the directory that they go into.
fn installs_whatever_keys(spec: &PodSpec) -> String {
    let mut spec = spec.clone();
    let is_users_file = |mount: &VolumeMount| {
        spec.volumes.iter().flatten().any(|volume| volume.name == mount.name && is_users_source(volume))
    };
    for mount in spec.containers.iter_mut().flat_map(|each| each.volume_mounts.iter_mut().flatten()) {
        if is_users_file(mount)
            && let Some(key) = mount.sub_path.take()
        {
            // Several sources can share a directory, so the volume's source is kept in the path.
            let volume = spec.volumes.iter().flatten().find(|volume| volume.name == mount.name);
            let config_map = volume.and_then(|volume| volume.config_map.as_ref()).map_or("", |map| &map.name);
            let directory = mount.mount_path.strip_suffix(&key).unwrap_or(&mount.mount_path);
            mount.mount_path = format!("{directory}{config_map}");
        }
    }
    installs(&spec)
}

/// What [`runs`] leaves out because NVIDIA's operator spells it differently.
fn pulls(spec: &PodSpec) -> Value {
    let manager = spec.init_containers.iter().flatten().next();
    json!([spec.image_pull_secrets, manager.map(|manager| &manager.image_pull_policy)])
}

/// Admission webhooks may point an image at a mirror, or add its digest.
fn file_name(image: &str) -> &str {
    let name = image.rsplit('/').next().unwrap_or(image);
    name.split_once('@').map(|(tagged, _)| tagged).filter(|tagged| tagged.contains(':')).unwrap_or(name)
}

/// If NVIDIA's operator installed exactly what `blueprint` installs, remembers its digest, so that the
/// loaded modules are recognised now and after a later revert.
pub(crate) fn pair_digest(blueprint: &Blueprint, live: Live, record: &mut Record) {
    let current = live
        .set
        .spec
        .as_ref()
        .filter(|spec| workload_fingerprint(&spec.template).is_none())
        .and_then(|spec| spec.template.spec.as_ref());
    if current.is_some() {
        record.inherited_contents.clone_from(&blueprint.contents_fingerprint);
    }
    let in_use = pod_spec(live.set).and_then(digest) == Some(&blueprint.install_fingerprint);
    let mut theirs = current.into_iter().chain(inherited(live).map(|(_, spec)| spec)).peekable();
    if in_use || record.digests.contains_key(&blueprint.install_fingerprint) || theirs.peek().is_none() {
        return;
    }
    let ours = installs(&blueprint.pod("", "", "").into_spec());
    if let Some(digest) = theirs.filter(|spec| installs(spec) == ours).find_map(digest) {
        record.digests.insert(blueprint.install_fingerprint.clone(), digest.into());
    }
}

fn inherited(live: Live<'_>) -> impl Iterator<Item = (&str, &PodSpec)> {
    let theirs = live.revisions.iter().filter(|revision| workload_fingerprint(&revision.template).is_none());
    theirs.filter_map(|revision| Some((revision.hash.as_str(), revision.template.spec.as_ref()?)))
}

fn digest(spec: &PodSpec) -> Option<&str> {
    containers(spec)
        .flat_map(literal_env)
        .find(|(name, value)| *name == keys::DIGEST_ENV && !value.is_empty())
        .map(|(_, value)| value)
}

/// The literal environment that takes effect, whatever its order.
fn environment(container: &Container) -> BTreeMap<&str, &str> {
    let is_built_in = |name, value| {
        [keys::DIGEST_ENV, NO_DEVICES.0].contains(&name) || build_cache::is_own_variable(name, value)
    };
    literal_env(container).filter(|(name, value)| !is_built_in(*name, *value)).collect()
}

/// A pod's install settings, normalised so that ours and those of NVIDIA's operator compare equal.
fn installs(spec: &PodSpec) -> String {
    let source = |name: &str| {
        let volume = spec.volumes.iter().flatten().find(|volume| volume.name == name)?;
        let (map, secret) = (
            volume.config_map.as_ref().map(|map| &map.name),
            volume.secret.as_ref().map(|secret| &secret.secret_name),
        );
        Some(
            json!({"host": volume.host_path.as_ref().map(|host| &host.path), "configMap": map, "secret": secret}),
        )
    };
    let from_os =
        |name: &str| name.starts_with(SUBSCRIPTION_PREFIX) || [LIB_MODULES, PROBE_VOLUME].contains(&name);
    let main = spec.containers.first().cloned().unwrap_or_default();
    let mounts = main.volume_mounts.iter().flatten().filter(|mount| !from_os(&mount.name));
    let mounts = mounts.filter(|mount| !build_cache::VOLUMES.contains(&&*mount.name));
    let containers = spec.containers.iter().map(|each| {
        (&each.name, json!({"image": each.image, "env": environment(each), "from": each.env_from}))
    });
    fingerprint(&json!({
        "containers": containers.collect::<BTreeMap<_, _>>(),
        "command": (&main.command, &main.args),
        "mounts": mounts.map(|mount| (&mount.mount_path, (&mount.sub_path, source(&mount.name)))).collect::<BTreeMap<_, _>>(),
        "root": source(HOST_ROOT_VOLUME),
    }))
}

/// How a pod runs, besides what it installs. Both sides must have been defaulted by the API server.
fn runs(spec: &PodSpec, names_manager: bool) -> String {
    let timing = |probe: &Option<Probe>| probe.clone().map(|probe| Probe { exec: None, ..probe });
    // A running vGPU host manager is not restarted for the sake of our startup probe.
    let is_vgpu_host = spec.volumes.iter().flatten().any(|volume| volume.name == VFIO_VOLUME);
    let container = |each: &Container| -> (String, Value) {
        let startup_probe = each.startup_probe.clone().filter(|_| !is_vgpu_host).map(startup::every_second);
        let probes = [&startup_probe, &each.liveness_probe, &each.readiness_probe].map(timing);
        // NVIDIA's sidecars have their script as the one argument; ours have the user's arguments there.
        let args =
            each.args.as_ref().filter(|_| each.command.as_ref().is_some_and(|command| command.len() > 2));
        (
            each.name.clone(),
            json!({"pull": each.image_pull_policy, "resources": each.resources, "probes": probes, "args": args}),
        )
    };
    let manager = spec.init_containers.iter().flatten().next();
    fingerprint(&json!({
        "containers": spec.containers.iter().map(container).collect::<BTreeMap<_, _>>(),
        "managerEnv": manager.map(environment),
        "managerImage": manager.filter(|_| names_manager).map(|manager| &manager.image),
        "priority": spec.priority_class_name,
        "security": spec.security_context,
        "hostNetwork": spec.host_network,
    }))
}
