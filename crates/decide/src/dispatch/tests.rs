//! The ledger on a made-up clock. Its work with whole decisions is the model checker's.

use std::time::Duration;

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::{Node, NodePatch, Pod, Update};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde_json::{from_value, json};

use super::catch_up::{QUIET, SILENT_AFTER};
use super::dry_runs::ACCEPTANCE_LASTS;
use super::in_flight::{MOST_IN_FLIGHT, MOST_IN_ONE_LANE};
use super::ledger::{ECHO, LULL, TRICKLE};
use super::*;
use crate::decision::{Decision, DryRun, Origin, RefusalKind, Write};
use crate::store::Input;

#[derive(Default)]
struct Rig {
    ledger: Ledger,
    now: Uptime,
}

impl Rig {
    fn admit(&mut self, writes: &[Write]) -> Dispatch {
        self.ledger.admit(Decision { writes: writes.to_vec(), ..Decision::default() }, self.now)
    }

    fn wait(&mut self, time: Duration) {
        self.now = self.now + time;
    }

    fn see_node(&mut self, version: u64) {
        self.ledger.observe(&Input::Nodes(Update::Applied(node(version))), self.now);
    }

    fn see_pod(&mut self, version: u64) {
        let mut pod = Pod::default();
        pod.resource_version = version.to_string();
        self.ledger.observe(&Input::Pods(Update::Applied(pod)), self.now);
    }

    /// Checks that `writes` cause this read and nothing else, and answers it.
    #[track_caller]
    fn answer(&mut self, writes: &[Write], read: Read, version: u64) {
        let dispatch = self.admit(writes);
        assert_eq!((dispatch.send, dispatch.reads), (vec![], vec![read.clone()]));
        self.ledger.settle_read(&read, Ok(version), self.now);
    }

    /// Offers `writes` every 10 ms for `time`, on a current view. Returns the nodes written to, in order.
    fn offer_for(
        &mut self,
        time: Duration,
        writes: &[Write],
        answer: impl Fn(&Write) -> Option<WriteError>,
    ) -> Vec<String> {
        let (end, mut sent) = (self.now + time, Vec::new());
        while self.now < end {
            let dispatch = self.admit(writes);
            dispatch.reads.iter().for_each(|read| self.ledger.settle_read(read, Ok(0), self.now));
            for write in dispatch.send {
                self.ledger.settle(&write, answer(&write).as_ref().map_or(Ok(None), Err), self.now);
                sent.extend(write.node().map(String::from));
            }
            self.wait(Duration::from_millis(10));
        }
        sent
    }

    fn fenced(&self) -> Vec<String> {
        let node = |input| if let Input::Fenced { node, .. } = input { Some(node) } else { None };
        self.ledger.passed_fences().into_iter().filter_map(node).collect()
    }
}

fn node(version: u64) -> Node {
    let mut node = Node::default();
    node.resource_version = version.to_string();
    node
}

fn patch_of(node: usize, version: &str, takes_slot: bool, state: Option<&str>) -> Write {
    let mut patch = NodePatch::default();
    patch.label(&Node::default(), keys::UPGRADE_STATE, state);
    Write::PatchNode {
        name: format!("n{node}"),
        resource_version: version.into(),
        patch,
        takes_slot,
        transition: None,
    }
}

fn patch(node: usize) -> Write {
    patch_of(node, "1", false, None)
}

fn cordon(node: usize) -> Write {
    patch_of(node, "1", true, None)
}

fn pod(namespace: &str, node: usize) -> crate::decision::PodRef {
    let metadata = json!({"namespace": namespace, "uid": format!("{namespace}-{node}")});
    (&from_value::<Pod>(json!({"metadata": metadata, "spec": {"nodeName": format!("n{node}")}})).unwrap())
        .into()
}

fn fence(node: usize) -> Write {
    Write::Fence(pod("ours", node), "token".into())
}

fn refusal(code: u16, message: &str) -> WriteError {
    WriteError::new(Some(code), message)
}

#[test]
fn evictions_that_hang_leave_room_for_every_other_namespace() {
    let evictions = |namespace| (0..100).map(move |node| Write::Evict(pod(namespace, node)));
    let all: Vec<_> = ["a", "b", "c"].into_iter().flat_map(evictions).collect();
    let mut rig = Rig::default();
    let sent = rig.admit(&all).send;
    let count =
        |name| sent.iter().filter(|it| matches!(it, Write::Evict(pod) if pod.namespace == name)).count();
    assert_eq!(["a", "b", "c"].map(count), [MOST_IN_ONE_LANE, MOST_IN_FLIGHT - MOST_IN_ONE_LANE, 1]);
    assert_eq!(rig.admit(&all).send, []);
}

