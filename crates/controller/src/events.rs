//! Events, under the source and reason that alerts for NVIDIA's operator look for.

use std::collections::VecDeque;
use std::time::Duration;

use gpu_driver_api::UpgradeState;
use gpu_driver_decide::ResourceId;
use gpu_driver_model::Sickness;
use gpu_driver_node::send;
use gpu_driver_upgrade::Transition;
use jiff::Timestamp;
use kube::Client;
use kube::api::PostParams;
use kube::core::Request;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::Instant;

use crate::requests::body;

/// The longest that an Event waits for a lull.
const PATIENCE: Duration = Duration::from_secs(30);
/// With over half this many queued, Events go at once. At this many, the oldest normal one is dropped.
const BACKLOG: usize = 4000;

/// The log has them all.
const MOST_NAMED_PODS: usize = 10;

/// Events that are yet to be sent. Warnings go at once; the others let the work on nodes go first.
#[derive(Default)]
pub(crate) struct Outbox {
    /// Each Event, with the latest time to send it.
    events: VecDeque<(Event, Instant)>,
}

impl Outbox {
    pub(crate) fn push(&mut self, event: Event, now: Instant) {
        if self.events.len() == BACKLOG {
            let oldest = self.events.iter().position(|(event, _)| !event.warning);
            self.events.remove(oldest.unwrap_or(BACKLOG - 1));
        }
        if event.warning {
            self.events.push_front((event, now));
        } else {
            self.events.push_back((event, now + PATIENCE));
        }
    }

    /// When the next is due, given when the next lull begins.
    pub(crate) fn due(&self, lull_at: Option<Instant>, now: Instant) -> Option<Instant> {
        let (_, latest) = self.events.front()?;
        Some(lull_at.filter(|_| self.events.len() <= BACKLOG / 2).unwrap_or(now).min(*latest))
    }

    pub(crate) fn pop(&mut self, lull_at: Option<Instant>, now: Instant) -> Option<Event> {
        self.due(lull_at, now).filter(|due| *due <= now)?;
        self.events.pop_front().map(|(event, _)| event)
    }
}

/// What an Event is about.
pub(crate) struct Subject {
    api_version: String,
    kind: String,
    name: String,
    uid: Option<String>,
}

impl Subject {
    /// `kubectl describe node` finds Events by a UID that is the node's name, as the kubelet writes them.
    pub(crate) fn node(name: &str) -> Self {
        Self { api_version: "v1".into(), kind: "Node".into(), name: name.into(), uid: Some(name.into()) }
    }

    pub(crate) fn namespace(name: &str) -> Self {
        Self { api_version: "v1".into(), kind: "Namespace".into(), name: name.into(), uid: None }
    }

    pub(crate) fn resource(id: &ResourceId, uid: Option<&str>) -> Self {
        let api = id.kind.api();
        Self { api_version: api.api_version, kind: api.kind, name: id.name.clone(), uid: uid.map(Into::into) }
    }
}

pub(crate) struct Event {
    subject: Subject,
    warning: bool,
    reason: &'static str,
    message: String,
    happened: Timestamp,
}

impl Event {
    pub(crate) fn new(subject: Subject, warning: bool, message: String) -> Self {
        Self { subject, warning, reason: "GPUDriverUpgrade", message, happened: Timestamp::now() }
    }

    pub(crate) fn of_sickness(node: &str, sickness: &Sickness) -> Self {
        Self { reason: "GPUUnhealthy", ..Self::new(Subject::node(node), true, sickness.message.clone()) }
    }

    pub(crate) fn of(node: &str, transition: &Transition) -> Self {
        let warning = transition.state == UpgradeState::Failed;
        let cause = if warning { format!(": {}", transition.detail) } else { String::new() };
        let message = format!(
            "Successfully updated node state label to {}{cause} ({})",
            transition.state,
            particulars(transition)
        );
        Self::new(Subject::node(node), warning, message)
    }

    /// Sends it once. An Event that is lost is not worth a retry.
    pub(crate) async fn send(self, client: &Client) {
        let happened = k8s_openapi::apimachinery::pkg::apis::meta::v1::Time(self.happened);
        let Subject { api_version, kind, name, uid } = self.subject;
        let event = json!({
            "metadata": {"generateName": "gpu-driver-upgrade."},
            "involvedObject": {"apiVersion": api_version, "kind": kind, "name": name, "uid": uid},
            "source": {"component": "nvidia-gpu-operator"},
            "reason": self.reason,
            "type": if self.warning { "Warning" } else { "Normal" },
            "message": self.message,
            "count": 1, "firstTimestamp": happened, "lastTimestamp": happened,
        });
        let request = body(&event).and_then(|event| {
            Request::new("/api/v1/namespaces/default/events").create(&PostParams::default(), event)
        });
        if let Err(error) = send::<IgnoredAny>(client, request).await {
            tracing::warn!("cannot record an Event for {kind} {name}: {error}");
        }
    }
}

/// Such as "driver 570.1 to 580.2, rollout ID, evicted ml/train-0".
fn particulars(transition: &Transition) -> String {
    let [from, to] = [&transition.from_version, &transition.to_version]
        .map(|version| if version.is_empty() { "none" } else { version });
    let has_new_driver = transition.tasks.is_empty() || from != to;
    let of_driver = has_new_driver.then(|| format!("driver {from} to {to}, rollout {}", transition.rollout));
    let all: Vec<_> = of_driver.into_iter().chain(transition.tasks.iter().map(ToString::to_string)).collect();
    let mut text = all.join(", ");
    let (named, others) = transition.evicted.split_at(transition.evicted.len().min(MOST_NAMED_PODS));
    if !named.is_empty() {
        text += &format!(", evicted {}", named.join(", "));
    }
    if !others.is_empty() {
        text += &format!(" and {} more", others.len());
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn normal(node: &str) -> Event {
        Event::new(Subject::node(node), false, String::new())
    }

    #[test]
    fn only_warnings_go_before_a_lull_or_the_end_of_patience() {
        let (mut outbox, now) = (Outbox::default(), Instant::now());
        let (soon, never) = (now + Duration::from_secs(1), now + PATIENCE * 2);
        for event in [normal("a"), normal("b"), Event::new(Subject::node("c"), true, String::new())] {
            outbox.push(event, now);
        }
        let mut pop = |lull_at, now| outbox.pop(Some(lull_at), now).map(|event| event.subject.name);
        assert_eq!([pop(soon, now), pop(soon, now)], [Some("c".into()), None]);
        assert_eq!([pop(soon, soon), pop(never, soon)], [Some("a".into()), None]);
        assert_eq!(pop(never, now + PATIENCE), Some("b".into()));
    }

    #[test]
    fn a_backlog_waits_for_no_lull_and_loses_no_warning() {
        let (mut outbox, now) = (Outbox::default(), Instant::now());
        outbox.push(Event::new(Subject::node("failed"), true, String::new()), now);
        (0..BACKLOG).for_each(|node| outbox.push(normal(&node.to_string()), now));
        let sent = std::iter::from_fn(|| outbox.pop(Some(now + PATIENCE), now));
        let sent: Vec<_> = sent.map(|event| event.subject.name).collect();
        assert_eq!((&sent[..2], sent.len()), (&["failed".to_owned(), "1".into()][..], BACKLOG / 2));
    }
}
