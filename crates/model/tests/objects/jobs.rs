//! Which job a pod is a part of.

use gpu_driver_model::Pod;
use serde_json::{Value, from_value, json};

fn pod(mut metadata: Value, kind: &str, owner: &str) -> Pod {
    metadata["namespace"] = json!("ml");
    metadata["ownerReferences"] = json!([{"kind": kind, "name": owner, "controller": true}]);
    from_value(json!({"metadata": metadata})).unwrap()
}

#[test]
fn each_controller_and_scheduler_names_its_jobs() {
    let worker =
        json!({"leaderworkerset.sigs.k8s.io/name": "llm", "leaderworkerset.sigs.k8s.io/group-index": "2"});
    let cases = [
        (json!({"jobset.sigs.k8s.io/jobset-name": "a", "kueue.x-k8s.io/pod-group-name": "b"}), "JobSet ml/a"),
        (worker, "LeaderWorkerSet group ml/llm-2"),
        (json!({"training.kubeflow.org/job-name": "a"}), "Kubeflow job ml/a"),
        (json!({"ray.io/cluster": "a"}), "RayCluster ml/a"),
        (json!({"kueue.x-k8s.io/pod-group-name": "a"}), "Kueue pod group ml/a"),
        (json!({"volcano.sh/job-name": "a"}), "Volcano job ml/a"),
        (json!({"scheduling.x-k8s.io/pod-group": "a"}), "PodGroup ml/a"),
        (json!({"example.com/run": "a", "ray.io/cluster": "b"}), "example.com/run ml/a"),
        (json!({"example.com/run": ""}), "Job ml/indexed"),
    ];
    for (labels, job) in cases {
        let metadata =
            json!({"labels": labels, "annotations": {"batch.kubernetes.io/job-completion-index": "0"}});
        let pod = pod(metadata, "Job", "indexed");
        assert_eq!(pod.job(&["example.com/run".into()]).unwrap().to_string(), job);
    }
}

#[test]
fn replicas_and_the_pods_of_a_plain_job_are_no_job() {
    let [web, twin, other] = ["web", "web", "api"].map(|owner| pod(json!({}), "ReplicaSet", owner));
    let batch = pod(json!({}), "Job", "web");
    assert!(web.job(&[]).is_none() && batch.job(&[]).is_none() && batch.replica_of().is_none());
    assert!(web.replica_of().is_some() && web.replica_of() == twin.replica_of());
    assert_ne!(web.replica_of(), other.replica_of());
}

#[test]
fn an_annotation_names_a_pod_group_unless_its_pods_are_replicas() {
    for key in ["scheduling.k8s.io/group-name", "pod-group-name"] {
        let metadata = json!({"annotations": {key: "a"}});
        assert_eq!(pod(metadata.clone(), "Job", "train").job(&[]).unwrap().to_string(), "PodGroup ml/a");
        assert!(pod(metadata, "ReplicaSet", "web").job(&[]).is_none());
    }
}