#[test]
fn only_the_api_servers_own_throttling_delays_other_writes() {
    let messages = [
        ("admission webhook \"guard\" denied the request", false),
        ("Cannot evict pod as it would violate the pod's disruption budget.", false),
        ("Too many requests, please try again later.", true),
    ];
    for (message, delays_all) in messages {
        let (mut rig, eviction) = (Rig::default(), Write::Evict(pod("team", 0)));
        rig.admit(std::slice::from_ref(&eviction));
        let error = WriteError { retry_after: Some(Duration::from_secs(7)), ..refusal(429, message) };
        rig.ledger.settle(&eviction, Err(&error), rig.now);
        rig.wait(Duration::from_secs(6));
        assert_eq!(rig.admit(&[patch(1)]).send.is_empty(), delays_all, "{message}");
        rig.wait(Duration::from_secs(1));
        assert_eq!(rig.admit(std::slice::from_ref(&eviction)).send, [eviction]);
    }
}

#[test]
fn an_eviction_that_a_budget_refuses_is_repeated_and_is_no_failure() {
    let mut rig = Rig::default();
    let refused = |_: &Write| Some(refusal(429, "would violate the pod's disruption budget"));
    let asked = rig.offer_for(Duration::from_secs(60), &[Write::Evict(pod("team", 0))], refused).len();
    assert!((8..=16).contains(&asked), "{asked}");
    assert!(rig.ledger.feedback(rig.now).nodes.is_empty());
}

#[test]
fn a_cause_that_many_nodes_share_is_tried_one_node_at_a_time_and_each_in_turn() {
    let (mut rig, cordons) = (Rig::default(), (0..10).map(cordon).collect::<Vec<_>>());
    let denied = |_: &Write| Some(refusal(403, "no cordons"));
    let sent = rig.offer_for(Duration::from_secs(60), &cordons, denied);
    assert!(sent.len() < 40, "{sent:?}");
    assert!(
        (0..10).all(|node| sent.iter().filter(|name| **name == format!("n{node}")).count() >= 2),
        "{sent:?}"
    );
    assert_eq!(rig.ledger.feedback(rig.now).nodes["n9"].wait.detail, "cannot patch node n9: no cordons");

    // A node that the policy does not apply to gets its turn before those that have failed.
    let more = [cordons, vec![cordon(10)]].concat();
    let sent =
        rig.offer_for(Duration::from_secs(5), &more, |write| denied(write).filter(|_| *write != cordon(10)));
    assert_eq!(sent[0], "n10");
}

#[test]
fn a_write_that_is_undone_again_and_again_backs_off_and_is_reported() {
    let (mut rig, mut reports, mut sent) = (Rig::default(), Vec::new(), 0);
    for version in 0..1000 {
        for write in rig.admit(&[patch_of(0, &version.to_string(), false, Some("upgrade-done"))]).send {
            reports.extend(rig.ledger.settle(&write, Ok(None), rig.now));
            sent += 1;
        }
        rig.wait(Duration::from_millis(10));
    }
    assert!((5..=12).contains(&sent), "{sent}");
    assert_eq!(
        (reports.len(), rig.ledger.feedback(rig.now).nodes["n0"].wait.reason),
        (1, Reason::WriteUndone)
    );
}

#[test]
fn a_change_that_follows_each_edit_of_the_spec_is_no_fight() {
    let mut rig = Rig::default();
    for generation in 0..10 {
        let driver = from_value(json!({"metadata": {"name": "default", "generation": generation}})).unwrap();
        rig.ledger.observe(&Input::Drivers(Update::Applied(driver)), rig.now);
        let write = rig.admit(&[patch_of(0, &generation.to_string(), false, None)]).send.remove(0);
        assert_eq!(rig.ledger.settle(&write, Ok(None), rig.now), None);
    }
}

#[test]
fn a_label_that_a_webhook_rewrites_is_named() {
    let mut rig = Rig::default();
    let write = rig.admit(&[patch_of(0, "1", false, Some("upgrade-done"))]).send.remove(0);
    let stored = from_value(json!({"metadata": {"labels": {keys::UPGRADE_STATE: "other"}}})).unwrap();
    let message = rig.ledger.settle(&write, Ok(Some(&stored)), rig.now).unwrap();
    assert!(message.ends_with("sets label nvidia.com/gpu-driver-upgrade-state to \"other\""), "{message}");
}

