//! What a forecast does to components, found by comparing the cluster before and after it.

use std::collections::BTreeMap;

use gpu_driver_api::State;
use gpu_driver_decide::{ResourceId, ResourceKind};
use gpu_driver_render::CompanionKind;
use gpu_driver_render::components::PART_LABEL;
use gpu_driver_sim::Objects;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::output::{Page, Tone, count, some_of};
use crate::snapshot::Snapshot;

/// What happens to a component.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum ComponentEffect {
    /// It is deployed.
    Create,
    /// Its objects and its pods are deleted.
    Remove,
    /// Running pods of it are replaced.
    Replace,
    /// Its objects change, or the nodes that it runs on, and no pod is restarted.
    Update,
    /// It is left alone.
    None,
}

/// One component in a [`Plan`](super::Plan).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ComponentPlan {
    /// `clusterpolicy/NAME` or `gpucluster/NAME`.
    pub resource: String,
    /// Its name, as in `status.components`.
    pub name: String,
    /// What happens to it.
    pub effect: ComponentEffect,
    /// The nodes that get its pod, having had none.
    pub starts_on: Vec<String>,
    /// The nodes on which its pod is replaced.
    pub restarts_on: Vec<String>,
    /// The nodes that lose its pod.
    pub stops_on: Vec<String>,
    /// Why it is not ready in the end.
    pub problem: Option<String>,
}

/// A resource, and the name of one of its components.
type Key = (ResourceId, String);

/// What one component has in the cluster.
#[derive(Default)]
struct Footprint {
    /// What matters of each object, by kind and name. `None` is a DaemonSet.
    objects: BTreeMap<(Option<CompanionKind>, String), Value>,
    /// The UID of its pod on each node.
    pods: BTreeMap<String, String>,
}

fn key_of(meta: &ObjectMeta) -> Option<Key> {
    let owner = meta.owner_references.iter().flatten().find_map(|owner| {
        let kind = ResourceKind::ALL.iter().find(|kind| kind.api().kind == owner.kind)?;
        Some(ResourceId { kind: *kind, name: owner.name.clone() })
    });
    owner.zip(meta.labels.as_ref()?.get(PART_LABEL).cloned())
}

/// An object of NVIDIA's operator gets its component's label only when it is adopted, so `after` is asked first.
fn footprints(cluster: &Objects, after: &Snapshot) -> BTreeMap<Key, Footprint> {
    let mut all = BTreeMap::<_, Footprint>::new();
    let mut by_uid = BTreeMap::new();
    for (name, set) in &cluster.sets {
        let (meta, spec) = (&set.0.metadata, &set.0.spec);
        let Some(key) = key_of(&after.objects().sets.get(name).unwrap_or(set).0.metadata) else { continue };
        by_uid.extend(meta.uid.as_deref().map(|uid| (uid, key.clone())));
        all.entry(key).or_default().objects.insert((None, name.clone()), json!([meta.labels, spec]));
    }
    // What the user may not list would always seem to be new.
    for (kind, objects) in cluster.companions.iter().filter(|(kind, _)| !after.hides(kind.resource().1)) {
        for (name, object) in objects {
            let latest = after.objects().companions.get(kind).and_then(|all| all.get(name)).unwrap_or(object);
            let meta = ObjectMeta::deserialize(&latest.json()["metadata"]).unwrap_or_default();
            let Some(key) = key_of(&meta) else { continue };
            all.entry(key).or_default().objects.insert((Some(*kind), name.clone()), object.json().clone());
        }
    }
    for pod in cluster.pods().filter(|pod| !pod.terminating) {
        let key = pod.component.as_ref().and_then(|component| by_uid.get(&*component.owner_uid));
        if let Some(footprint) = key.and_then(|key| all.get_mut(key)) {
            footprint.pods.insert(pod.node.clone(), pod.uid.clone());
        }
    }
    all
}

