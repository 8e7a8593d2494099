//! Getting the pods of DaemonSets that cannot be paused off the driver.
//!
//! Such a pod comes straight back. The modules are unloaded in the moment between the end of one pod and
//! the start of the next, and a successor that is quicker than that is evicted too.

use std::collections::BTreeMap;
use std::time::Duration;

use gpu_driver_model::Pod;
use gpu_driver_node::{DrainError, NodePods, after, evict_on_node};
use tokio::time::Instant;
use tracing::{info, warn};

use super::{Run, kernel};
use crate::Error;
use crate::blockers::Usage;

/// Between two requests to evict the same pod.
const PAUSE: Duration = Duration::from_secs(5);

impl Run<'_> {
    pub(super) fn is_held_by_daemon_set_pod(&self, pods: &NodePods) -> Result<bool, Error> {
        let usage = Usage::of(self.host)?;
        Ok(pods.iter().any(|pod| self.settings.driver_users.restarts(pod) && usage.is_held_by(pod)))
    }

    /// Evicts the pods of the named DaemonSets that have a device open, and returns as soon as none has.
    pub(super) async fn evict_daemon_set_pods(&mut self, pods: &mut NodePods) -> Result<(), Error> {
        let (users, timeouts) = (&self.settings.driver_users, self.settings.timeouts);
        if !pods.iter().any(|pod| users.restarts(pod)) {
            return Ok(());
        }
        let deadline = after(timeouts.operands);
        let mut others_deadline = after(timeouts.holders);
        let mut ask_again_at = BTreeMap::new();
        loop {
            let usage = Usage::of(self.host)?;
            let holders: Vec<Pod> =
                pods.iter().filter(|pod| users.restarts(pod) && usage.is_held_by(pod)).cloned().collect();
            if !holders.is_empty() {
                others_deadline = after(timeouts.holders);
            } else if !usage.has_holders() || Instant::now() >= others_deadline {
                return Ok(());
            }
            if Instant::now() >= deadline {
                return Err(Error::Busy(usage.describe(&pods.iter().collect::<Vec<_>>())));
            }

            for pod in holders.iter().filter(|pod| !pod.terminating) {
                if ask_again_at.get(&pod.uid).is_some_and(|at| Instant::now() < *at) {
                    continue;
                }
                ask_again_at.insert(pod.uid.clone(), after(PAUSE));
                match evict_on_node(self.client, pod).await {
                    Ok(()) => info!("evicted pod {}, which holds the driver", pod.path()),
                    Err(error) if error.code() == Some(429) => {
                        warn!("pod {} cannot be evicted yet: {error}", pod.path())
                    }
                    Err(error) => return Err(Error::Drain(DrainError::Eviction(pod.path(), error))),
                }
            }
            pods.changed(after(kernel::POLL)).await.map_err(Error::during("watch the node's pods"))?;
        }
    }
}
