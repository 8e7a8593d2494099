//! `status`: what the operator has reported, once or as it changes.

mod liveness;
mod offers;
mod outcome;
mod overview;
mod source;
mod stack;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream, SelectAll};
use gpu_driver_api::{ClusterPolicy, GpuCluster, NvidiaDriver, Status, UpgradeState, keys};
use gpu_driver_decide::{Resource, ResourceId, ResourceKind};
use gpu_driver_model::{GpuSlice, Named, Node};
use gpu_driver_node::{Change, RequestError, watch};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Client;
use kube::api::ApiResource;
use tokio::time::{Instant, timeout_at};

use self::liveness::Liveness;
use self::offers::Offer;
pub use self::outcome::Outcome;
pub use self::overview::{DriverStatus, Overview, WaitingNode};
pub use self::source::StatusSource;
pub use self::stack::{ChainStep, ComponentBlocker, StackStatus};
use crate::Error;
use crate::drivers::{self, Driver};
use crate::fetch::{Collection, items};
use crate::operator;

/// A halt must last this long to end a watch. Just after a fix or a retry, status still shows the old halt.
const HALT_GRACE: Duration = Duration::from_secs(3);
/// Changes that come this close together are shown together.
const BURST: Duration = Duration::from_millis(100);
/// A watch outlasts a restart of the API server, but does not wait for ever.
const LONGEST_OUTAGE: Duration = Duration::from_secs(120);
/// Failures that are further apart than this belong to separate outages: a failing watch retries sooner.
const OUTAGE_GAP: Duration = Duration::from_secs(45);
/// A watch that follows `helm install` gives the operator this long to start.
const OPERATOR_PATIENCE: Duration = Duration::from_secs(120);

#[allow(clippy::large_enum_variant, reason = "each is consumed at once")]
enum Event {
    Drivers(Change<Resource<NvidiaDriver>>),
    Policies(Change<Resource<ClusterPolicy>>),
    GpuClusters(Change<Resource<GpuCluster>>),
    Nodes(Change<Node>),
    GpuNodes(Change<Node>),
    Slices(Change<GpuSlice>),
}

/// The objects of one watch; `None` until it has listed.
type Store<T> = Option<BTreeMap<String, T>>;

/// Follows the status of one resource, or of all.
pub struct StatusWatch {
    client: Client,
    name: Option<String>,
    events: SelectAll<BoxStream<'static, Event>>,
    drivers: Store<Resource<NvidiaDriver>>,
    policies: Store<Resource<ClusterPolicy>>,
    gpu_clusters: Store<Resource<GpuCluster>>,
    in_flight: Store<Node>,
    /// The kinds of resource whose GPUs have been looked for. That is put off until one has components.
    asked_for_gpus: BTreeSet<ResourceKind>,
    gpu_nodes: Store<Node>,
    slices: Store<GpuSlice>,
    halted_since: Option<Instant>,
    /// Since when the outcome has been [`Outcome::Unknown`].
    unknown_since: Option<Instant>,
    liveness: Liveness,
    /// Looked up only if some resource has no status to tell it by.
    crds_are_nvidias: bool,
    /// The first and the latest failure of the present outage.
    outage: Option<(Instant, Instant)>,
}

impl StatusWatch {
    /// Starts to watch, and gives the status as it is now.
    pub async fn start(client: &Client, driver: Option<&str>) -> Result<(Self, Overview), Error> {
        Self::start_in(client, None, driver).await
    }

    /// As [`Self::start`], for an operator in this namespace. Without one, it is looked up.
    pub async fn start_in(
        client: &Client,
        namespace: Option<&str>,
        driver: Option<&str>,
    ) -> Result<(Self, Overview), Error> {
        // A plain list fails at once, and says why, where a watch would keep trying.
        let listed = drivers::list(client).await?;
        let liveness = Liveness::start(client, operator::namespace(client, namespace).await?).await;
        let crds_are_nvidias = match listed.iter().find(|driver| driver.status.is_none()) {
            Some(driver) => crd_drops_counts(client, driver.id.kind).await,
            None => false,
        };
        let (state, nodes) =
            (keys::UPGRADE_STATE, ApiResource::erase::<k8s_openapi::api::core::v1::Node>(&()));
        let in_flight = format!("{state},{state} notin ({},{})", UpgradeState::Required, UpgradeState::Done);
        let events = stream::select_all([
            watch(client, &ResourceKind::NvidiaDriver.api(), None, "", "").map(Event::Drivers).boxed(),
            watch(client, &ResourceKind::ClusterPolicy.api(), None, "", "").map(Event::Policies).boxed(),
            watch(client, &ResourceKind::GpuCluster.api(), None, "", "").map(Event::GpuClusters).boxed(),
            watch(client, &nodes, None, &in_flight, "").map(Event::Nodes).boxed(),
        ]);
        let mut status = Self {
            name: driver.map(Into::into),
            client: client.clone(),
            events,
            drivers: None,
            policies: None,
            gpu_clusters: None,
            in_flight: None,
            asked_for_gpus: BTreeSet::new(),
            gpu_nodes: None,
            slices: None,
            halted_since: None,
            unknown_since: None,
            liveness,
            crds_are_nvidias,
            outage: None,
        };
        while status.drivers.is_none()
            || status.policies.is_none()
            || status.gpu_clusters.is_none()
            || status.in_flight.is_none()
        {
            status.receive().await?;
        }
        status.watch_gpus().await?;
        let overview = status.overview()?;
        Ok((status, overview))
    }

