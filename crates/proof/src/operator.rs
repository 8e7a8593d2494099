//! The shipped [`Cluster`], fed with what a world's watches show.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use gpu_driver_api::{Reason, keys};
use gpu_driver_decide::{Cluster, Decision, Input, Site, Target, Update, Write};
use gpu_driver_render::trial;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::DaemonSetStatus;
use serde_json::{from_value, json};

use crate::shared::{Shared, digest};
use crate::store::{Event, Object, Store};
use crate::{Dispatcher, Fault, POLICY, Request, World};

/// What the operator has decided.
#[derive(Default)]
pub struct Orders {
    pub(crate) requests: Vec<Shared<Request>>,
    pub(crate) wake_at: Option<Timestamp>,
    /// Without its writes. The ledger reads the rest.
    pub(crate) decision: Decision,
    /// Why nodes wait.
    pub reasons: BTreeSet<Reason>,
}

impl Orders {
    /// Whether there is nothing to write.
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// The same decision, with only these of its requests.
    pub(crate) fn only(&self, requests: Vec<Shared<Request>>) -> Self {
        Self {
            requests,
            wake_at: self.wake_at,
            reasons: self.reasons.clone(),
            decision: self.decision.clone(),
        }
    }
}

impl From<Decision> for Orders {
    fn from(mut decision: Decision) -> Self {
        let overview = std::mem::take(&mut decision.overview);
        let reasons = overview.drivers.values().flat_map(|report| report.reasons.keys().copied());
        Self {
            reasons: reasons.collect(),
            requests: std::mem::take(&mut decision.writes).into_iter().filter_map(Request::of).collect(),
            wake_at: decision.wake_at,
            decision,
        }
    }
}

/// Returns whether the decision may have changed.
pub(crate) fn apply(cluster: &mut Cluster, event: &Event) -> Result<bool> {
    let mut has_changed = cluster.apply(input(event)?);
    // The operator has a second watch, of all DaemonSets. For the drivers' it shows nothing that matters.
    if let Object::Set(set) = &event.object
        && set.template.pod.component.is_some()
    {
        let outline = from_value(json!(set.template.object))?;
        has_changed |= cluster.apply(Input::Outlines(update(event.exists, outline)));
    }
    Ok(has_changed)
}

fn update<T>(exists: bool, object: T) -> Update<T> {
    if exists { Update::Applied(object) } else { Update::Deleted(object) }
}

pub(crate) fn input(Event { object, exists }: &Event) -> Result<Input> {
    Ok(match object {
        Object::Node(node) => Input::Nodes(update(*exists, (**node).clone())),
        Object::Pod(pod) => Input::Pods(update(*exists, (**pod).clone())),
        Object::Driver(driver) => {
            let metadata = json!({
                "name": driver.name, "uid": driver.uid, "resourceVersion": driver.resource_version.to_string(),
                "generation": driver.generation, "finalizers": driver.finalizers, "annotations": driver.annotations,
                "deletionTimestamp": driver.deleting.then_some("2026-01-01T00:00:00Z"),
            });
            let object = json!({"metadata": metadata, "spec": *driver.spec, "status": *driver.status});
            Input::Drivers(update(*exists, from_value(object)?))
        }
        Object::Policy(spec) => {
            let metadata =
                json!({"name": POLICY, "uid": POLICY, "annotations": {keys::DEPLOY_COMPONENTS: "true"}});
            Input::Policies(update(*exists, from_value(json!({"metadata": metadata, "spec": **spec}))?))
        }
        Object::Set(set) => {
            let mut object = set.template.object.clone();
            object.metadata.uid = Some(set.uid.clone());
            object.metadata.resource_version = Some(set.resource_version.to_string());
            object.metadata.generation = Some(set.generation);
            object.status = Some(DaemonSetStatus {
                observed_generation: set.observed.as_ref().map(|(generation, _)| *generation),
                desired_number_scheduled: set.desired,
                ..DaemonSetStatus::default()
            });
            Input::Sets(update(*exists, object.into()))
        }
        Object::Companion(it) => Input::Companions(it.kind, update(*exists, it.body.clone().into())),
    })
}

/// An operator that has just started and listed `store`.
pub(crate) fn started(store: &Store) -> Result<Cluster> {
    let mut cluster = Cluster::new(Site::new("gpu-operator", "registry.example/gpu-driver-operator:0.1.0"));
    if store.policy.is_null() {
        let gpu_cluster = from_value(json!({"metadata": {"name": "gpu-cluster"}}))?;
        cluster.apply(Input::GpuClusters(Update::Applied(gpu_cluster)));
    } else {
        apply(&mut cluster, &Event { object: Object::Policy(store.policy.clone()), exists: true })?;
    }
    let objects = (store.drivers.iter().cloned().map(Object::Driver))
        .chain(store.sets.iter().cloned().map(Object::Set))
        .chain(store.companions.iter().cloned().map(Object::Companion));
    for object in objects {
        apply(&mut cluster, &Event { object, exists: true })?;
    }
    relist(&mut cluster, store);
    Ok(cluster)
}

