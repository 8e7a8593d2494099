//! Which pods are asked to go, and in which order.

use gpu_driver_model::{Controller, Pod, Second};
use jiff::SignedDuration;
use serde_json::{Value, json};

use crate::rig::Rig;

/// A node with one GPU job for each `app` label. [`Rig::protect_jobs`] covers `train`.
fn with_jobs(apps: &[&str], policy: Value) -> Rig {
    let mut rig = Rig::new(1, policy);
    for app in apps {
        let job = rig.hosts[0].add_job();
        job.name = (*app).into();
        job.labels = [("app", app)].into_iter().collect();
    }
    rig
}

fn evicted(rig: &Rig) -> Vec<&str> {
    rig.hosts[0].pods.iter().filter(|pod| pod.terminating).map(|pod| pod.name.as_str()).collect()
}

fn end_evicted(rig: &mut Rig) {
    rig.hosts[0].pods.retain(|pod| !pod.terminating);
}

fn pod(rig: &mut Rig, index: usize) -> &mut Pod {
    &mut rig.hosts[0].pods[index]
}

#[test]
fn a_protected_pod_is_asked_for_until_the_deadline_and_the_rest_are_spared() {
    let mut rig = with_jobs(&["other", "train"], json!({}));
    rig.protect_jobs();
    assert_eq!(rig.after(0), ["*pod-deletion/DisruptionBudget"]);
    rig.after(299);
    assert_eq!(rig.refused, ["train"]);
    assert_eq!(rig.after(1), ["*failed/DisruptionBudget"]);
    assert!(rig.refused.is_empty() && evicted(&rig).is_empty());

    pod(&mut rig, 1).terminating = true;
    assert_eq!(rig.settle(), ["*pod-deletion/Evicting"]);
    assert_eq!(evicted(&rig), ["other", "train"]);
}

#[test]
fn a_budget_that_allows_an_eviction_is_still_tried_first() {
    let mut rig = with_jobs(&["other", "train"], json!({}));
    rig.protect_jobs();
    rig.budgets[0].allows_ready = true;
    while evicted(&rig).is_empty() {
        assert!(rig.pass());
    }
    assert_eq!(evicted(&rig), ["train"]);
    rig.settle();
    assert_eq!(evicted(&rig), ["other", "train"]);
}

#[test]
fn a_protected_pod_is_asked_for_only_once_no_other_obstacle_is_left() {
    let mut rig = with_jobs(&["bare", "train"], json!({}));
    rig.protect_jobs();
    pod(&mut rig, 0).controller = Controller::None;
    assert_eq!(rig.settle(), ["queued/UnmanagedPod"]);
    assert!(rig.refused.is_empty());
    rig.hosts[0].pods.remove(0);
    assert_eq!(rig.settle(), ["*pod-deletion/DisruptionBudget"]);
    assert_eq!(rig.refused, ["train"]);
}

#[test]
fn a_drain_evicts_what_it_can_around_a_protected_pod() {
    let mut rig = with_jobs(&["bare", "train", "web"], json!({"drain": {"enable": true, "force": true}}));
    rig.protect_jobs();
    pod(&mut rig, 0).controller = Controller::None;
    pod(&mut rig, 1).requests_gpu = false;
    pod(&mut rig, 2).requests_gpu = false;
    assert_eq!(rig.settle(), ["*drain/DisruptionBudget"]);
    assert_eq!(evicted(&rig), ["bare", "web"]);
    assert_eq!(rig.refused, ["train"]);
}

#[test]
fn a_pod_that_comes_back_holds_up_a_drain_only_with_a_gpu() {
    for (seconds_later, has_gpu, state) in [
        (0, false, "*pod-restart/Restarting"),
        (5, false, "*pod-restart/Restarting"),
        (5, true, "*drain/Evicting"),
    ] {
        let mut rig = with_jobs(&["bare", "web"], json!({"drain": {"enable": true, "force": true}}));
        pod(&mut rig, 0).controller = Controller::None;
        pod(&mut rig, 1).requests_gpu = false;
        pod(&mut rig, 1).created = Second::of(rig.now);
        rig.settle();
        assert_eq!(evicted(&rig), ["bare", "web"]);

        let mut successor = pod(&mut rig, 1).clone();
        successor.name = "web-again".into();
        successor.terminating = false;
        successor.requests_gpu = has_gpu;
        successor.created = Second::of(rig.now + SignedDuration::from_secs(seconds_later));
        rig.hosts[0].pods.push(successor);
        rig.settle();
        assert_eq!(evicted(&rig).contains(&"web-again"), has_gpu);
        if has_gpu {
            assert_eq!(rig.settle(), [state]);
            continue;
        }
        // One that came in the drain's first second is evicted once more.
        for _ in 0..2 {
            end_evicted(&mut rig);
            rig.settle();
        }
        assert_eq!(rig.settle(), [state]);
    }
}

#[test]
fn a_pod_that_is_on_no_node_is_neither_awaited_nor_evicted() {
    let selector = json!({"podSelector": "app=train"});
    let mut rig = with_jobs(&["train"], json!({"waitForCompletion": selector, "podDeletion": selector}));
    pod(&mut rig, 0).controller = Controller::DaemonSet;
    pod(&mut rig, 0).unscheduled = true;
    assert_eq!(rig.settle(), ["*pod-restart/Restarting"]);
}

#[test]
fn a_reservation_is_evicted_only_if_it_outlasts_its_users() {
    let mut rig = with_jobs(&["kai-resource-reservation", "train"], json!({}));
    pod(&mut rig, 0).controller = Controller::None;
    assert_eq!(rig.settle(), ["*pod-deletion/Evicting"]);
    assert_eq!(evicted(&rig), ["train"]);
    end_evicted(&mut rig);
    rig.settle();
    assert_eq!(evicted(&rig), ["kai-resource-reservation"]);
}

#[test]
fn the_daemon_of_a_compute_domain_is_left_to_go_by_itself() {
    let mut rig = with_jobs(&["daemon", "train"], json!({}));
    pod(&mut rig, 0).controller = Controller::DaemonSet;
    pod(&mut rig, 0).labels = [("resource.nvidia.com/computeDomain", "1234")].into_iter().collect();
    rig.settle();
    end_evicted(&mut rig);
    assert_eq!(rig.settle(), ["*pod-deletion/Evicting"]);
    assert_eq!((rig.hosts[0].pods.len(), evicted(&rig).len()), (1, 0));
}

#[test]
fn a_named_daemon_set_blocks_nothing_and_is_restarted_on_the_new_driver() {
    let mut rig = with_jobs(&["plugin-x7k2p"], json!({}));
    pod(&mut rig, 0).controller = Controller::DaemonSet;
    pod(&mut rig, 0).started = Second::of(rig.now);
    assert_eq!(rig.settle(), ["queued/DaemonSetPod"]);
    assert!(rig.waits[&0].detail.ends_with("add ml/plugin to podDeletion.daemonSets"), "{:?}", rig.waits);

    rig.set_policy(json!({"podDeletion": {"daemonSets": ["ml/plugin"]}}));
    assert_eq!(rig.after(60), ["*pod-restart/Restarting"]);
    assert!(evicted(&rig).is_empty());
    rig.hosts[0].start_driver();
    rig.hosts[0].driver.ready_since = Second::of(rig.now);
    assert_eq!(rig.settle(), ["done"]);
    assert_eq!(evicted(&rig), ["plugin-x7k2p"]);
}
