//! Following which operator is at work, while status is watched.

use std::time::Duration;

use kube::Client;
use tokio::time::Instant;

use crate::operator::{OperatorState, OperatorStatus};

/// As often as a leader renews its lease.
const PERIOD: Duration = Duration::from_secs(2);

pub(super) struct Liveness {
    pub(super) namespace: String,
    seen: OperatorStatus,
    seen_at: Instant,
    /// Whether this operator has written a status since then.
    status_was_written: bool,
    /// It has done so with no lease and no Deployment, as one does that runs by hand without an election.
    works_unelected: bool,
}

impl Liveness {
    pub(super) async fn start(client: &Client, namespace: String) -> Self {
        let seen = OperatorStatus::look_up(client, &namespace).await;
        Self { namespace, seen, seen_at: Instant::now(), status_was_written: false, works_unelected: false }
    }

    pub(super) fn note_written_status(&mut self) {
        self.status_was_written = true;
    }

    pub(super) async fn refresh(&mut self, client: &Client) {
        if self.seen_at.elapsed() < PERIOD {
            return;
        }
        let latest = OperatorStatus::look_up(client, &self.namespace).await;
        self.seen_at = Instant::now();
        // One failed request does not undo what is known.
        if latest.state != OperatorState::Unknown {
            let stays_absent = [&self.seen, &latest].iter().all(|it| it.state == OperatorState::Absent);
            let was_written = std::mem::take(&mut self.status_was_written);
            self.works_unelected = stays_absent && (self.works_unelected || was_written);
            self.seen = latest;
        }
    }

    pub(super) fn operator(&self) -> OperatorStatus {
        if self.works_unelected {
            OperatorStatus::new(OperatorState::Running, "an operator writes status without holding the lease")
        } else {
            self.seen.clone()
        }
    }
}
