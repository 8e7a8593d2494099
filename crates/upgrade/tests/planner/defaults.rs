//! A policy that sets nothing: which pods are spared, and which nodes go at once.

use gpu_driver_api::{RolloutPhase, keys};
use gpu_driver_model::{BatchJobs, Mirror};
use gpu_driver_upgrade::{Need, Policy};
use serde_json::{Value, from_value, json};

use crate::rig::Rig;

/// A node with a GPU pod that has these parts, and belongs to a Job with this spec and status.
fn with_pod(policy: Value, annotations: Value, volumes: Value, job: Value) -> Rig {
    let mut rig = Rig::new(1, policy);
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "train", "controller": true});
    let pod = json!({
        "metadata": {"name": "train-0", "namespace": "ml", "annotations": annotations, "ownerReferences": [owner]},
        "spec": {"containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}], "volumes": volumes},
        "status": {"phase": "Running"},
    });
    rig.hosts[0].pods.push(from_value(pod).unwrap());
    let mut jobs = BatchJobs::default();
    if let Some(mut job) = job.as_object().cloned() {
        job.insert("metadata".into(), json!({"name": "train", "namespace": "ml"}));
        jobs.put(from_value(job.into()).unwrap());
    }
    rig.jobs = Some(jobs);
    rig
}

const EVICTING: &str = "*pod-deletion/Evicting";

#[test]
fn only_an_empty_dir_on_disk_is_data() {
    for (medium, state) in [("Memory", EVICTING), ("HugePages-2Mi", EVICTING), ("", "queued/EmptyDirPod")] {
        let mut rig = with_pod(json!({}), json!({}), json!([{"emptyDir": {"medium": medium}}]), json!({}));
        assert_eq!(rig.settle(), [state], "{medium}");
    }
}

