//! The nodes of one job, and of one `together` group, go at once.

use gpu_driver_api::{RolloutPhase, keys};
use gpu_driver_model::{Controller, Pod};
use gpu_driver_upgrade::{Need, Pull, Standing, forget};
use serde_json::{Value, from_value, json};

use crate::rig::Rig;

const RACK: &str = "nvidia.com/gpu.clique";
const EVICTING: &str = "*pod-deletion/Evicting";
const RESTARTING: &str = "*pod-restart/Restarting";
const IN_STEP: &str = "*pod-deletion/WaitingForGroup";

/// One word a node. A small letter is a pod of the job of that name, a capital one a replica of that
/// Deployment, and a digit the node's rack.
fn fleet(layout: &str, slots: usize, mut policy: Value) -> Rig {
    (policy["maxParallelUpgrades"], policy["maxUnavailable"]) = (json!(slots), json!("100%"));
    policy["together"] = json!({"key": RACK});
    let mut rig = Rig::new(layout.split(' ').count(), policy);
    for (host, word) in rig.hosts.iter_mut().zip(layout.split(' ')) {
        for letter in word.chars() {
            if letter.is_ascii_digit() {
                host.label(RACK, &letter.to_string());
            } else if letter.is_alphabetic() {
                host.pods.push(pod(letter));
            }
        }
    }
    rig
}

