//! One fence for many nodes.
//!
//! A pod can be bound to a node just before its cordon, and be unknown to a pod watch that lags. So the
//! operator changes a pod after it has seen the cordon, and waits for that change on the watch. A change to
//! any pod will do, so of the fences that one decision wants, only the first is sent.

use std::collections::BTreeMap;
use std::time::Duration;

use gpu_driver_model::Pod;

use super::uptime::Uptime;
use crate::decision::PodRef;
use crate::store::Input;

/// After this a node sends its own fence, so that a slow one holds up no other node.
const PATIENCE: Duration = Duration::from_secs(1);
/// A node that is still not empty this long after a shared fence gets its own, which outlasts this process.
const SHARE_LASTS: Duration = Duration::from_secs(5);
const FORGET_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Fences {
    /// Those that have yet to come back.
    batches: Vec<Batch>,
    /// Whether the last batch is of the decision that is being admitted, and so not sent yet.
    open: bool,
    /// By node.
    shares: BTreeMap<String, Share>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Share {
    token: String,
    /// When the node may send its own fence.
    until: Uptime,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Batch {
    pod_uid: String,
    mark: String,
    /// The nodes that it stands for, each with its token.
    tokens: BTreeMap<String, String>,
    sent: Uptime,
    /// The patch names a version without the mark, so its success shows that the mark is of this batch.
    written: bool,
    seen: bool,
}

impl Batch {
    fn marks(&self, uid: &str, token: &str) -> bool {
        self.pod_uid == uid && self.mark == token
    }
}

impl Fences {
    /// Takes in a fence that is wanted. Returns until when it is not to be sent, because another stands
    /// for it or is about to.
    pub(super) fn share(&mut self, pod: &PodRef, token: &str, now: Uptime) -> Option<Uptime> {
        if let Some(share) = self.shares.get(&pod.node).filter(|share| share.token == token) {
            return Some(share.until).filter(|until| now < *until);
        }
        let joins = self.open;
        if !joins {
            let unanswered =
                self.batches.last().filter(|last| !last.written).map(|last| last.sent + PATIENCE);
            if let Some(until) = unanswered.filter(|until| now < *until) {
                return Some(until);
            }
            let (pod_uid, mark, tokens) = (pod.uid.clone(), token.into(), BTreeMap::new());
            self.batches.push(Batch { pod_uid, mark, tokens, sent: now, written: false, seen: false });
            self.open = true;
        }
        self.batches.last_mut()?.tokens.insert(pod.node.clone(), token.into());
        self.shares.insert(pod.node.clone(), Share { token: token.into(), until: now + PATIENCE });
        joins.then_some(now + PATIENCE)
    }

    /// Ends a decision. A cordon that is seen from now on needs a later fence.
    pub(super) fn close(&mut self, now: Uptime) {
        self.open = false;
        self.batches.retain(|batch| now < batch.sent + FORGET_AFTER);
        self.shares.retain(|_, share| now < share.until + FORGET_AFTER);
    }

    pub(super) fn answered(&mut self, pod: &PodRef, token: &str, succeeded: bool) {
        let is_its_own = |batch: &Batch| batch.marks(&pod.uid, token) && !batch.written;
        let Some(index) = self.batches.iter().position(is_its_own) else { return };
        if succeeded {
            self.batches[index].written = true;
        } else {
            self.batches.remove(index).tokens.keys().for_each(|node| _ = self.shares.remove(node));
        }
    }

    pub(super) fn seen(&mut self, pod: &Pod) {
        let Some(driver) = &pod.driver else { return };
        self.batches.iter_mut().for_each(|batch| batch.seen |= batch.marks(&pod.uid, &driver.fence));
    }

    /// The cordons that the pod watch has got past since the last call.
    pub(super) fn take_passed(&mut self, now: Uptime) -> Vec<Input> {
        let done = self.batches.extract_if(.., |batch| batch.written && batch.seen);
        let pass = |(node, token): (String, String)| {
            if let Some(share) = self.shares.get_mut(&node).filter(|share| share.token == token) {
                share.until = now + SHARE_LASTS;
            }
            Input::Fenced { node, token }
        };
        done.flat_map(|batch| batch.tokens).map(pass).collect()
    }
}

#[cfg(test)]
mod tests {
    use gpu_driver_api::keys;
    use serde_json::{from_value, json};

    use super::*;

    fn pod(node: &str, mark: &str) -> Pod {
        let metadata = json!({
            "uid": node, "labels": {keys::COMPONENT: keys::DRIVER_COMPONENT}, "annotations": {keys::FENCE: mark},
        });
        from_value(json!({"metadata": metadata, "spec": {"nodeName": node}})).unwrap()
    }

    /// The nodes whose fences are sent, of those that one decision wants.
    fn decide(fences: &mut Fences, nodes: &[&'static str], now: Uptime) -> Vec<&'static str> {
        let is_sent = |node: &&str| fences.share(&(&pod(node, "")).into(), "token", now).is_none();
        let sent = nodes.iter().copied().filter(is_sent).collect();
        fences.close(now);
        sent
    }

    fn answer(fences: &mut Fences, node: &str, succeeded: bool) {
        fences.answered(&(&pod(node, "")).into(), "token", succeeded);
    }

    fn passed(fences: &mut Fences, now: Uptime) -> Vec<String> {
        let node = |input| if let Input::Fenced { node, .. } = input { Some(node) } else { None };
        let mut nodes: Vec<_> = fences.take_passed(now).into_iter().filter_map(node).collect();
        nodes.sort();
        nodes
    }

    #[test]
    fn a_fence_stands_only_for_the_cordons_that_were_seen_before_it_was_sent() {
        let (mut fences, now) = (Fences::default(), Uptime::default());
        assert_eq!(decide(&mut fences, &["a", "b"], now), ["a"]);
        assert!(decide(&mut fences, &["b", "c"], now).is_empty());
        answer(&mut fences, "a", true);
        fences.seen(&pod("a", "an earlier token"));
        fences.seen(&pod("c", "token"));
        assert!(passed(&mut fences, now).is_empty());
        fences.seen(&pod("a", "token"));
        assert_eq!(passed(&mut fences, now), ["a", "b"]);
        assert_eq!(decide(&mut fences, &["b", "c"], now + PATIENCE), ["c"]);
        assert_eq!(decide(&mut fences, &["b"], now + SHARE_LASTS), ["b"]);
    }

    #[test]
    fn a_mark_that_may_be_of_an_earlier_write_stands_for_no_other_node() {
        let (mut fences, now) = (Fences::default(), Uptime::default());
        decide(&mut fences, &["a", "b"], now);
        fences.seen(&pod("a", "token"));
        assert!(passed(&mut fences, now).is_empty());
        answer(&mut fences, "a", false);
        assert!(passed(&mut fences, now).is_empty());
        assert_eq!(decide(&mut fences, &["b"], now), ["b"]);
    }

    #[test]
    fn nodes_behind_a_slow_fence_send_their_own() {
        let (mut fences, now) = (Fences::default(), Uptime::default());
        decide(&mut fences, &["a", "b", "c"], now);
        assert_eq!(decide(&mut fences, &["b", "c", "d", "e"], now + PATIENCE), ["b", "c", "d"]);
    }
}