#[test]
fn a_pod_that_asks_to_stay_is_waited_for_unless_forced() {
    for (annotations, state) in [
        (json!({"karpenter.sh/do-not-disrupt": "true"}), "queued/DoNotDisrupt"),
        (json!({"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}), "queued/DoNotDisrupt"),
        (
            json!({"karpenter.sh/do-not-disrupt": "false", "cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}),
            EVICTING,
        ),
    ] {
        let mut rig = with_pod(json!({}), annotations, json!([]), json!({}));
        assert_eq!(rig.settle(), [state]);
        rig.set_policy(json!({"podDeletion": {"force": true}}));
        assert_eq!(rig.settle(), [EVICTING]);
    }
}

#[test]
fn a_job_that_an_eviction_would_fail_is_waited_for_unless_forced() {
    let on_disruption = |action| json!({"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]});
    let on_error = json!({"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}});
    let on_bug = json!({"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}});
    let with_rules =
        |limit, rules| json!({"spec": {"backoffLimit": limit, "podFailurePolicy": {"rules": rules}}});
    for (job, survives) in [
        (json!({}), true),
        (json!({"spec": {"backoffLimit": 0}}), false),
        (json!({"spec": {"backoffLimit": 2}, "status": {"failed": 1, "active": 1}}), true),
        (json!({"spec": {"backoffLimit": 2}, "status": {"failed": 2, "active": 1}}), false),
        (json!({"status": {"active": 8}}), false),
        (json!({"spec": {"backoffLimitPerIndex": 2}, "status": {"active": 8}}), true),
        (json!({"spec": {"backoffLimitPerIndex": 1}}), false),
        (with_rules(0, json!([on_disruption("Ignore"), on_error])), true),
        (with_rules(0, json!([on_error, on_disruption("Ignore")])), false),
        (with_rules(6, json!([on_disruption("FailJob")])), false),
        (with_rules(6, json!([on_bug])), true),
        (Value::Null, false),
    ] {
        let failed_once = json!({"batch.kubernetes.io/job-index-failure-count": "1"});
        let mut rig = with_pod(json!({}), failed_once, json!([]), job.clone());
        assert_eq!(rig.settle(), [if survives { EVICTING } else { "queued/JobWouldFail" }], "{job}");
        rig.set_policy(json!({"podDeletion": {"force": true}}));
        assert_eq!(rig.settle(), [EVICTING]);
    }
}

/// Twelve nodes, of which three may be unavailable. The first three run one job.
fn with_job(policy: Value) -> Rig {
    let mut rig = Rig::new(12, policy);
    rig.hosts[5..].iter_mut().for_each(|host| host.need = Need::None);
    for host in &mut rig.hosts[..3] {
        let metadata = json!({"namespace": "ml", "annotations": {"scheduling.k8s.io/group-name": "train"}});
        let (mut pod, plain) =
            (from_value::<gpu_driver_model::Pod>(json!({"metadata": metadata})).unwrap(), host.add_job());
        (pod.phase, pod.requests_gpu, pod.controller) = (plain.phase, true, plain.controller);
        *plain = pod;
    }
    rig
}

#[test]
fn one_node_or_job_goes_at_a_time_and_a_number_counts_nodes() {
    assert_eq!(with_job(json!({})).waves(), [vec![3], vec![4], vec![0, 1, 2]]);
    assert_eq!(with_job(json!({"maxParallelUpgrades": 1})).waves(), [[3], [4], [0], [1], [2]]);
    assert_eq!(with_job(json!({"maxUnavailable": 2})).waves(), [vec![3], vec![4], vec![0, 1], vec![2]]);
}

/// Two racks, whose nodes take turns in the order of names.
fn racks(policy: Value) -> Rig {
    let mut rig = Rig::new(4, policy);
    for (index, host) in rig.hosts.iter_mut().enumerate() {
        host.label(keys::GPU_CLIQUE, ["one", "two"][index % 2]);
    }
    rig
}

#[test]
fn nvlink_racks_go_together_unless_that_is_turned_off() {
    assert_eq!(racks(json!({"maxUnavailable": 4})).waves(), [[0, 2], [1, 3]]);
    assert_eq!(racks(json!({"together": {"key": ""}})).waves(), [[0], [1], [2], [3]]);
}

#[test]
fn a_rack_stays_whole_while_a_label_is_away() {
    let mut rig = racks(json!({"maxUnavailable": 4}));
    rig.hosts.iter_mut().for_each(|host| host.need = Need::None);
    rig.settle();
    rig.hosts[0].node.labels = rig.hosts[0].node.labels.with(keys::GPU_CLIQUE, None);
    rig.hosts.iter_mut().for_each(|host| host.need = Need::Reinstall);
    rig.revision = "newer";
    assert_eq!(rig.waves(), [[0, 2], [1, 3]]);
}

#[test]
fn a_key_that_no_node_has_lets_none_start() {
    let mut rig = racks(json!({"together": {"key": "nvidia.com/gpu.cliqeu"}}));
    assert_eq!(rig.settle(), ["queued/NoGroup"; 4]);
}

#[test]
fn two_failed_racks_go_back_one_after_the_other() {
    let mut rig = racks(json!({"maxParallelUpgrades": 2, "maxUnavailable": 4, "maxFailedNodes": 2}));
    rig.settle();
    rig.after(1800);
    rig.after(1800);
    assert_eq!(rig.phase(), RolloutPhase::RolledBack);
    rig.hosts.iter_mut().for_each(|host| host.need = Need::Reinstall);
    let (going, waiting) = ("*pod-restart/Restarting", "*failed/WaitingForSlot");
    assert_eq!(rig.settle(), [going, waiting, going, waiting]);
    rig.finish(&[0, 2]);
    rig.finish(&[1, 3]);
    assert_eq!(rig.settle(), ["done"; 4]);
}

#[test]
fn two_racks_that_were_split_before_they_were_groups_do_not_wait_for_each_other() {
    let mut policy = json!({"maxParallelUpgrades": 2, "maxUnavailable": 4, "together": {"key": ""}});
    let mut rig = racks(policy.clone());
    assert_eq!(rig.admitted(), [0, 1]);
    policy["together"] = json!({});
    rig.set_policy(policy);
    rig.waves();
    assert_eq!(rig.settle(), ["done"; 4]);
}

#[test]
fn a_rollout_that_an_earlier_release_began_keeps_its_defaults() {
    let given = Default::default();
    let earlier = Policy::new(&given).unwrap().pre_pulling_by_default(&given).with_earlier_defaults(&given);
    assert!(!earlier.rolls_back() && !earlier.pre_pulls());
    let with_memory = with_pod(json!({}), json!({}), json!([{"emptyDir": {"medium": "Memory"}}]), json!({}));
    for (mut rig, first) in
        [(with_job(json!({})), vec![3]), (racks(json!({})), vec![0]), (with_memory, vec![])]
    {
        rig.policy = earlier.clone();
        assert_eq!(rig.admitted(), first);
        assert!(rig.waves().iter().all(|wave| wave.len() == 1));
    }
}
