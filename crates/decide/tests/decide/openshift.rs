//! Which changes of an OpenShift cluster start a new rollout.
use gpu_driver_api::keys::{self, nfd};
use gpu_driver_decide::{Feedback, Input, Site, Update, Write};
use gpu_driver_sim::Sim;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

fn applied<T: DeserializeOwned>(object: Value) -> Update<T> {
    Update::Applied(from_value(object).unwrap())
}

#[derive(Clone, Copy)]
struct OpenShift {
    version: &'static str,
    proxy: &'static str,
    toolkits: &'static [(&'static str, &'static str)],
}

const BEFORE: OpenShift = OpenShift { version: "4.19.3", proxy: "", toolkits: &[("9.6.1", "toolkit:1")] };

/// The rollout that an operator which starts with this one in status goes on to store.
fn rollout_after(stored: &Value, openshift: OpenShift) -> Value {
    let mut cluster = Sim::new(Site::new("gpu-operator", "registry.example/manager:1"));
    cluster.apply(Input::GpuClusters(applied(json!({"metadata": {"name": "gpu-cluster"}}))));
    let history = json!([{"state": "Completed", "version": openshift.version}]);
    let tags: Vec<_> = openshift
        .toolkits
        .iter()
        .map(|(build, image)| json!({"name": build, "from": {"name": image}}))
        .collect();
    cluster.apply(Input::ClusterVersion(applied(
        json!({"metadata": {"name": "version"}, "status": {"history": history}}),
    )));
    cluster.apply(Input::Proxy(applied(
        json!({"metadata": {"name": "cluster"}, "spec": {"httpProxy": openshift.proxy}}),
    )));
    cluster.apply(Input::ImageStream(applied(
        json!({"metadata": {"name": "driver-toolkit"}, "spec": {"tags": tags}}),
    )));
    let labels = json!({keys::GPU_PRESENT: "true", nfd::OS_ID: "rhcos", nfd::OS_VERSION: "4.19", nfd::OSTREE: "9.6.1"});
    cluster.apply(Input::Nodes(applied(json!({"metadata": {"name": "gpu", "labels": labels}}))));
    let metadata = json!({"name": "default", "uid": "driver", "finalizers": [keys::FINALIZER]});
    let status = json!({"state": "notReady", "rollout": stored});
    cluster.apply(Input::Drivers(applied(
        json!({"metadata": metadata, "spec": {"version": "1"}, "status": status}),
    )));

    let mut rollout = Value::Null;
    for _ in 0..2 {
        for write in cluster.decide("2026-01-01T00:00:00Z".parse().unwrap(), &Feedback::default()).writes {
            match write {
                Write::PutDaemonSet(_) => _ = cluster.write(write),
                Write::SetStatus { resource, status, .. } if resource.name == "default" => {
                    rollout = json!(status.rollout);
                }
                _ => {}
            }
        }
    }
    rollout
}

#[test]
fn a_new_rollout_starts_only_if_the_pods_change() {
    let mut stored = rollout_after(&Value::Null, BEFORE);
    (stored["id"], stored["phase"]) = ("promoted".into(), "Complete".into());
    for (openshift, goes_on) in [
        (BEFORE, true),
        (OpenShift { version: "4.19.4", ..BEFORE }, true),
        (OpenShift { toolkits: &[("9.6.1", "toolkit:1"), ("9.6.2", "toolkit:2")], ..BEFORE }, true),
        (OpenShift { version: "4.20.0", ..BEFORE }, false),
        (OpenShift { proxy: "http://proxy.example", ..BEFORE }, false),
        (OpenShift { toolkits: &[("9.6.1", "toolkit:2")], ..BEFORE }, false),
        (OpenShift { toolkits: &[], ..BEFORE }, false),
    ] {
        let after = rollout_after(&stored, openshift);
        assert_eq!(after["id"] == "promoted", goes_on, "{after}");
        assert_eq!(after["revision"], stored["revision"]);
    }
}

#[test]
fn a_rollback_that_an_earlier_release_stored_stays_in_force() {
    let revision = &rollout_after(&Value::Null, BEFORE)["revision"];
    let last_ready =
        json!({"revision": "earlier", "pod": r#"{"install": {"image": "registry.example/driver:0"}}"#});
    let stored = json!({"id": "kept", "revision": revision, "phase": "RolledBack", "lastReady": last_ready});
    let after = rollout_after(&stored, BEFORE);
    assert_eq!([&after["id"], &after["phase"]], ["kept", "RolledBack"]);
    assert!(after["platform"].is_object());
}
