//! The one loop that takes in what is watched, decides, and writes.

use std::pin::pin;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{BoxStream, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use gpu_driver_decide::{
    Cluster, Dispatch, DryRun, Input, Ledger, Read, Site, Target, Uptime, Write, WriteError,
};
use gpu_driver_node::RequestError;
use gpu_driver_watch::{COMPONENT_KINDS, Observation, watch_cluster};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodTemplateSpec;
use kube::Client;
use tokio::time::{Instant, sleep_until, timeout};

use crate::events::{Event, Outbox, Subject};
use crate::health::Health;
use crate::metrics::Metrics;
use crate::reads::Found;
use crate::writes::{Sent, write_error};
use crate::{reads, writes};

/// Deadlines are on the wall clock, which can jump; a long sleep is checked against it now and then.
const LONGEST_SLEEP: Duration = Duration::from_secs(300);
/// For news that [can wait](Input::can_wait).
const MOMENT: Duration = Duration::from_millis(100);
const EVENTS_AT_ONCE: usize = 4;
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

enum Answer {
    Write(Box<Sent>),
    Read(Read, Result<Found, WriteError>),
    DryRun(Box<Tried>),
}

struct Tried {
    dry_run: DryRun,
    sent: PodTemplateSpec,
    stored: Result<PodTemplateSpec, WriteError>,
}

pub(crate) struct Engine<'a> {
    client: &'a Client,
    site: &'a Site,
    health: &'a Health,
    metrics: &'a Metrics,
    observations: BoxStream<'static, Observation>,
    /// Whether every watch has listed. Nothing is decided before.
    is_synced: bool,
    cluster: Cluster,
    ledger: Ledger,
    /// The zero of the ledger's clock.
    started: Instant,
    /// Polled here and not spawned, so that dropping the engine stops every write at once.
    requests: FuturesUnordered<BoxFuture<'a, Answer>>,
    events: FuturesUnordered<BoxFuture<'a, ()>>,
    outbox: Outbox,
}

impl<'a> Engine<'a> {
    pub(crate) fn new(client: &'a Client, site: &'a Site, health: &'a Health, metrics: &'a Metrics) -> Self {
        Self {
            client,
            site,
            health,
            metrics,
            observations: watch_cluster(client, &site.namespace, COMPONENT_KINDS).boxed(),
            is_synced: false,
            cluster: Cluster::new(site.clone()),
            ledger: Ledger::default(),
            started: Instant::now(),
            requests: FuturesUnordered::new(),
            events: FuturesUnordered::new(),
            outbox: Outbox::default(),
        }
    }

    /// Runs until `shutdown`, and then lets the writes in flight finish. Sends nothing unless `may_write`.
    pub(crate) async fn run(mut self, may_write: impl Fn() -> bool, shutdown: impl Future<Output = ()>) {
        let mut shutdown = pin!(shutdown);
        // What comes before the timer's next tick shares one decision.
        let mut decide_at = None::<Instant>;
        let within = |at: Option<Instant>, time| at.into_iter().chain([Instant::now() + time]).min();
        let (mut alarm, mut event_alarm) = (pin!(sleep_until(self.started)), pin!(sleep_until(self.started)));
        loop {
            let next_decision = decide_at.filter(|_| self.is_synced);
            let next_event = self.send_events(self.instant(self.ledger.lull_at()));
            for (alarm, next) in [(&mut alarm, next_decision), (&mut event_alarm, next_event)] {
                if let Some(next) = next.filter(|next| *next != alarm.deadline()) {
                    alarm.as_mut().reset(next);
                }
            }
            tokio::select! {
                () = &mut shutdown => break,
                Some(observation) = self.observations.next() => {
                    if let Some(time) = self.observe(observation) {
                        decide_at = within(decide_at, time);
                    }
                }
                Some(answer) = self.requests.next() => {
                    self.settle(answer);
                    decide_at = within(decide_at, Duration::ZERO);
                }
                Some(()) = self.events.next() => {}
                () = &mut event_alarm, if next_event.is_some() => {}
                () = &mut alarm, if next_decision.is_some() => decide_at = self.decide(may_write()),
            }
        }
        if timeout(SHUTDOWN_GRACE, self.finish()).await.is_err() {
            tracing::warn!("stopping with writes unanswered");
        }
    }

