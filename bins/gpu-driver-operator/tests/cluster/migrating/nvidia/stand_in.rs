//! What NVIDIA's operator does to drivers, as far as a migration can tell.
//!
//! It shares our lease, and never gives it up. It rewrites a DaemonSet that lacks its hash, and deletes one whose name it
//! does not expect. It replaces a pod of an earlier revision, and evicts no job first if the digest is the same.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use gpu_driver_api::keys::{self, nfd};
use gpu_driver_lab::Lab;
use gpu_driver_render::{Driver, Site, fingerprint};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::support::*;
use crate::takeover::{digest, grant_node_access};

const REVISION: &str = "controller-revision-hash";
const LEASE_SECONDS: i64 = 2;

pub(super) async fn run(lab: &Lab) -> Result<Infallible> {
    loop {
        if let Some(pod) = lab.live_pods("gpu-operator").await?.first()
            && let Err(error) = lead(lab, text(&pod["metadata"]["name"])).await
        {
            // Like the real one, it tries again after a conflict.
            eprintln!("the stand-in for NVIDIA's operator: {error:#}");
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
}

async fn lead(lab: &Lab, pod: &str) -> Result<()> {
    let identity = format!("{pod}_00000000-0000-0000-0000-000000000000");
    let live = lab.find("Lease", keys::LEASE).await?;
    let (held, now) = (live.as_ref().map_or(&Value::Null, |it| &it["spec"]), Timestamp::now());
    let renewed = text(&held["renewTime"]).parse::<Timestamp>().unwrap_or_default();
    let has_expired =
        now.as_second() - renewed.as_second() > held["leaseDurationSeconds"].as_i64().unwrap_or(0);
    if !["", &identity].contains(&text(&held["holderIdentity"])) && !has_expired {
        return Ok(());
    }
    let spec = json!({"holderIdentity": identity, "renewTime": format!("{now:.6}"), "leaseDurationSeconds": LEASE_SECONDS});
    let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": keys::LEASE}, "spec": spec});
    match live {
        Some(live) => {
            lab.patch(
                "Lease",
                keys::LEASE,
                merged(lease, json!({"metadata": {"resourceVersion": live["metadata"]["resourceVersion"]}})),
            )
            .await?
        }
        None => lab.create(lease).await?,
    };
    reconcile(lab).await
}

async fn reconcile(lab: &Lab) -> Result<()> {
    let policy = lab.get("ClusterPolicy", "cluster-policy").await?;
    let delegates = policy["spec"]["driver"]["useNvidiaDriverCRD"] == true;
    let resource = if delegates { lab.get("NVIDIADriver", "default").await? } else { policy.clone() };
    let nodes = lab.worker_nodes().await?;
    let labels = json!({keys::GPU_PRESENT: "true", keys::deploy::DRIVER: "true", keys::OWNER: delegates.then_some("default")});
    for node in nodes.iter().filter(|node| node["metadata"]["labels"][keys::deploy::DRIVER].is_null()) {
        lab.label_node(text(&node["metadata"]["name"]), labels.clone()).await?;
    }
    ensure_service(lab).await?;

    let system = |node: &Value| {
        [nfd::OS_ID, nfd::OS_VERSION].map(|key| text(&node["metadata"]["labels"][key]).to_owned())
    };
    let systems: BTreeSet<_> =
        nodes.iter().take(if delegates { usize::MAX } else { 1 }).map(system).collect();
    let wanted = systems.iter().map(|system| daemon_set(&resource, system)).collect::<Result<Vec<_>>>()?;
    for live in lab.list("DaemonSet", "").await? {
        let is_its = items(&live["metadata"]["ownerReferences"])
            .iter()
            .any(|it| it["uid"] == resource["metadata"]["uid"]);
        if delegates && is_its && !wanted.iter().any(|it| it["metadata"]["name"] == live["metadata"]["name"])
        {
            lab.delete("DaemonSet", text(&live["metadata"]["name"])).await?;
        }
    }
    let spec = if delegates { &resource["spec"] } else { &resource["spec"]["driver"] };
    for set in wanted {
        let set = write(lab, set).await?;
        if spec["upgradePolicy"]["autoUpgrade"] == true {
            upgrade(lab, &set, &nodes).await?;
        }
    }
    if resource["status"]["state"].is_null() {
        let status = json!({"state": "ready", "namespace": "gpu-operator"});
        lab.patch_status(text(&resource["kind"]), text(&resource["metadata"]["name"]), status).await?;
    }
    Ok(())
}

async fn ensure_service(lab: &Lab) -> Result<()> {
    let spec = json!({"selector": {"app": "gpu-operator"}, "ports": [{"port": 8080, "targetPort": 8080}]});
    if lab
        .find("Service", "gpu-operator")
        .await?
        .is_none_or(|live| live["spec"]["selector"] != spec["selector"])
    {
        lab.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "gpu-operator"}, "spec": spec})).await?;
    }
    Ok(())
}