    /// Whether there is nothing more to wait for after `overview`, the one last given.
    pub fn has_ended(&self, overview: &Overview) -> bool {
        let has_lasted = |since: Option<Instant>, time| since.is_some_and(|since| since.elapsed() >= time);
        let patience = if overview.awaits_operator() { OPERATOR_PATIENCE } else { HALT_GRACE };
        overview.outcome == Outcome::Done
            || has_lasted(self.halted_since, HALT_GRACE)
            || has_lasted(self.unknown_since, patience)
    }

    /// The status after the next change, or after a second without one.
    pub async fn next(&mut self) -> Result<Overview, Error> {
        let mut deadline = Instant::now() + Duration::from_secs(1);
        let before = self.own_statuses();
        while let Ok(received) = timeout_at(deadline, self.receive()).await {
            received?;
            deadline = deadline.min(Instant::now() + BURST);
        }
        if self.own_statuses().iter().any(|status| !before.contains(status)) {
            self.liveness.note_written_status();
        }
        self.watch_gpus().await?;
        self.liveness.refresh(&self.client).await;
        self.overview()
    }

    /// Every status that this operator has written.
    fn own_statuses(&self) -> Vec<Status> {
        let all = (self.drivers.iter().flatten().map(|(_, it)| &it.status))
            .chain(self.policies.iter().flatten().map(|(_, it)| &it.status))
            .chain(self.gpu_clusters.iter().flatten().map(|(_, it)| &it.status));
        let is_own = |status: &&Status| StatusSource::of(Some(status), false) == StatusSource::Operator;
        all.flatten().filter(is_own).cloned().collect()
    }

    /// Starts to watch what the plugins offer, where that is of interest and allowed, and waits for the first list.
    async fn watch_gpus(&mut self) -> Result<(), Error> {
        let has_components = |status: Option<&Status>| status.is_some_and(|it| !it.components.is_empty());
        let in_use = self.stack_resources().filter(|(_, _, status)| has_components(*status));
        for resource in in_use.map(|(id, ..)| id.kind).collect::<Vec<_>>() {
            if !self.asked_for_gpus.insert(resource) {
                continue;
            }
            let Some(kind) = offers::readable_kind(&self.client, resource).await else { continue };
            let is_dra = resource == ResourceKind::GpuCluster;
            self.events.push(if is_dra {
                watch(&self.client, &kind, None, "", GpuSlice::FIELDS).map(Event::Slices).boxed()
            } else {
                watch(&self.client, &kind, None, keys::GPU_PRESENT, "").map(Event::GpuNodes).boxed()
            });
            while self.offer(resource).is_none() {
                self.receive().await?;
            }
        }
        Ok(())
    }

    fn offer(&self, resource: ResourceKind) -> Option<Offer> {
        match resource {
            ResourceKind::GpuCluster => self.slices.as_ref().map(Offer::of_dra_plugins),
            _ => self.gpu_nodes.as_ref().map(Offer::of_device_plugins),
        }
    }

    /// The ClusterPolicies and GPUClusters that were asked about.
    fn stack_resources(&self) -> impl Iterator<Item = (ResourceId, &ObjectMeta, Option<&Status>)> {
        let policies = self.policies.iter().flatten();
        let policies =
            policies.map(|(name, it)| (ResourceKind::ClusterPolicy, name, &it.object.metadata, &it.status));
        let clusters = self.gpu_clusters.iter().flatten();
        let clusters =
            clusters.map(|(name, it)| (ResourceKind::GpuCluster, name, &it.object.metadata, &it.status));
        policies
            .chain(clusters)
            .map(|(kind, name, meta, status)| {
                (ResourceId { kind, name: name.clone() }, meta, status.as_ref())
            })
            .filter(|(id, ..)| self.name.as_ref().is_none_or(|name| drivers::answers_to(id, name)))
    }