    async fn finish(&mut self) {
        while let Some(answer) = self.requests.next().await {
            self.settle(answer);
        }
        self.send_events(None);
        while self.events.next().await.is_some() {
            self.send_events(None);
        }
    }

    fn uptime(&self) -> Uptime {
        Uptime(self.started.elapsed())
    }

    fn instant(&self, uptime: Option<Uptime>) -> Option<Instant> {
        self.started.checked_add(uptime?.0)
    }

    /// Returns how soon to decide, if the decision may have changed.
    fn observe(&mut self, observation: Observation) -> Option<Duration> {
        let at_once = Some(Duration::ZERO);
        match observation {
            Observation::Changed(input) => {
                let frees_a_write = self.ledger.observe(&input, self.uptime());
                let time = if input.can_wait() && !frees_a_write { MOMENT } else { Duration::ZERO };
                (self.cluster.apply(input) || frees_a_write).then_some(time)
            }
            Observation::Synced => {
                tracing::info!("all watches have listed");
                self.health.synced();
                self.is_synced = true;
                at_once
            }
            // Permissions that were written for drivers alone do no harm until a component is asked for.
            Observation::Failed { kind, error }
                if error.code() == Some(403) && COMPONENT_KINDS.contains(&&*kind) =>
            {
                tracing::warn!("cannot watch {kind}, which components need: {error}");
                self.cluster.apply(Input::Forbidden(kind)).then_some(Duration::ZERO)
            }
            Observation::Failed { kind, error } => {
                let problem = format!("cannot watch {kind}: {error}");
                tracing::warn!("{problem}");
                self.health.failed(problem, error.retry_after());
                if matches!(&error, RequestError::Transport(cause) if matches!(**cause, kube::Error::ReadEvents(_)))
                {
                    self.ledger.watch_dropped(&kind, self.uptime());
                    return at_once;
                }
                let error = write_error(&error);
                let news = self.ledger.watch_failed(&kind, &error, self.uptime());
                if let Some(message) = news.filter(|_| is_refusal(&error)) {
                    self.report(self.namespace(), message);
                }
                at_once
            }
            _ => None,
        }
    }

    /// Decides and sends. Returns when to decide again if nothing changes.
    fn decide(&mut self, may_write: bool) -> Option<Instant> {
        let (now, wall, uptime) = (Instant::now(), Timestamp::now(), self.uptime());
        for input in self.ledger.passed_fences() {
            self.cluster.apply(input);
        }
        let mut decision = self.cluster.decide(wall, &self.ledger.feedback(uptime));
        self.metrics.decided(std::mem::take(&mut decision.overview), decision.nodes_assessed);
        let deadline = decision.wake_at.map(|at| {
            now + Duration::try_from(at.duration_since(wall)).unwrap_or_default().min(LONGEST_SLEEP)
        });
        if !may_write {
            return deadline;
        }
        let dispatch = self.ledger.admit(decision, uptime);
        let held_until = self.instant(dispatch.decide_again_at);
        self.dispatch(dispatch);
        deadline.into_iter().chain(held_until).min()
    }

    fn dispatch(&mut self, dispatch: Dispatch) {
        let (client, namespace) = (self.client, self.site.namespace.as_str());
        for write in dispatch.send {
            tracing::debug!("about to {write}");
            self.requests
                .push(writes::send(client, namespace, write).map(|sent| Answer::Write(sent.into())).boxed());
        }
        for read in dispatch.reads {
            let request = async move {
                let found = reads::read(client, namespace, &read).await;
                Answer::Read(read, found.map_err(|error| write_error(&error)))
            };
            self.requests.push(request.boxed());
        }
        for dry_run in dispatch.dry_runs {
            let sent = self.cluster.dry_run_pod(&dry_run).unwrap_or_default();
            let request = async move {
                let stored =
                    reads::dry_run(client, namespace, &sent).await.map_err(|error| write_error(&error));
                Answer::DryRun(Box::new(Tried { dry_run, sent, stored }))
            };
            self.requests.push(request.boxed());
        }
        if let Some(cause) = dispatch.list_again {
            let message = format!("listing everything again, because {cause}");
            tracing::warn!("{message}");
            self.report(self.namespace(), message);
            self.observations = watch_cluster(client, namespace, COMPONENT_KINDS).boxed();
            self.cluster = Cluster::new(self.site.clone());
            self.is_synced = false;
        }
    }