#[test]
fn queued_nodes_are_labelled_in_a_trickle_until_there_is_a_lull() {
    let queued = |node| patch_of(node, "1", false, Some("upgrade-required"));
    let mut rig = Rig::default();
    let first = rig.admit(&[patch(0), queued(1), queued(2), queued(3)]);
    assert_eq!((first.send, first.decide_again_at), (vec![patch(0), queued(1)], Some(rig.now + LULL)));
    rig.wait(TRICKLE);
    rig.ledger.settle(&patch(0), Ok(None), rig.now);
    assert_eq!(rig.admit(&[queued(2), queued(3), queued(4)]).send, [queued(2)]);
    rig.wait(LULL);
    assert_eq!(rig.admit(&[queued(3), queued(4)]).send, [queued(3), queued(4)]);
}

#[test]
fn a_write_that_conflicts_twice_with_no_news_in_between_has_everything_listed_again() {
    let mut rig = Rig::default();
    for _ in 0..2 {
        assert_eq!(rig.admit(&[patch(0)]).send, [patch(0)]);
        rig.ledger.settle(&patch(0), Err(&refusal(409, "conflict")), rig.now);
        if rig.ledger.feedback(rig.now).stale_view.is_none() {
            assert_eq!(rig.admit(&[patch(0)]).decide_again_at, Some(rig.now + ECHO));
            rig.wait(ECHO);
        }
    }
    assert!(rig.admit(&[patch(0)]).list_again.is_some());
}

#[test]
fn one_read_fences_the_cordons_that_were_seen_before_it_was_sent() {
    let mut rig = Rig::default();
    assert_eq!(rig.admit(&[fence(0), fence(1)]).reads, [Read::PodRevision]);
    let all = [fence(0), fence(1), fence(2)];
    assert_eq!(rig.admit(&all), Dispatch::default());
    rig.ledger.settle_read(&Read::PodRevision, Ok(100), rig.now);
    rig.see_pod(99);
    assert_eq!(rig.fenced(), [""; 0]);
    rig.see_pod(100);
    assert_eq!(rig.fenced(), ["n0", "n1"]);
    assert_eq!(rig.admit(&[fence(2)]).reads, [Read::PodRevision]);
}

#[test]
fn on_a_quiet_watch_the_pods_of_one_node_at_a_time_are_listed() {
    let (mut rig, fences) = (Rig::default(), [fence(0), fence(1)]);
    rig.see_pod(50);
    rig.answer(&fences, Read::PodRevision, 100);
    assert_eq!(rig.admit(&fences).reads, []);
    rig.wait(QUIET);
    rig.answer(&fences, Read::PodsOfNode("n0".into()), 50);
    rig.wait(QUIET);
    // This list has a pod that the watch has not shown.
    rig.answer(&fences, Read::PodsOfNode("n1".into()), 60);
    assert_eq!(rig.fenced(), ["n0"]);
    rig.wait(SILENT_AFTER);
    rig.admit(&fences);
    assert_eq!(rig.admit(&fences).list_again.as_deref(), Some("the watch of pods has gone silent"));
}

#[test]
fn a_fence_whose_read_is_refused_says_so() {
    let mut rig = Rig::default();
    rig.admit(&[fence(0)]);
    rig.ledger.settle_read(&Read::PodRevision, Err(&refusal(403, "forbidden")), rig.now);
    assert_eq!(rig.ledger.feedback(rig.now).stale_view.as_deref(), Some("cannot list pods: forbidden"));
}

#[test]
fn a_list_that_lacks_a_known_pod_proves_nothing_until_the_watch_moves() {
    let mut rig = Rig::default();
    rig.see_pod(50);
    rig.answer(&[fence(0)], Read::PodRevision, 100);
    rig.wait(QUIET);
    assert_eq!(rig.admit(&[fence(0)]).reads, [Read::PodsOfNode("n0".into())]);
    rig.ledger.missed_deletion(rig.now);
    assert_eq!(rig.fenced(), [""; 0]);
    rig.see_pod(60);
    assert_eq!(rig.fenced(), ["n0"]);
}

#[test]
fn an_outage_has_everything_listed_again_but_a_dropped_connection_does_not() {
    for (code, lists_again) in [(None, true), (Some(502), true), (Some(403), false)] {
        let mut rig = Rig::default();
        rig.ledger.watch_dropped("nodes", rig.now);
        assert_eq!(rig.admit(&[]).list_again, None);
        rig.ledger.watch_failed("nodes", &WriteError::new(code, "no"), rig.now);
        let dispatch = rig.admit(&[patch(0)]);
        assert_eq!((dispatch.send, dispatch.list_again.is_some()), (vec![], lists_again));
    }
}

#[test]
fn a_refusal_that_follows_an_outage_is_news() {
    let mut rig = Rig::default();
    let news = [503, 403, 403].map(|code| {
        rig.wait(Duration::from_secs(30));
        let write = rig.admit(&[patch(0)]).send.remove(0);
        rig.ledger.settle(&write, Err(&refusal(code, "no")), rig.now).is_some()
    });
    assert_eq!(news, [true, true, false]);
}