fn relist(cluster: &mut Cluster, store: &Store) {
    // A listed node that is older than the known one would be ignored, unless another has had its name in between.
    let nodes: Vec<_> = store.nodes.iter().map(|node| (**node).clone()).collect();
    let mut others = nodes.clone();
    others.iter_mut().for_each(|node| node.uid.push('-'));
    cluster.apply(Input::Nodes(Update::Listed(others)));
    cluster.apply(Input::Nodes(Update::Listed(nodes)));
    cluster.apply(Input::Pods(Update::Listed(store.pods.iter().map(|pod| (**pod).clone()).collect())));
}

/// Decides for worlds in any order, as a search needs, and remembers its answers.
///
/// Of a status it writes only the rollout, and only if the policy has `canary` or `onFailure`. That is all that later
/// decisions act on, and the rest would multiply the states. For the same reason it writes
/// ServiceAccounts and the like in one order, and leaves out what only serves a restore or a foreground
/// deletion: anchors, and the copy of the rollout. The simulation has those.
#[derive(Default)]
pub struct Replayer {
    /// Whether nodes can vanish. Only then is the list of those on trial written.
    may_lose_nodes: bool,
    /// By everything but nodes and pods, because rendering DaemonSets is the slow part.
    clusters: HashMap<u64, Cluster>,
    answers: HashMap<u64, Arc<Orders>>,
}

impl Replayer {
    /// One for histories with these faults.
    pub fn for_faults(faults: &[Fault]) -> Self {
        Self {
            may_lose_nodes: faults.iter().any(|fault| matches!(fault, Fault::Leave(_))),
            ..Self::default()
        }
    }

    /// What the operator decides on what it has seen of `world`.
    pub fn orders(&mut self, world: &World, dispatcher: &Dispatcher) -> Result<Arc<Orders>> {
        let (view, feedback) = (&world.view, dispatcher.feedback());
        let question = digest(&(view, format!("{feedback:?}"), &dispatcher.passed_fences, world.now));
        if let Some(orders) = self.answers.get(&question) {
            return Ok(orders.clone());
        }
        let catalog = digest(&(&view.drivers, &view.policy, &view.sets, &view.companions, world.now));
        let mut cluster = self.clusters.remove(&catalog).map_or_else(|| started(view), Ok)?;
        relist(&mut cluster, view);
        for node in view.nodes.iter() {
            let token = dispatcher.passed_fences.get(&node.name).cloned().unwrap_or_default();
            cluster.apply(Input::Fenced { node: node.name.clone(), token });
        }
        let mut decision = cluster.decide(world.now, &feedback);
        self.clusters.insert(catalog, cluster);

        let mut has_companion = false;
        decision.writes.retain_mut(|write| {
            if only_backs_up(write, view) {
                return false;
            }
            if matches!(write.target(), Target::Companion(..)) {
                return !std::mem::replace(&mut has_companion, true);
            }
            let Write::SetStatus { resource, status, .. } = write else { return true };
            if let Some(rollout) = status.rollout.as_mut().filter(|_| !self.may_lose_nodes) {
                rollout.on_trial = None;
            }
            let is_news = view.drivers.get(&resource.name).is_some_and(|driver| {
                let remembers = ["canary", "onFailure"].iter().any(|field| !driver.policy()[field].is_null());
                remembers && *driver.rollout() != json!(status.rollout)
            });
            status.rollout = std::mem::take(&mut **status).rollout;
            is_news
        });
        Ok(self.answers.entry(question).or_insert(Arc::new(decision.into())).clone())
    }
}

/// Takes the copy of the rollout off a DaemonSet's write. Returns whether that leaves nothing to write, or the
/// write is that of a witness, which every anchor waits for.
fn only_backs_up(write: &mut Write, view: &Store) -> bool {
    match write {
        Write::ApplyCompanion(companion) => companion.body["metadata"]["labels"][keys::WITNESS].is_string(),
        Write::PutDaemonSet(set) => {
            set.metadata.annotations.get_or_insert_default().remove(keys::DAEMON_SET_MEMORY);
            let live = set.metadata.name.as_ref().and_then(|name| view.sets.get(name));
            let set = trial::as_stored(set);
            live.map(|live| &live.template.object).is_some_and(|live| {
                live.metadata.annotations == set.metadata.annotations
                    && live.metadata.owner_references == set.metadata.owner_references
                    && live.spec == set.spec
            })
        }
        _ => false,
    }
}