    fn settle(&mut self, answer: Answer) {
        let now = self.uptime();
        match answer {
            Answer::Write(sent) => self.settle_write(*sent),
            Answer::Read(Read::PodsOfNode(node), Ok(found))
                if self.cluster.has_missed_deletion(&node, &found.uids) =>
            {
                self.ledger.missed_deletion(now);
            }
            Answer::Read(read, found) => {
                self.ledger.settle_read(&read, found.as_ref().map(|it| it.version), now)
            }
            Answer::DryRun(tried) => {
                let Tried { dry_run, sent, stored } = &*tried;
                if let Some(message) = self.ledger.settle_dry_run(dry_run, sent, stored.as_ref(), now) {
                    tracing::warn!("{message}");
                    self.report(self.namespace(), message);
                }
            }
        }
    }

    fn settle_write(&mut self, Sent { write, error, read_back }: Sent) {
        let node = if let Some(Input::NodeReadBack(node)) = &read_back { Some(node) } else { None };
        let answer = error.as_ref().map_or(Ok(node), Err);
        if let Some(message) = self.ledger.settle(&write, answer, self.uptime()) {
            tracing::warn!("{message}");
            if error.as_ref().is_none_or(is_refusal) {
                self.report(self.subject_of(&write), message);
            }
        }
        if let Some(input) = read_back {
            self.cluster.apply(input);
        }
        match (&write, error) {
            (Write::PatchNode { name, transition: Some((driver, transition)), .. }, None) => {
                tracing::info!(
                    node = name,
                    %driver,
                    state = %transition.state,
                    from = transition.from_version,
                    to = transition.to_version,
                    rollout = transition.rollout,
                    evicted = transition.evicted.join(","),
                    detail = transition.detail,
                    "upgrade state changed"
                );
                self.metrics.transition(driver, transition);
                self.outbox.push(Event::of(name, transition), Instant::now());
            }
            (Write::PatchNode { name, patch, .. }, None) => {
                if let Some(sickness) = patch.sickness().flatten().filter(|it| it.is_certain) {
                    tracing::warn!(node = name, detail = sickness.message, "a GPU is sick");
                    self.outbox.push(Event::of_sickness(name, sickness), Instant::now());
                }
            }
            (Write::SetStatus { resource, notices, .. }, None) => {
                for notice in notices {
                    let of_resource = || Subject::resource(resource, self.cluster.uid_of(resource));
                    let subject = notice.node.as_deref().map_or_else(of_resource, Subject::node);
                    self.outbox
                        .push(Event::new(subject, notice.is_warning, notice.message.clone()), Instant::now());
                }
            }
            (Write::DeletePod { .. }, None) if write.node().is_none() => {
                tracing::info!("done: {write}, whose component has new settings")
            }
            (
                Write::Evict(_) | Write::PutDaemonSet(_) | Write::DeleteDaemonSet { .. } | Write::Share(_),
                None,
            ) => {
                tracing::info!("done: {write}")
            }
            _ => {}
        }
    }

    fn subject_of(&self, write: &Write) -> Subject {
        match (write.node(), write.target()) {
            (Some(node), _) => Subject::node(node),
            (None, Target::Resource(id) | Target::Finalizers(id)) => {
                Subject::resource(&id, self.cluster.uid_of(&id))
            }
            _ => self.namespace(),
        }
    }

    /// What Events are about that concern no one node or resource.
    fn namespace(&self) -> Subject {
        Subject::namespace(&self.site.namespace)
    }

    fn report(&mut self, subject: Subject, warning: String) {
        self.outbox.push(Event::new(subject, true, warning), Instant::now());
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

/// Whether someone has said no. If instead the API server is in trouble, an Event would only add to that.
fn is_refusal(error: &WriteError) -> bool {
    error.is_from_admission() || error.code.is_some_and(|code| code < 429)
}
