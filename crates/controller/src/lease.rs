//! Leader election by compare-and-swap on a Lease.
//!
//! Only local monotonic clocks count. A leader stops at its renew deadline, counted from when it *sent*
//! its last successful renewal; others wait for the longer lease duration, counted from when they
//! *saw* that renewal. So two never act together, however their wall clocks differ.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use gpu_driver_api::keys;
use gpu_driver_node::{RequestError, send};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{GetParams, PostParams};
use kube::core::Request;
use kube::{Client, Resource};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::health::Health;
use crate::requests::body;

const MARGIN: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(2);

/// How to take part in leader election.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Election {
    /// The namespace of the Lease.
    pub namespace: String,
    /// This process's name, which no other running process may have.
    pub identity: String,
    /// A leader that cannot renew for this long stops. The lease lasts five seconds longer.
    pub renew_deadline: Duration,
}

impl Election {
    /// An election with a renew deadline of ten seconds.
    pub fn new(namespace: &str, identity: &str) -> Self {
        Self {
            namespace: namespace.into(),
            identity: identity.into(),
            renew_deadline: Duration::from_secs(10),
        }
    }
}

pub(crate) struct Candidate<'a> {
    client: &'a Client,
    election: &'a Election,
    /// The Lease as we last wrote it, and until when that lets us act.
    held: Mutex<Option<(Lease, Instant)>>,
}

impl<'a> Candidate<'a> {
    pub(crate) fn new(client: &'a Client, election: &'a Election) -> Self {
        Self { client, election, held: Mutex::new(None) }
    }

    fn held(&self) -> Option<(Lease, Instant)> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn leases(&self) -> Request {
        Request::new(Lease::url_path(&(), Some(&self.election.namespace)))
    }

    fn retry(&self) -> Duration {
        RETRY.min(self.election.renew_deadline / 4)
    }

    pub(crate) fn is_leader(&self) -> bool {
        self.held
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .as_ref()
            .is_some_and(|(_, until)| Instant::now() < *until)
    }

    fn is_ours(&self, lease: &Lease) -> bool {
        holder(lease) == self.election.identity
    }

    async fn read(&self) -> Result<Lease, RequestError> {
        match send(self.client, self.leases().get(keys::LEASE, &GetParams::default())).await {
            Err(error) if error.code() == Some(404) => Ok(Lease::default()),
            answer => answer,
        }
    }

    async fn write(&self, lease: &Lease) -> Result<Lease, RequestError> {
        let request = body(lease).and_then(|json| match lease.metadata.resource_version {
            Some(_) => self.leases().replace(keys::LEASE, &PostParams::default(), json),
            None => self.leases().create(&PostParams::default(), json),
        });
        send(self.client, request).await
    }

    /// Writes our name into `lease`, if nobody has changed it since it was read.
    async fn claim(&self, mut lease: Lease) -> Result<(), RequestError> {
        let (sent, now, renews) = (Instant::now(), Some(MicroTime(Timestamp::now())), self.is_ours(&lease));
        lease.metadata.name = Some(keys::LEASE.into());
        let spec = lease.spec.get_or_insert_default();
        if !renews {
            spec.holder_identity = Some(self.election.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds =
            Some((self.election.renew_deadline + MARGIN).as_secs_f64().ceil() as i32);
        let written = self.write(&lease).await?;
        *self.held.lock().unwrap_or_else(PoisonError::into_inner) =
            Some((written, sent + self.election.renew_deadline));
        Ok(())
    }

    /// Returns once this process leads.
    pub(crate) async fn acquire(&self, health: &Health) {
        let mut seen: Option<(Lease, Instant)> = None;
        loop {
            let attempt = async {
                let lease = self.read().await?;
                // If the Lease is deleted, its duration is still waited out: its holder may not know yet.
                let vanished = lease.metadata.resource_version.is_none();
                if seen.as_ref().is_none_or(|(known, _)| known.spec != lease.spec && !vanished) {
                    seen = Some((lease.clone(), Instant::now()));
                }
                let (known, since) =
                    seen.as_ref().map_or((&lease, Instant::now()), |(known, since)| (known, *since));
                let duration = known
                    .spec
                    .as_ref()
                    .and_then(|spec| spec.lease_duration_seconds)
                    .unwrap_or(0)
                    .unsigned_abs();
                if holder(known).is_empty()
                    || self.is_ours(known)
                    || since.elapsed() > Duration::from_secs(duration.into())
                {
                    return self.claim(lease).await;
                }
                tracing::debug!(holder = holder(known), "standing by");
                health.standby();
                Ok(())
            };
            match attempt.await {
                Ok(()) if self.is_leader() => return,
                Err(error) if error.code() != Some(409) => {
                    let problem = format!("cannot read or take Lease {}: {error}", keys::LEASE);
                    tracing::warn!("{problem}");
                    health.failed(problem, None);
                }
                _ => {}
            }
            sleep(self.retry()).await;
        }
    }

    /// Keeps renewing, and returns the moment that this process may no longer act.
    pub(crate) async fn hold(&self) {
        while let Some((lease, until)) = self.held() {
            tokio::select! {
                biased;
                () = sleep_until(until) => break,
                renewed = self.renew(lease) => if !renewed { break },
            }
        }
        *self.held.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    /// Tries until it has renewed. False if the lease has passed to another.
    async fn renew(&self, lease: Lease) -> bool {
        let mut known = Some(lease);
        loop {
            sleep(self.retry()).await;
            let attempt = async {
                let lease = match known.take() {
                    Some(lease) => lease,
                    None => self.read().await?,
                };
                if self.is_ours(&lease) { self.claim(lease).await.map(|()| true) } else { Ok(false) }
            };
            // One hung request must not use up the whole deadline.
            match timeout(self.election.renew_deadline / 2, attempt)
                .await
                .unwrap_or(Err(RequestError::TimedOut))
            {
                Ok(renewed) => return renewed,
                Err(error) => tracing::warn!("cannot renew the lease: {error}"),
            }
        }
    }

    /// Lets the next leader start at once.
    pub(crate) async fn release(&self) {
        let hand_over = async {
            let mut lease = self.read().await?;
            if self.is_ours(&lease) {
                lease.spec.get_or_insert_default().holder_identity = Some(String::new());
                self.write(&lease).await?;
            }
            Ok(())
        };
        if let Err(error) = timeout(MARGIN, hand_over).await.unwrap_or(Err(RequestError::TimedOut)) {
            tracing::warn!("cannot release the lease: {error}");
        }
    }
}

fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}