    fn stacks(&self, drivers: &[Driver]) -> Vec<StackStatus> {
        // The nodes of NVIDIADrivers get the components of the GPUCluster, if there is one.
        let has_gpu_cluster = self.gpu_clusters.iter().flatten().next().is_some();
        let delegator = if has_gpu_cluster { ResourceKind::GpuCluster } else { ResourceKind::ClusterPolicy };
        let stack = |(id, meta, status): (ResourceId, _, _)| {
            let serves = |driver: &&Driver| match driver.id.kind {
                ResourceKind::NvidiaDriver => id.kind == delegator && !driver.is_for_hosts,
                _ => driver.id == id,
            };
            let counts: Vec<_> =
                drivers.iter().filter(serves).filter_map(|it| it.status.as_ref()?.nodes).collect();
            let source = StatusSource::of(status, self.crds_are_nvidias);
            StackStatus::new(&id, meta, status, source, &counts, self.offer(id.kind))
        };
        self.stack_resources().map(stack).collect()
    }

    async fn receive(&mut self) -> Result<(), Error> {
        let (what, stored) = match self.events.next().await {
            Some(Event::Drivers(change)) => ("NVIDIADrivers", store(&mut self.drivers, change, &[404])),
            Some(Event::Policies(change)) => ("ClusterPolicies", store(&mut self.policies, change, &[404])),
            // A user who only looks after drivers may have no right to these.
            Some(Event::GpuClusters(change)) => {
                ("GPUClusters", store(&mut self.gpu_clusters, change, &[403, 404]))
            }
            Some(Event::GpuNodes(change)) => ("nodes", store(&mut self.gpu_nodes, change, &[])),
            Some(Event::Slices(change)) => ("ResourceSlices", store(&mut self.slices, change, &[])),
            // Nodes only add detail to the resources' status, so a user who may not list them does without.
            Some(Event::Nodes(change)) => ("nodes", store(&mut self.in_flight, change, &[403])),
            None => return std::future::pending().await,
        };
        let Err(error) = stored else { return Ok(()) };
        let now = Instant::now();
        let began =
            self.outage.filter(|(_, latest)| now - *latest < OUTAGE_GAP).map_or(now, |(began, _)| began);
        self.outage = Some((began, now));
        // An API server that is starting refuses everybody for a moment.
        let patience = if matches!(error.code(), Some(401 | 403)) { HALT_GRACE } else { LONGEST_OUTAGE };
        if now - began > patience { Err(Error::during(format!("watch {what}"))(error)) } else { Ok(()) }
    }

    fn overview(&mut self) -> Result<Overview, Error> {
        let policies = || self.policies.iter().flat_map(BTreeMap::values);
        let drivers =
            self.drivers.iter().flat_map(BTreeMap::values).map(|it| Driver::of_nvidia_driver(it, policies()));
        let all: Vec<_> = drivers.chain(policies().map(Driver::from)).collect();
        let mut shown: Vec<_> = all.iter().filter(|driver| driver.runs_driver).collect();
        let stacks = self.stacks(&all);
        if self.name.is_some() || shown.is_empty() {
            shown = match drivers::choose(&all, self.name.as_deref()) {
                Err(_) if stacks.iter().any(StackStatus::is_in_use) => Vec::new(),
                chosen => vec![chosen?],
            };
        }
        let state_of = |node: &str| {
            UpgradeState::parse(self.in_flight.as_ref()?.get(node)?.labels.get(keys::UPGRADE_STATE)?)
        };
        let now = Timestamp::now();
        let describe = |driver: &&Driver| {
            let source = StatusSource::of(driver.status.as_ref(), self.crds_are_nvidias);
            DriverStatus::new(driver, source, state_of, now)
        };
        let (drivers, liveness) = (shown.iter().map(describe).collect(), &self.liveness);
        let overview = Overview::new(drivers, stacks, liveness.operator(), &liveness.namespace, now);
        let since = |before: Option<Instant>, outcome| {
            before.or(Some(Instant::now())).filter(|_| overview.outcome == outcome)
        };
        self.halted_since = since(self.halted_since, Outcome::Halted);
        self.unknown_since = since(self.unknown_since, Outcome::Unknown);
        Ok(overview)
    }
}

/// False if the CRD cannot be read.
async fn crd_drops_counts(client: &Client, kind: ResourceKind) -> bool {
    let Ok(Some(crd)) = Collection::crds().get(client, kind.crd_name()).await else { return false };
    let counts = "/schema/openAPIV3Schema/properties/status/properties/nodes";
    items(&crd["spec"]["versions"]).iter().all(|version| version.pointer(counts).is_none())
}

/// Takes a change in. A refusal with one of the codes `as_empty` means that there are no such objects.
fn store<T: Named>(store: &mut Store<T>, change: Change<T>, as_empty: &[u16]) -> Result<(), RequestError> {
    match change.into_update() {
        Ok(update) => update.fold_into(store.get_or_insert_default()),
        Err(error) if error.code().is_some_and(|code| as_empty.contains(&code)) => {
            store.get_or_insert_default();
        }
        Err(error) => return Err(error),
    }
    Ok(())
}
