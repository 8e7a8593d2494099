use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::StreamExt;
use gpu_driver_model::eviction::{Obstacle, Rules, due, screen};
use gpu_driver_model::{Backoff, Claims, Pod};
use tokio::time::Instant;

use crate::calls::could_evict;
use crate::retry::{Failures, with_retries};
use crate::{NodePods, RequestError, after, evict_on_node};

const EVICTIONS_AT_ONCE: usize = 8;
/// Between attempts on a pod that a disruption budget protects. kubectl pauses for five seconds.
const EVICTION_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));

/// Why pods are still on the node.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DrainError {
    /// The rules forbid evicting this pod.
    #[error(transparent)]
    Forbidden(#[from] Obstacle),
    /// The time ran out. Each pod that is left is named, with the last refusal to evict it.
    #[error("time ran out waiting for {}", .0.join(", "))]
    TimedOut(Vec<String>),
    /// The eviction of this pod failed for another reason than a disruption budget.
    #[error("cannot evict pod {0}: {1}")]
    Eviction(String, RequestError),
    /// Pods or claims could not be read.
    #[error(transparent)]
    Request(#[from] RequestError),
}

impl NodePods {
    /// Checks that the rules allow evicting every selected pod.
    pub async fn screen(
        &mut self,
        select: impl Fn(&Pod, &Claims) -> bool,
        rules: Rules,
    ) -> Result<(), DrainError> {
        self.read_claims().await?;
        let selected: Vec<_> = self.iter().filter(|pod| select(pod, self.claims())).collect();
        Ok(screen(&selected, rules, &[])?)
    }

    /// Evicts the selected pods, also those that appear meanwhile, and returns when they are gone.
    /// Nothing is evicted while the rules forbid it for one of them.
    pub async fn drain(
        &mut self,
        select: impl Fn(&Pod, &Claims) -> bool,
        rules: Rules,
        timeout: Duration,
    ) -> Result<(), DrainError> {
        self.drain_in_turn(&BTreeSet::new(), select, rules, timeout).await
    }

    /// Like [`Self::drain`], but the pods whose eviction is refused in a dry run are asked for first. The others
    /// are spared until that has succeeded, so that they do not lose their work for nothing.
    pub async fn drain_protected_first(
        &mut self,
        select: impl Fn(&Pod, &Claims) -> bool,
        rules: Rules,
        timeout: Duration,
    ) -> Result<(), DrainError> {
        self.screen(&select, rules).await?;
        let candidates = self.due(&select);
        let mut protected = BTreeSet::new();
        if candidates.len() > 1 {
            for pod in candidates {
                if !could_evict(&self.client.clone(), &pod).await {
                    protected.insert(pod.uid);
                }
            }
        }
        self.drain_in_turn(&protected, select, rules, timeout).await
    }

    /// The selected pods that may be asked to go now.
    fn due(&self, select: impl Fn(&Pod, &Claims) -> bool) -> Vec<Pod> {
        let selected: Vec<_> = self.iter().filter(|pod| select(pod, self.claims())).collect();
        due(&selected).into_iter().cloned().collect()
    }

    /// Evicts the pods with the UIDs in `first`, and then the rest.
    async fn drain_in_turn(
        &mut self,
        first: &BTreeSet<String>,
        select: impl Fn(&Pod, &Claims) -> bool,
        rules: Rules,
        timeout: Duration,
    ) -> Result<(), DrainError> {
        let deadline = after(timeout);
        let mut evicted = BTreeSet::new();
        let mut refusals = BTreeMap::new();
        let mut failures = Failures::new(EVICTION_BACKOFF);
        let mut retry_at = Instant::now();
        loop {
            self.screen(&select, rules).await?;
            let left: Vec<_> = self.iter().filter(|pod| select(pod, self.claims())).cloned().collect();
            if left.is_empty() {
                return Ok(());
            }
            if Instant::now() >= deadline {
                let describe = |pod: &Pod| match refusals.get(&pod.uid) {
                    Some(refusal) => format!("pod {} ({refusal})", pod.path()),
                    None => format!("pod {}", pod.path()),
                };
                return Err(DrainError::TimedOut(left.iter().map(describe).collect()));
            }

            let mut next = self.due(&select);
            next.retain(|pod| !evicted.contains(&pod.uid));
            if next.iter().any(|pod| first.contains(&pod.uid)) {
                next.retain(|pod| first.contains(&pod.uid));
            }
            if !next.is_empty() && Instant::now() >= retry_at {
                for (pod, answer) in self.evict_each(next.clone()).await {
                    match answer.map_err(|error| DrainError::Eviction(pod.path(), error))? {
                        None => {
                            tracing::info!("evicted pod {}", pod.path());
                            refusals.remove(&pod.uid);
                            evicted.insert(pod.uid);
                        }
                        Some(refusal) => {
                            if !refusals.contains_key(&pod.uid) {
                                tracing::warn!("pod {} cannot be evicted yet: {refusal}", pod.path());
                            }
                            refusals.insert(pod.uid, refusal);
                        }
                    }
                }
                retry_at = Instant::now() + failures.next_pause();
            }
            self.changed(if next.is_empty() { deadline } else { deadline.min(retry_at) }).await?;
        }
    }

    /// Tries once to evict each pod, and gives each with its answer.
    fn evict_each(&self, pods: Vec<Pod>) -> impl Future<Output = Vec<(Pod, Answer)>> + use<> {
        let (client, patience) = (self.client.clone(), self.patience);
        let evict_one = move |pod: Pod| {
            let client = client.clone();
            async move {
                let attempt = || async {
                    match evict_on_node(&client, &pod).await {
                        Err(error) if error.code() == Some(429) => Ok(Some(error)),
                        result => result.map(|()| None),
                    }
                };
                let answer = with_retries(patience, attempt).await;
                (pod, answer)
            }
        };
        futures::stream::iter(pods).map(evict_one).buffered(EVICTIONS_AT_ONCE).collect()
    }
}

/// `Ok(None)` if the pod was evicted, and `Ok(Some(refusal))` if a disruption budget protects it for now.
type Answer = Result<Option<RequestError>, RequestError>;