#[test]
fn a_node_starts_only_once_the_watch_has_shown_our_last_patch() {
    let mut rig = Rig::default();
    rig.admit(&[patch(0)]);
    rig.ledger.settle(&patch(0), Ok(Some(&node(20))), rig.now);
    assert_eq!(
        rig.admit(&[cordon(1)]),
        Dispatch { decide_again_at: Some(rig.now + SILENT_AFTER), ..Default::default() }
    );
    rig.see_node(20);
    assert_eq!(rig.admit(&[cordon(1)]).send, [cordon(1)]);
    assert!(rig.ledger.feedback(rig.now).admitting.contains("n1"));

    // The watch falls silent. Nothing is listed while a cordon is unanswered, since the list might miss it.
    rig.admit(&[patch(2)]);
    rig.ledger.settle(&patch(2), Ok(Some(&node(30))), rig.now);
    rig.wait(SILENT_AFTER);
    for _ in 0..2 {
        let dispatch = rig.admit(&[cordon(3)]);
        assert_eq!((dispatch.send, dispatch.list_again), (vec![], None));
    }
    rig.ledger.settle(&cordon(1), Ok(Some(&node(25))), rig.now);
    assert!(rig.admit(&[cordon(3)]).list_again.is_some());
}

#[test]
fn proof_that_the_view_was_current_does_not_keep() {
    let mut rig = Rig::default();
    rig.see_node(10);
    for node in 0..2 {
        rig.answer(&[cordon(node)], Read::NodeRevision, 100);
        rig.wait(QUIET);
        rig.answer(&[cordon(node)], Read::Nodes, 10);
        assert_eq!(rig.admit(&[cordon(node)]).send, [cordon(node)]);
        rig.wait(Duration::from_secs(2));
    }
}

#[test]
fn a_revision_below_what_has_been_seen_has_everything_listed_again() {
    let mut rig = Rig::default();
    rig.see_node(200);
    rig.answer(&[cordon(0)], Read::NodeRevision, 100);
    assert!(rig.admit(&[cordon(0)]).list_again.is_some_and(|cause| cause.contains("etcd is restored")));
}

#[test]
fn a_dry_run_goes_before_an_eviction_and_its_answer_decides() {
    let pod_with =
        |app: &str| from_value::<PodTemplateSpec>(json!({"metadata": {"labels": {"app": app}}})).unwrap();
    let (sent, eviction) = (pod_with("driver"), Write::Evict(pod("team", 0)));
    let dry_run =
        DryRun { daemon_set: "pool".into(), template: "uid/2".into(), pod_is_missing: false, test: None };
    let origin = Origin { driver: "driver".into(), new_pods: vec![dry_run.template.clone()] };
    let decision = Decision {
        writes: vec![eviction.clone()],
        dry_runs: vec![dry_run.clone()],
        origins: [("n0".into(), origin)].into(),
        ..Decision::default()
    };
    let quota = |used, limited| {
        Err(refusal(403, &format!("exceeded quota: q, requested: x, used: {used}, limited: {limited}")))
    };
    let answers = [
        (Ok(sent.clone()), true, None),
        (Ok(pod_with("other")), false, Some(RefusalKind::Denied)),
        (Err(refusal(403, "violates PodSecurity")), false, Some(RefusalKind::Denied)),
        (quota("count/pods=8,pods=8", "count/pods=8,pods=8"), true, Some(RefusalKind::OnePodTooMany)),
        (quota("pods=8", "pods=0"), false, Some(RefusalKind::Denied)),
        (quota("requests.memory=8Gi", "requests.memory=8Gi"), false, Some(RefusalKind::Denied)),
        (Err(refusal(403, "User cannot create resource \"pods\"")), true, None),
        (Err(refusal(500, "etcdserver: leader changed")), false, Some(RefusalKind::Unanswered)),
        (Err(WriteError::new(None, "timed out")), false, Some(RefusalKind::Unanswered)),
    ];
    for (answer, evicts, kind) in answers {
        let (mut ledger, now) = (Ledger::default(), Uptime::default());
        let first = ledger.admit(decision.clone(), now);
        assert_eq!((first.send, first.dry_runs), (vec![], vec![dry_run.clone()]));
        ledger.settle_dry_run(&dry_run, &sent, answer.as_ref(), now);
        let refusal = ledger.feedback(now).refused_pods.into_values().next();
        assert_eq!(refusal.map(|it| it.0), kind, "{answer:?}");
        assert_eq!(
            ledger.clone().admit(decision.clone(), now).send.contains(&eviction),
            evicts,
            "{answer:?}"
        );
        assert_eq!(ledger.admit(decision.clone(), now + ACCEPTANCE_LASTS).dry_runs.len(), 1, "{answer:?}");
    }
}