fn pod(letter: char) -> Pod {
    let (labels, kind) = match letter.is_lowercase() {
        true => (json!({"app": "train", "jobset.sigs.k8s.io/jobset-name": letter}), "Job"),
        false => (json!({}), "ReplicaSet"),
    };
    let owners = json!([{"kind": kind, "name": letter, "controller": true}]);
    from_value(json!({
        "metadata": {"name": letter, "namespace": "ml", "labels": labels, "ownerReferences": owners},
        "spec": {"containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]},
        "status": {"phase": "Running", "containerStatuses": [{"ready": true}]},
    }))
    .unwrap()
}

/// Lets a node's evicted pods end and its new driver start.
fn finish(rig: &mut Rig, node: usize) {
    rig.hosts[node].pods.retain(|pod| !pod.terminating);
    rig.settle();
    rig.hosts[node].start_driver();
}

/// The nodes that are out of service together, until no more start.
fn waves(rig: &mut Rig) -> Vec<Vec<usize>> {
    let next = || {
        let wave = rig.admitted();
        rig.hosts.iter_mut().for_each(|host| host.pods.retain(|pod| !pod.terminating));
        rig.settle();
        wave.iter().for_each(|node| rig.hosts[*node].start_driver());
        (!wave.is_empty()).then_some(wave)
    };
    std::iter::from_fn(next).take(20).collect()
}

fn evictions(rig: &Rig) -> usize {
    rig.hosts.iter().flat_map(|host| &host.pods).filter(|pod| pod.terminating).count()
}

fn detail(rig: &Rig, node: usize) -> &str {
    &rig.waits[&node].detail
}

fn tainted(rig: &Rig) -> Vec<usize> {
    (0..rig.hosts.len()).filter(|node| rig.hosts[*node].node.has_taint(keys::OUTDATED_TAINT)).collect()
}

#[test]
fn idle_nodes_go_first_and_then_one_job_after_another() {
    let cases: [(&str, usize, &[&[usize]]); 8] = [
        ("a b - a b -", 2, &[&[2, 5], &[0, 3], &[1, 4]]),
        ("- - -", 2, &[&[0, 1], &[2]]),
        // A slot that would split a job goes to a smaller one, or stays free.
        ("a b a b c", 3, &[&[0, 2, 4], &[1, 3]]),
        ("a b a b", 3, &[&[0, 2], &[1, 3]]),
        // A job larger than the budget goes in as few waves as there can be.
        ("a a a a a", 2, &[&[0, 1], &[2, 3], &[4]]),
        // Jobs that share a node go as one if they fit, and are otherwise parted between two of them.
        ("a c ab b c", 3, &[&[0, 2, 3], &[1, 4]]),
        ("a ab bc cd d", 3, &[&[0, 1, 2], &[3, 4]]),
        // Replicas are no job, and take turns.
        ("A A A B B B", 2, &[&[0, 3], &[1, 4], &[2, 5]]),
    ];
    for (layout, slots, expected) in cases {
        assert_eq!(waves(&mut fleet(layout, slots, json!({}))), expected, "{layout}");
    }
    assert_eq!(waves(&mut fleet("a b a b", 2, json!({"order": "Name"}))), [[0, 1], [2, 3]]);
}

#[test]
fn more_labels_name_more_jobs() {
    for (labels, first) in [(json!([]), [0, 1]), (json!(["example.com/run"]), [0, 2])] {
        let mut rig = fleet("- - - -", 2, json!({"jobs": {"labels": labels}}));
        for (host, run) in rig.hosts.iter_mut().zip(["x", "y", "x", "y"]) {
            host.add_job().labels = [("example.com/run", run)].into_iter().collect();
        }
        assert_eq!(rig.admitted(), first);
    }
}

#[test]
fn slots_that_come_free_one_by_one_are_saved_up_for_a_job() {
    let mut rig = fleet("- - a a", 2, json!({}));
    finish(&mut rig, 0);
    assert_eq!(rig.admitted(), [1]);
    assert_eq!(detail(&rig, 2), "JobSet ml/a needs 2 slots at once");
    finish(&mut rig, 1);
    assert_eq!(rig.admitted(), [2, 3]);
}

#[test]
fn a_job_does_not_wait_for_slots_that_will_never_come() {
    let mut rig = fleet("- a a", 2, json!({}));
    rig.settle();
    assert_eq!(rig.after(1800)[..2], ["*failed/RestartTimedOut", EVICTING]);

    let mut rig = fleet("a a", 2, json!({"topology": {"key": "zone"}}));
    assert_eq!(waves(&mut rig), [[0], [1]]);
}

#[test]
fn nothing_is_evicted_until_the_whole_job_is_cordoned() {
    // The second cordon is lost, as in a crash, and an idle node turns up meanwhile.
    let mut rig = fleet("a a -", 2, json!({}));
    (rig.hosts[2].need, rig.hosts[1].loses_writes) = (Need::None, true);
    rig.pass();
    rig.hosts[2].need = Need::Reinstall;
    for is_in_flight in [false, true] {
        rig.hosts[1].admitting = is_in_flight;
        (0..5).for_each(|_| _ = rig.pass());
        assert_eq!(detail(&rig, 0), "node gpu-01 of JobSet ml/a has yet to be cordoned");
        assert_eq!(evictions(&rig), 0);
    }
    (rig.hosts[1].admitting, rig.hosts[1].loses_writes) = (false, false);
    assert_eq!(rig.settle(), [EVICTING, EVICTING, "queued/WaitingForSlot"]);
}

type Spoil = fn(&mut Rig);
const KEPT_FROM_STARTING: [Spoil; 5] = [
    |rig| rig.hosts[1].label(keys::UPGRADE_SKIP, "true"),
    |rig| rig.hosts[1].node.not_ready = true,
    |rig| rig.hosts[1].add_job().controller = Controller::None,
    |rig| rig.hosts[1].backing_off = true,
    |rig| rig.hosts[1].pull = Pull::Failed("no such image"),
];

#[test]
fn a_job_goes_without_a_node_that_cannot_start_and_a_group_does_not() {
    for spoil in KEPT_FROM_STARTING {
        for (layout, first, admitted) in
            [("a a b", EVICTING, &[0, 2][..]), ("1 1 b", "queued/GroupBlocked", &[2])]
        {
            let mut rig = fleet(layout, 2, json!({"prePull": true}));
            rig.hosts.iter_mut().for_each(|host| host.pull = Pull::Done);
            spoil(&mut rig);
            assert_eq!(rig.settle()[0], first);
            assert_eq!(rig.admitted(), admitted);
        }
    }
}

#[test]
fn a_job_waits_for_the_images_of_all_its_nodes_and_of_idle_ones() {
    let mut rig = fleet("a a -", 2, json!({"prePull": true}));
    assert_eq!(rig.settle(), ["queued/PrePulling"; 3]);
    rig.hosts[0].pull = Pull::Done;
    assert_eq!(rig.settle()[0], "queued/WaitingForGroup");
    rig.hosts[1].pull = Pull::Done;
    assert!(rig.admitted().is_empty());
    rig.hosts[2].pull = Pull::Done;
    assert_eq!(waves(&mut rig), [&[2][..], &[0, 1]]);
}

#[test]
fn queued_nodes_steer_jobs_away_for_as_long_as_the_rollout_goes_on() {
    let ends: [Spoil; 7] = [
        |rig| rig.hosts[1].need = Need::None,
        |rig| rig.hosts[1].label(keys::UPGRADE_SKIP, "true"),
        |rig| rig.set_policy(json!({"paused": true})),
        |rig| rig.set_policy(json!({"autoUpgrade": false})),
        |rig| rig.set_policy(json!({"order": "Name"})),
        |rig| _ = rig.after(1800),
        |rig| rig.hosts[0].start_driver(),
    ];
    for end in ends {
        let mut rig = Rig::new(2, json!({"onFailure": "Halt"}));
        rig.settle();
        assert_eq!(tainted(&rig), [1]);
        let mut node = rig.hosts[1].node.clone();
        assert_eq!((&*node.taints[0].effect, &*node.resource_version), ("PreferNoSchedule", "2"));
        forget(&node).apply(&mut node);
        assert!(node.taints.is_empty());
        end(&mut rig);
        rig.settle();
        assert!(tainted(&rig).is_empty());
    }
}

#[test]
fn no_job_is_steered_to_a_driver_that_is_on_trial() {
    let mut rig = Rig::new(3, json!({"canary": {"soakSeconds": 60}}));
    finish(&mut rig, 0);
    rig.settle();
    assert!(tainted(&rig).is_empty());
    rig.after(61);
    assert_eq!(tainted(&rig), [2]);
}

#[test]
fn a_group_is_emptied_together_and_returns_together() {
    let mut rig = fleet("1a 2 1 2", 3, json!({"order": "Name"}));
    assert_eq!(rig.settle(), [EVICTING, "queued/WaitingForSlot", IN_STEP, "queued/WaitingForSlot"]);
    assert_eq!(detail(&rig, 1), "group 2 needs 2 slots at once");
    assert_eq!(detail(&rig, 2), "node gpu-00 of group 1 has yet to be emptied");
    finish(&mut rig, 0);
    assert_eq!(rig.settle()[..3], ["*pod-restart/WaitingForGroup", "queued/WaitingForSlot", RESTARTING]);
    assert_eq!(
        rig.after(1800)[..3],
        ["*pod-restart/GroupBlocked", "queued/WaitingForSlot", "*failed/RestartTimedOut"]
    );
    rig.hosts[2].start_driver();
    assert_eq!(rig.settle(), ["done", RESTARTING, "done", RESTARTING]);
}

#[test]
fn a_group_with_a_failed_node_halts_the_rollout_only_if_it_holds_every_slot() {
    for (slots, phase) in [(2, RolloutPhase::Halted), (3, RolloutPhase::Progressing)] {
        let mut rig = fleet("1 1 a a", slots, json!({"onFailure": "Halt"}));
        finish(&mut rig, 0);
        assert_eq!(rig.after(1800)[2] == EVICTING, slots == 3);
        assert_eq!(rig.phase(), phase);
    }
}

#[test]
fn a_group_larger_than_a_limit_waits_and_says_which() {
    let cases = [
        (json!({"maxParallelUpgrades": 2}), "maxParallelUpgrades allows 2"),
        (json!({"maxParallelUpgrades": 0, "maxUnavailable": "50%"}), "maxUnavailable allows 2"),
        (
            json!({"maxParallelUpgrades": 0, "maxUnavailable": 4, "topology": {"key": RACK}}),
            "topology.maxUnavailable allows 1 of one domain",
        ),
    ];
    for (mut policy, limit) in cases {
        let mut rig = fleet("1 1 1 -", 0, json!({}));
        policy["together"] = json!({"key": RACK});
        rig.set_policy(policy);
        assert_eq!(rig.settle()[2..], ["queued/GroupTooLarge", RESTARTING]);
        assert_eq!(detail(&rig, 0), format!("group 1 has 3 nodes to upgrade, and {limit}"));
    }
}

#[test]
fn a_group_that_is_cordoned_in_part_goes_on_or_is_given_back() {
    let cases: [(Spoil, [&str; 2]); 4] = [
        (|_| (), [EVICTING, IN_STEP]),
        (|rig| rig.hosts[1].backing_off = true, [IN_STEP, "none/WriteFailed"]),
        (|rig| rig.hosts[1].node.not_ready = true, ["queued/GroupBlocked", "queued/NodeNotReady"]),
        (
            |rig| {
                rig.set_policy(json!({"paused": true, "maxParallelUpgrades": 2, "maxUnavailable": 2, "together": {"key": RACK}}))
            },
            ["queued/Paused"; 2],
        ),
    ];
    for (change, end) in cases {
        let mut rig = fleet("1a 1", 2, json!({}));
        rig.hosts[1].loses_writes = true;
        (0..5).for_each(|_| _ = rig.pass());
        rig.hosts[1].loses_writes = false;
        change(&mut rig);
        assert_eq!(rig.settle(), end);
        assert_eq!(evictions(&rig) > 0, end[0] == EVICTING);
    }
}

#[test]
fn a_canary_takes_its_group_along_and_is_replaced_if_it_cannot_go() {
    let mut rig = fleet("1 2 1 2", 4, json!({"canary": {"manual": true}}));
    rig.pass();
    assert_eq!(rig.rollout.canaries.clone().unwrap(), ["gpu-00", "gpu-02"]);
    rig.hosts[2].add_job().controller = Controller::None;
    assert_eq!(waves(&mut rig), [[1, 3]]);
    assert_eq!(rig.phase(), RolloutPhase::AwaitingPromotion);
}

#[test]
fn a_node_that_cannot_be_emptied_stays_in_service_and_the_others_go_on() {
    let mut rig = fleet("a b", 1, json!({}));
    rig.pass();
    // The notebook was bound just before the cordon.
    rig.hosts[0].add_job().controller = Controller::None;
    assert_eq!(rig.settle(), ["queued/UnmanagedPod", EVICTING]);
    assert_eq!(detail(&rig, 0), "pod ml/job-1 has no controller");
    assert_eq!((evictions(&rig), rig.phase()), (1, RolloutPhase::Progressing));
}

#[test]
fn a_pod_that_a_drain_may_evict_or_that_may_finish_is_no_known_obstacle() {
    let cases = [
        (json!({"drain": {"enable": true}}), "queued/UnmanagedPod"),
        (
            json!({"drain": {"enable": true, "force": true, "podSelector": "app=other"}}),
            "queued/UnmanagedPod",
        ),
        (json!({"drain": {"enable": true, "force": true}}), "*drain/Evicting"),
        (json!({"waitForCompletion": {"podSelector": "app=train"}}), "*wait-for-jobs/WaitingForJobs"),
    ];
    for (policy, state) in cases {
        let mut rig = Rig::new(1, policy);
        rig.hosts[0].add_job().controller = Controller::None;
        assert_eq!(rig.settle(), [state]);
    }
}

/// Jobs, groups and zones cut across each other, while writes are lost and refused and nodes finish in any order.
#[test]
fn any_fleet_keeps_to_its_budget_and_finishes() {
    for seed in 1..100_u64 {
        let mut state = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let mut below = |limit: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % limit
        };
        let mut racks = ["1", "1", "2", "2", "-", "-", "-", "-"];
        (0..8).for_each(|node| racks.swap(node, below(8)));
        let words = racks.map(|rack| format!("{rack}{}", ["", "a", "b", "c", "ab", "bc", "A"][below(7)]));
        let (slots, order) = (2 + below(3), ["ByJob", "ByJob", "Name", "IdleFirst"][below(4)]);
        let mut rig = fleet(
            &words.join(" "),
            slots,
            json!({"order": order, "topology": {"key": "zone", "maxUnavailable": 2}}),
        );
        rig.hosts.iter_mut().for_each(|host| host.label("zone", ["x", "y"][below(2)]));
        for _ in 0..150 {
            if rig.rollout.phase == Some(RolloutPhase::Complete) {
                break;
            }
            for host in &mut rig.hosts {
                (host.loses_writes, host.backing_off) = (below(4) == 0, below(20) == 0);
                if below(2) == 0 {
                    host.pods.retain(|pod| !pod.terminating);
                    host.start_driver();
                }
            }
            rig.pass();
            let out: Vec<_> =
                rig.hosts.iter().filter(|host| Standing::of(&host.node).is_admitted()).collect();
            let in_zone = |zone| out.iter().filter(|host| host.node.labels.get("zone") == Some(zone)).count();
            assert!(out.len() <= slots && in_zone("x") <= 2 && in_zone("y") <= 2, "seed {seed}");
            for rack in ["1", "2"] {
                let mut serving = rig
                    .hosts
                    .iter()
                    .filter(|host| host.node.labels.get(RACK) == Some(rack) && !host.node.unschedulable);
                let first = serving.next().map(|host| host.need);
                assert!(serving.all(|host| Some(host.need) == first), "seed {seed}");
            }
        }
        assert_eq!(rig.phase(), RolloutPhase::Complete, "seed {seed}: {:?}", rig.waits);
    }
}