/// The components that remain, in the order of starting, and then those that do not.
pub(super) fn compare(before: &Objects, after: &Snapshot) -> Vec<ComponentPlan> {
    let (mut old, mut new) = (footprints(before, after), footprints(after.objects(), after));
    let mut plans = Vec::new();
    for (resource, status) in after.stacks() {
        for line in &status.components {
            let key = (resource.clone(), line.name.clone());
            let problem = (line.state != State::Ready).then(|| line.message.clone());
            plans.push(ComponentPlan {
                problem,
                ..ComponentPlan::new(&key, old.remove(&key), new.remove(&key))
            });
        }
    }
    for (key, footprint) in old {
        let mut plan = ComponentPlan::new(&key, Some(footprint), new.remove(&key));
        // The DRA plugin stays for as long as claims are held.
        let of_resource = after.stacks().filter(|(resource, _)| *resource == key.0);
        let mut blockers = of_resource.flat_map(|(_, status)| &status.blockers);
        let blocker = blockers.find(|blocker| blocker.component.as_ref() == Some(&key.1));
        plan.problem = blocker.map(|blocker| format!("node {}: {}", blocker.node, blocker.message));
        plans.push(plan);
    }
    plans
}

impl ComponentPlan {
    fn new((resource, name): &Key, old: Option<Footprint>, new: Option<Footprint>) -> Self {
        let (old, new) = (old.unwrap_or_default(), new.unwrap_or_default());
        let only_in = |one: &Footprint, other: &Footprint| -> Vec<_> {
            one.pods.keys().filter(|node| !other.pods.contains_key(*node)).cloned().collect()
        };
        let replaced = old.pods.iter().filter(|(node, uid)| new.pods.get(*node).is_some_and(|it| it != *uid));
        let restarts_on: Vec<_> = replaced.map(|(node, _)| node.clone()).collect();
        let restarts_deployment = old.objects.iter().any(|(key, object)| {
            let has_new_template = |later: &Value| later["spec"]["template"] != object["spec"]["template"];
            key.0 == Some(CompanionKind::Deployment) && new.objects.get(key).is_some_and(has_new_template)
        });
        let effect = match (old.objects.is_empty(), new.objects.is_empty()) {
            (true, false) => ComponentEffect::Create,
            (false, true) => ComponentEffect::Remove,
            _ if restarts_deployment || !restarts_on.is_empty() => ComponentEffect::Replace,
            _ if old.objects != new.objects || old.pods != new.pods => ComponentEffect::Update,
            _ => ComponentEffect::None,
        };
        Self {
            resource: resource.to_string(),
            name: name.clone(),
            effect,
            starts_on: only_in(&new, &old),
            restarts_on,
            stops_on: only_in(&old, &new),
            problem: None,
        }
    }

    fn pods_in_words(&self) -> String {
        let changes =
            [("starts", &self.starts_on), ("restarts", &self.restarts_on), ("stops", &self.stops_on)];
        let changes = changes.into_iter().filter(|(_, nodes)| !nodes.is_empty());
        let mut parts: Vec<_> = changes
            .map(|(verb, nodes)| format!("{verb} on {}: {}", count(nodes.len(), "node"), some_of(nodes)))
            .collect();
        if self.effect == ComponentEffect::Update {
            parts.push("restarts nothing".into());
        }
        parts.join("; ")
    }
}

impl ComponentEffect {
    fn as_done(self) -> &'static str {
        match self {
            Self::Create => "created",
            Self::Remove => "removed",
            Self::Replace => "replaced",
            Self::Update => "updated",
            Self::None => "left alone",
        }
    }
}

/// The components that something happens to, and what stays wrong.
pub(super) fn write(components: &[ComponentPlan], page: &mut Page) {
    let rows = components.iter().filter(|it| it.effect != ComponentEffect::None).map(|it| {
        let tone = if it.problem.is_some() { Tone::Bad } else { Tone::Plain };
        (tone, [it.name.clone(), it.resource.clone(), it.effect.as_done().into(), it.pods_in_words()])
    });
    page.gap();
    page.table(["COMPONENT", "OF", "EFFECT", "PODS"], rows.collect());
    page.gap();
    for component in components {
        if let Some(problem) = &component.problem {
            page.line(Tone::Bad, format!("Component {} does not finish: {problem}", component.name));
        }
    }
}

/// Such as `1 component replaced, 4 components left alone.`
pub(super) fn summary(components: &[ComponentPlan]) -> Option<String> {
    let mut effects = BTreeMap::<_, usize>::new();
    components.iter().for_each(|component| *effects.entry(component.effect).or_default() += 1);
    let parts =
        effects.into_iter().map(|(effect, all)| format!("{} {}", count(all, "component"), effect.as_done()));
    (!components.is_empty()).then(|| format!("{}.", parts.collect::<Vec<_>>().join(", ")))
}