/// Our own pod, less everything that marks it as ours.
fn daemon_set(resource: &Value, [os, version]: &[String; 2]) -> Result<Value> {
    let site = Site::new("gpu-operator", "registry.example/their-manager:v1");
    let pool = serde_json::from_value(json!({"osTag": format!("{os}{version}")}))?;
    let mut selector = json!({keys::deploy::DRIVER: "true"});
    let (name, driver) = if resource["kind"] == "ClusterPolicy" {
        let driver =
            Driver::of_policy_driver(&serde_json::from_value(resource.clone())?, "/", &site.default_images)?;
        (keys::POLICY_DRIVER_APP.to_owned(), driver)
    } else {
        selector =
            merged(selector, json!({keys::OWNER: "default", nfd::OS_ID: os, nfd::OS_VERSION: version}));
        let driver = Driver::of_nvidia_driver(&serde_json::from_value(resource.clone())?, "/")?;
        (driver.daemon_set_name(&pool), driver)
    };
    let set = serde_json::to_value(driver.render_as(&name, &pool, &site, None)?.write)?;
    let ours = text(digest(&set["spec"]["template"]));
    let mut set: Value =
        serde_json::from_str(&set.to_string().replace(ours, &fingerprint(&("theirs", ours))))?;
    set["spec"]["template"]["metadata"]["annotations"] = json!({});
    set["spec"]["template"]["spec"]["nodeSelector"] = selector;
    set["metadata"]["labels"] = json!({"app": name});
    set["metadata"]["annotations"] = json!({keys::WRITTEN_BY_NVIDIA: fingerprint(&set["spec"])});
    Ok(set)
}

async fn write(lab: &Lab, wanted: Value) -> Result<Value> {
    let name = text(&wanted["metadata"]["name"]);
    let hash = |set: &Value| set["metadata"]["annotations"][keys::WRITTEN_BY_NVIDIA].clone();
    match lab.find("DaemonSet", name).await? {
        Some(live) if hash(&live) == hash(&wanted) => Ok(live),
        Some(_) => {
            let file = lab.folder().join("their-daemon-set.json");
            std::fs::write(&file, wanted.to_string())?;
            let replace =
                ["replace", "--validate=false", "--output=json", "--filename", &file.to_string_lossy()];
            Ok(serde_json::from_str(&lab.kubectl(&replace).await?)?)
        }
        None => {
            grant_node_access(lab, &wanted).await?;
            lab.create(wanted).await
        }
    }
}

async fn upgrade(lab: &Lab, set: &Value, nodes: &[Value]) -> Result<()> {
    let is_its = |it: &&Value| it["metadata"]["ownerReferences"][0]["uid"] == set["metadata"]["uid"];
    let revisions = lab.list("ControllerRevision", "").await?;
    let Some(latest) = revisions.iter().filter(is_its).max_by_key(|it| it["revision"].as_i64()) else {
        return Ok(());
    };
    for pod in lab.driver_pods().await?.iter().filter(is_its) {
        let Some(node) = nodes.iter().find(|it| it["metadata"]["name"] == pod["spec"]["nodeName"]) else {
            continue;
        };
        let (name, labels) = (text(&node["metadata"]["name"]), &node["metadata"]["labels"]);
        let state = text(&labels[keys::UPGRADE_STATE]);
        let is_current = pod["metadata"]["labels"][REVISION] == latest["metadata"]["labels"][REVISION];
        let next = match state {
            "upgrade-required" if labels[keys::UPGRADE_SKIP] == "true" => state,
            "upgrade-required" => {
                if digest(pod) != digest(&set["spec"]["template"]) {
                    let on_node = format!("--field-selector=spec.nodeName={name}");
                    lab.kubectl(&["delete", "pods", "--namespace=default", &on_node]).await?;
                }
                if !is_current {
                    lab.delete("Pod", text(&pod["metadata"]["name"])).await?;
                }
                "upgrade-done"
            }
            "" | "upgrade-done" if !is_current && pod["metadata"]["deletionTimestamp"].is_null() => {
                "upgrade-required"
            }
            "" => "upgrade-done",
            _ => state,
        };
        if next != state {
            lab.label_node(name, json!({keys::UPGRADE_STATE: next})).await?;
        }
    }
    Ok(())
}
