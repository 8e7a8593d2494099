//! `status`: what the operator has reported, once or as it changes.

mod overview;

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use gpu_driver_api::{ClusterPolicy, NvidiaDriver, UpgradeState, keys};
use gpu_driver_decide::{Resource, ResourceKind};
use gpu_driver_model::{Named, Node};
use gpu_driver_node::{Change, RequestError, watch};
use jiff::Timestamp;
use kube::Client;
use kube::api::ApiResource;
use tokio::time::{Instant, timeout_at};

pub use self::overview::{DriverStatus, Outcome, Overview, WaitingNode};
use crate::Error;
use crate::drivers::{self, Driver};

/// A halt must last this long to end a watch. Just after a fix or a retry, status still shows the old halt.
const HALT_GRACE: Duration = Duration::from_secs(3);
/// Changes that come this close together are shown together.
const BURST: Duration = Duration::from_millis(100);
/// A watch outlasts a restart of the API server, but does not wait for ever.
const LONGEST_OUTAGE: Duration = Duration::from_secs(120);
/// Failures that are further apart than this belong to separate outages: a failing watch retries sooner.
const OUTAGE_GAP: Duration = Duration::from_secs(45);

#[allow(clippy::large_enum_variant, reason = "each is consumed at once")]
enum Event {
    Drivers(Change<Resource<NvidiaDriver>>),
    Policies(Change<Resource<ClusterPolicy>>),
    Nodes(Change<Node>),
}

/// The objects of one watch; `None` until it has listed.
type Store<T> = Option<BTreeMap<String, T>>;

/// Follows the status of one driver, or of all.
pub struct StatusWatch {
    name: Option<String>,
    events: BoxStream<'static, Event>,
    drivers: Store<Resource<NvidiaDriver>>,
    policies: Store<Resource<ClusterPolicy>>,
    in_flight: Store<Node>,
    halted_since: Option<Instant>,
    /// The first and the latest failure of the present outage.
    outage: Option<(Instant, Instant)>,
}

impl StatusWatch {
    /// Starts to watch, and gives the status as it is now.
    pub async fn start(client: &Client, driver: Option<&str>) -> Result<(Self, Overview), Error> {
        // A plain list fails at once, and says why, where a watch would keep trying.
        drivers::list(client).await?;
        let (state, nodes) =
            (keys::UPGRADE_STATE, ApiResource::erase::<k8s_openapi::api::core::v1::Node>(&()));
        let in_flight = format!("{state},{state} notin ({},{})", UpgradeState::Required, UpgradeState::Done);
        let events = stream::select_all([
            watch(client, &ResourceKind::NvidiaDriver.api(), None, "", "").map(Event::Drivers).boxed(),
            watch(client, &ResourceKind::ClusterPolicy.api(), None, "", "").map(Event::Policies).boxed(),
            watch(client, &nodes, None, &in_flight, "").map(Event::Nodes).boxed(),
        ]);
        let mut status = Self {
            name: driver.map(Into::into),
            events: events.boxed(),
            drivers: None,
            policies: None,
            in_flight: None,
            halted_since: None,
            outage: None,
        };
        while status.drivers.is_none() || status.policies.is_none() || status.in_flight.is_none() {
            status.receive().await?;
        }
        let overview = status.overview()?;
        Ok((status, overview))
    }

    /// Whether there is nothing more to wait for after `overview`, the one last given.
    pub fn has_ended(&self, overview: &Overview) -> bool {
        overview.outcome == Outcome::Done
            || self.halted_since.is_some_and(|since| since.elapsed() >= HALT_GRACE)
    }

    /// The status after the next change, or after a second without one.
    pub async fn next(&mut self) -> Result<Overview, Error> {
        let mut deadline = Instant::now() + Duration::from_secs(1);
        while let Ok(received) = timeout_at(deadline, self.receive()).await {
            received?;
            deadline = deadline.min(Instant::now() + BURST);
        }
        self.overview()
    }

    async fn receive(&mut self) -> Result<(), Error> {
        let (what, stored) = match self.events.next().await {
            Some(Event::Drivers(change)) => ("NVIDIADrivers", store(&mut self.drivers, change, &[404])),
            Some(Event::Policies(change)) => ("ClusterPolicies", store(&mut self.policies, change, &[404])),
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
        if self.name.is_some() || shown.is_empty() {
            shown = vec![drivers::choose(&all, self.name.as_deref())?];
        }
        let state_of = |node: &str| {
            UpgradeState::parse(self.in_flight.as_ref()?.get(node)?.labels.get(keys::UPGRADE_STATE)?)
        };
        let overview = Overview::new(&shown, state_of, Timestamp::now());
        self.halted_since =
            self.halted_since.or(Some(Instant::now())).filter(|_| overview.outcome == Outcome::Halted);
        Ok(overview)
    }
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
