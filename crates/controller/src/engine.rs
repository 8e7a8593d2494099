//! The one loop that takes in what is watched, decides, and writes.

use std::pin::pin;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use gpu_driver_decide::{Cluster, Input, Ledger, Site, Update, Uptime, Write, WriteError};
use gpu_driver_model::Node;
use gpu_driver_node::{RequestError, get_node};
use jiff::Timestamp;
use kube::Client;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::events::{Event, Outbox};
use crate::health::Health;
use crate::metrics::Metrics;
use crate::requests::perform;
use crate::{Observation, watch_cluster};

/// After a decision the loop rests this many times as long, so that a busy cluster's changes are taken
/// in batches and deciding keeps to a small share of one core at any size.
const REST_FACTOR: u32 = 50;
const LONGEST_REST: Duration = Duration::from_millis(100);
/// Deadlines are on the wall clock, which can jump; a long sleep is checked against it now and then.
const LONGEST_SLEEP: Duration = Duration::from_secs(300);
const READ_BACK_RETRY: Duration = Duration::from_secs(1);
/// After that many, the node is taken to refuse the patch, and its slot goes to another.
const ADMISSION_TRIES: u32 = 4;
const EVENTS_AT_ONCE: usize = 4;
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

struct Answer {
    write: Write,
    error: Option<RequestError>,
    read_back: Option<Input>,
}

pub(crate) struct Engine<'a> {
    client: &'a Client,
    namespace: &'a str,
    health: &'a Health,
    metrics: &'a Metrics,
    cluster: Cluster,
    ledger: Ledger,
    /// The zero of the ledger's clock.
    started: Instant,
    /// Polled here and not spawned, so that dropping the engine stops every write at once.
    writes: FuturesUnordered<BoxFuture<'a, Answer>>,
    events: FuturesUnordered<BoxFuture<'a, ()>>,
    outbox: Outbox,
    /// Until when the node watch and the pod watch count as broken, unless they deliver.
    blind_until: [Option<Instant>; 2],
}

impl<'a> Engine<'a> {
    pub(crate) fn new(client: &'a Client, site: &'a Site, health: &'a Health, metrics: &'a Metrics) -> Self {
        let (writes, events) = (FuturesUnordered::new(), FuturesUnordered::new());
        Self {
            client,
            namespace: &site.namespace,
            health,
            metrics,
            cluster: Cluster::new(site.clone()),
            ledger: Ledger::default(),
            started: Instant::now(),
            writes,
            events,
            outbox: Outbox::default(),
            blind_until: [None; 2],
        }
    }

    /// Runs until `shutdown`, and then lets the writes in flight finish. Sends nothing unless `may_write`.
    pub(crate) async fn run(mut self, may_write: impl Fn() -> bool, shutdown: impl Future<Output = ()>) {
        let mut observations = pin!(watch_cluster(self.client, self.namespace, &[]));
        let mut shutdown = pin!(shutdown);
        let (mut synced, mut changed) = (false, false);
        let (mut rested, mut due, mut took) = (Instant::now(), None, Duration::ZERO);
        let (mut alarm, mut event_alarm) = (pin!(sleep_until(rested)), pin!(sleep_until(rested)));
        loop {
            let next = if changed { Some(rested) } else { due.map(|due: Instant| due.max(rested)) }
                .filter(|_| synced);
            let next_event = self.send_events(self.instant(self.ledger.lull_at()));
            for (alarm, next) in [(&mut alarm, next), (&mut event_alarm, next_event)] {
                if let Some(next) = next.filter(|next| *next != alarm.deadline()) {
                    alarm.as_mut().reset(next);
                }
            }
            tokio::select! {
                () = &mut shutdown => break,
                Some(observation) = observations.next() => match observation {
                    Observation::Changed(input) => changed |= self.take_in(input),
                    Observation::Synced => {
                        tracing::info!("all watches have listed");
                        self.health.synced();
                        (synced, changed) = (true, true);
                    }
                    Observation::Failed { kind, error } => {
                        let problem = format!("cannot watch {kind}: {error}");
                        tracing::warn!("{problem}");
                        let until = self.health.failed(problem, error.retry_after());
                        if let Some(watch) = ["nodes", "pods"].iter().position(|plural| *plural == kind) {
                            self.blind_until[watch] = Some(until);
                        }
                    }
                    _ => {}
                },
                Some(answer) = self.writes.next() => {
                    self.settle(answer);
                    changed = true;
                }
                Some(()) = self.events.next() => {}
                () = &mut event_alarm, if next_event.is_some() => {}
                () = &mut alarm, if next.is_some() => {
                    let started = Instant::now();
                    due = self.decide(&may_write);
                    // The quicker of two, since one decision may have been preempted or derived everything anew.
                    let usual = std::mem::replace(&mut took, started.elapsed()).min(took);
                    rested = Instant::now() + (usual * REST_FACTOR).min(LONGEST_REST);
                    changed = false;
                }
            }
        }
        let finish = async {
            while let Some(answer) = self.writes.next().await {
                self.settle(answer);
            }
            self.send_events(None);
            while self.events.next().await.is_some() {
                self.send_events(None);
            }
        };
        if timeout(SHUTDOWN_GRACE, finish).await.is_err() {
            tracing::warn!("stopping with writes unanswered");
        }
    }