#[test]
fn evictions_come_before_the_cordons_of_other_nodes() {
    let mut rig = fleet("a b", 2, json!({}));
    rig.hosts[1].loses_writes = true;
    assert!((0..5).any(|_| rig.pass() && evictions(&rig) == 1));
    assert_eq!(rig.stepped, [0, 1]);
}

#[test]
fn a_group_holds_together_while_its_labels_are_away() {
    let mut rig = fleet("1 1", 2, json!({}));
    assert_eq!(rig.settle(), [RESTARTING; 2]);
    rig.hosts.iter_mut().for_each(|host| host.node.labels = host.node.labels.with(RACK, None));
    rig.hosts[0].start_driver();
    assert_eq!(rig.after(1800), ["*pod-restart/GroupBlocked", "*failed/RestartTimedOut"]);
    rig.hosts[1].label(keys::UPGRADE_SKIP, "true");
    assert_eq!(rig.settle()[0], "done");
}

#[test]
fn a_group_that_will_get_no_slots_does_not_keep_others_from_pulling() {
    let mut rig = fleet("1 1 - -", 2, json!({}));
    rig.set_policy(json!({"maxParallelUpgrades": 2, "maxUnavailable": 2, "prePull": true, "order": "Name", "together": {"key": RACK}}));
    rig.hosts[..2].iter_mut().for_each(|host| host.pull = Pull::Done);
    rig.hosts[3].node.not_ready = true;
    assert_eq!(rig.settle()[2], "queued/PrePulling");
}

#[test]
fn a_node_whose_mate_cannot_be_cordoned_is_given_back_and_does_not_fail() {
    let mut rig = fleet("1a 1", 2, json!({}));
    rig.hosts[1].loses_writes = true;
    (0..5).for_each(|_| _ = rig.pass());
    (rig.hosts[1].loses_writes, rig.hosts[1].backing_off) = (false, true);
    assert_eq!(rig.settle()[0], IN_STEP);
    assert_eq!(rig.after(300)[0], "queued/GroupBlocked");
}
