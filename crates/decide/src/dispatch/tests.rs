use std::time::Duration;

use gpu_driver_api::keys;
use gpu_driver_model::{Node, NodePatch, Pod};

use super::failures::{FIRST_PAUSE, LONGEST_PAUSE};
use super::ledger::{ECHO, FENCE_STALLS_AFTER, LULL, MOST_IN_FLIGHT, TRICKLE};
use super::*;
use crate::decision::Write;

fn patch(node: usize, version: &str) -> Write {
    Write::PatchNode {
        name: format!("n{node}"),
        resource_version: version.into(),
        patch: NodePatch::default(),
        takes_slot: true,
        transition: None,
    }
}

fn refusal(code: u16, retry_after: u64) -> WriteError {
    WriteError { retry_after: Some(Duration::from_secs(retry_after)), ..WriteError::new(Some(code), "no") }
}

fn sent_and_due(dispatch: Dispatch) -> (Vec<Write>, Option<Uptime>) {
    (dispatch.send, dispatch.decide_again_at)
}

#[test]
fn concurrency_is_bounded_and_admissions_in_flight_are_reported() {
    let (mut ledger, now) = (Ledger::default(), Uptime::default());
    let all = || (0..100).map(|node| patch(node, "1")).collect();
    assert_eq!(ledger.admit(all(), now).send.len(), MOST_IN_FLIGHT);
    assert_eq!(ledger.admit(all(), now).send, []);
    assert_eq!(ledger.feedback(now).admitting.len(), MOST_IN_FLIGHT);
}

#[test]
fn a_write_is_not_repeated_until_the_cluster_has_been_seen_to_change() {
    let (mut ledger, now) = (Ledger::default(), Uptime::default());
    ledger.settle(&patch(0, "1"), Some(&refusal(409, 0)), now);
    assert_eq!(sent_and_due(ledger.admit(vec![patch(0, "1")], now)), (vec![], Some(now + ECHO)));
    assert_eq!(ledger.admit(vec![patch(0, "2")], now).send, [patch(0, "2")]);
}

#[test]
fn queued_nodes_are_labelled_in_a_trickle_until_there_is_a_lull() {
    let queued = |node: usize| {
        let mut patch = NodePatch::default();
        patch.label(&Node::default(), keys::UPGRADE_STATE, Some("upgrade-required"));
        let (name, resource_version) = (format!("n{node}"), "1".into());
        Write::PatchNode { name, resource_version, patch, takes_slot: false, transition: None }
    };
    let (mut ledger, now) = (Ledger::default(), Uptime::default());
    let first = ledger.admit(vec![patch(0, "1"), queued(1), queued(2), queued(3)], now);
    assert_eq!(sent_and_due(first), (vec![patch(0, "1"), queued(1)], Some(now + LULL)));
    let busy = now + TRICKLE;
    ledger.settle(&patch(0, "1"), None, busy);
    assert_eq!(ledger.admit(vec![queued(2), queued(3), queued(4)], busy).send, [queued(2)]);
    assert_eq!(ledger.admit(vec![queued(3), queued(4)], busy + LULL).send, [queued(3), queued(4)]);
}

#[test]
fn a_fence_that_is_refused_or_lost_stalls_until_its_node_has_been_patched() {
    let mut pod = Pod::default();
    pod.node = "n0".into();
    let fence = Write::Fence((&pod).into(), "token".into());
    for error in [None, Some(refusal(403, 0))] {
        let (mut ledger, start) = (Ledger::default(), Uptime::default());
        let (late, stalled) = (start + (FENCE_STALLS_AFTER - FIRST_PAUSE / 4), start + FENCE_STALLS_AFTER);
        for now in [start, late] {
            assert!(ledger.feedback(now).stalled_fences.is_empty());
            assert_eq!(ledger.admit(vec![fence.clone()], now).send.len(), 1);
            ledger.settle(&fence, error.as_ref(), now);
        }
        let mut sent = Vec::new();
        for now in [stalled, stalled + LONGEST_PAUSE] {
            assert!(ledger.feedback(now).stalled_fences.contains("n0"));
            sent.extend(ledger.admit(vec![patch(0, "1")], now).send);
        }
        assert_eq!(sent, [patch(0, "1")]);
        ledger.settle(&sent[0], None, stalled + LONGEST_PAUSE);
        assert!(ledger.feedback(stalled + LONGEST_PAUSE).stalled_fences.is_empty());
    }
}

#[test]
fn an_outage_is_no_lull() {
    let (mut ledger, now) = (Ledger::default(), Uptime::default());
    ledger.settle(&patch(0, "1"), Some(&WriteError::new(None, "timed out")), now);
    assert!(ledger.lull_at() >= Some(now + FIRST_PAUSE / 2 + LULL));
}

#[test]
fn a_refusal_delays_one_node_and_throttling_delays_all() {
    let (mut ledger, now) = (Ledger::default(), Uptime::default());
    assert_eq!(
        ledger.settle(&patch(0, "1"), Some(&refusal(403, 0)), now).as_deref(),
        Some("cannot patch node n0: no")
    );
    let (sent, due) = sent_and_due(ledger.admit(vec![patch(0, "1"), patch(1, "1")], now));
    assert_eq!(sent, [patch(1, "1")]);
    assert!((now + FIRST_PAUSE / 2..=now + FIRST_PAUSE).contains(&due.unwrap()));

    ledger.settle(&patch(1, "1"), Some(&refusal(429, 7)), now);
    assert_eq!(ledger.admit(vec![patch(2, "1")], now + Duration::from_secs(6)).send, []);
    assert_eq!(ledger.admit(vec![patch(2, "1")], now + Duration::from_secs(7)).send, [patch(2, "1")]);
}