    fn uptime(&self) -> Uptime {
        Uptime(self.started.elapsed())
    }

    fn instant(&self, uptime: Option<Uptime>) -> Option<Instant> {
        self.started.checked_add(uptime?.0)
    }

    /// Returns whether the decision may have changed.
    fn take_in(&mut self, input: Input) -> bool {
        let sees_again = match input {
            Input::Nodes(_) => self.blind_until[0].take().is_some(),
            Input::Pods(_) => self.blind_until[1].take().is_some(),
            _ => false,
        };
        if let Input::Pods(Update::Applied(pod)) = &input {
            self.ledger.pod_seen(pod);
        }
        self.cluster.apply(input) || sees_again
    }

    /// Decides and sends. Returns when to decide again if nothing changes.
    fn decide(&mut self, may_write: &impl Fn() -> bool) -> Option<Instant> {
        let (now, wall) = (Instant::now(), Timestamp::now());
        let uptime = self.uptime();
        for input in self.ledger.take_passed_fences(uptime) {
            self.cluster.apply(input);
        }
        let decision = self.cluster.decide(wall, &self.ledger.feedback(uptime));
        self.metrics.decided(decision.overview);
        // A view of nodes or pods that is known to be stale is no ground for touching either.
        let blind_until = self.blind_until.into_iter().flatten().max().filter(|until| *until > now);
        let allowed = |write: &Write| may_write() && (blind_until.is_none() || write.node().is_none());
        let dispatch = self.ledger.admit(decision.writes.into_iter().filter(allowed).collect(), uptime);
        for write in dispatch.send {
            tracing::debug!("about to {write}");
            self.writes.push(send(self.client, self.namespace, write).boxed());
        }
        let deadline = decision.wake_at.map(|at| {
            now + Duration::try_from(at.duration_since(wall)).unwrap_or_default().min(LONGEST_SLEEP)
        });
        [self.instant(dispatch.decide_again_at), deadline, blind_until].into_iter().flatten().min()
    }

    fn settle(&mut self, Answer { write, error, read_back }: Answer) {
        if let Some(input) = read_back {
            self.cluster.apply(input);
        }
        let mut event = None;
        if let Some(message) =
            self.ledger.settle(&write, error.as_ref().map(write_error).as_ref(), self.uptime())
        {
            tracing::warn!("{message}");
            // If the API server is the trouble, an Event would only add to it.
            let refused = error.as_ref().and_then(RequestError::code).is_some_and(|code| code < 429);
            event = write.node().filter(|_| refused).map(|node| Event::new(node, true, message));
        }
        match (&write, error) {
            (Write::PatchNode { name, transition: Some((driver, transition)), .. }, None) => {
                tracing::info!(node = name, %driver, state = %transition.state, detail = transition.detail, "upgrade state changed");
                self.metrics.transition(driver, transition);
                event = Some(Event::of(name, transition));
            }
            (Write::Evict(_) | Write::PutDaemonSet(_) | Write::DeleteDaemonSet { .. }, None) => {
                tracing::info!("done: {write}")
            }
            _ => {}
        }
        if let Some(event) = event {
            self.outbox.push(event, Instant::now());
        }
    }

    /// Sends the Events that are due. Returns when the next is, if there will be room for it.
    fn send_events(&mut self, lull_at: Option<Instant>) -> Option<Instant> {
        let now = Instant::now();
        if let Some(until) = self.instant(self.ledger.throttled_until()).filter(|until| now < *until) {
            return Some(until);
        }
        while self.events.len() < EVENTS_AT_ONCE {
            let Some(event) = self.outbox.pop(lull_at, now) else { return self.outbox.due(lull_at, now) };
            self.events.push(event.send(self.client).boxed());
        }
        None
    }
}

fn write_error(error: &RequestError) -> WriteError {
    let mut write_error = WriteError::new(error.code(), error.to_string());
    write_error.retry_after = error.retry_after();
    write_error
}

async fn send(client: &Client, namespace: &str, write: Write) -> Answer {
    let mut tries = 0;
    loop {
        let error = match perform(client, namespace, &write).await {
            Ok(read_back) => return Answer { write, error: None, read_back },
            Err(error) => error,
        };
        // A patch may have been made though its answer was lost, and budgets rest on knowing.
        let in_doubt = error.code().is_none_or(|code| code >= 500);
        let Write::PatchNode { name, resource_version, takes_slot, .. } = &write else {
            return Answer { write, error: Some(error), read_back: None };
        };
        let node = if in_doubt || error.code() == Some(409) { read_back(client, name).await } else { None };
        // While the node is unchanged, an admission that timed out can still land. Sending it again settles that.
        let can_land = in_doubt
            && *takes_slot
            && node.as_ref().is_some_and(|node| node.resource_version == *resource_version);
        tries += 1;
        if !can_land || tries == ADMISSION_TRIES {
            return Answer { write, error: Some(error), read_back: node.map(Input::NodeReadBack) };
        }
        sleep(error.retry_after().unwrap_or(READ_BACK_RETRY)).await;
    }
}

async fn read_back(client: &Client, name: &str) -> Option<Node> {
    loop {
        match get_node(client, name).await {
            Ok(node) => return Some(node),
            Err(error) if error.code() == Some(404) => return None,
            Err(error) => sleep(error.retry_after().unwrap_or(READ_BACK_RETRY)).await,
        }
    }
}
