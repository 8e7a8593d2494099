//! `status`, `doctor` and `bundle` on one cluster: before the install, beside NVIDIA's operator, on a first
//! install that fails, and with the operator stopped.

use anyhow::{Context, Result, ensure};
use axum::Router;
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, NAMESPACE, NodeSpec, OPERATOR, OperatorOptions, workspace_binary};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::fixture::{HALTED, Run, items, text};

const TIMED_OUT: i32 = 4;
const NOT_LIVE: i32 = 5;
const PASSWORD: &str = "hunter2-in-the-spec";
const LICENCE: &str = "hunter2-in-a-secret";

async fn plugin(lab: &Lab, args: &[&str]) -> Result<Run> {
    Run::of(&lab.kubeconfig(), args, b"").await
}

#[tokio::test]
async fn the_plugin_tells_the_truth_from_before_the_install_until_the_operator_stops() -> Result<()> {
    let lab = Lab::builder().without_crds().start().await?;
    lab.add_node(NodeSpec::new("gpu-1")).await?;
    doctor_works_before_the_install(&lab).await?;
    a_status_of_nvidias_ends_the_watch(&lab).await?;

    let driver = json!({"env": [{"name": "REPO_PASSWORD", "value": PASSWORD}], "secretEnv": "licence"});
    lab.create(
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "licence", "namespace": NAMESPACE},
        "stringData": {"CODE": LICENCE}}),
    )
    .await?;
    let crash = lab.crash_loop("nvidia/driver", 11);
    lab.install_chart(
        json!({"deployComponents": false, "operator": {"upgradeCRD": false}, "driver": driver}),
    )
    .await?;
    let operator = lab.start_operator(workspace_binary(OPERATOR)?, OperatorOptions::default()).await?;
    plugin(&lab, &["status", "--watch"]).await?.says(HALTED, &["DriverCrashLooping"])?;
    plugin(&lab, &["doctor"]).await?.says(0, &["0 problems, 0 warnings, 0 checks not made"])?;
    a_bundle_has_logs_and_no_credentials(&lab).await?;

    lab.release(crash);
    let is_done = || async { plugin(&lab, &["status", "--watch"]).await?.says(0, &["1/1 updated"]) };
    lab.eventually("the driver is ready", is_done).await?;
    operator.terminate().await;
    plugin(&lab, &["status"]).await?.says(0, &["Not live: no operator holds the lease", "1/1 updated"])?;
    let watched = plugin(&lab, &["status", "--watch", "--timeout", "1s", "-o", "json"]).await?;
    watched.says(TIMED_OUT, &["timed out after 1s", r#""state": "absent""#, r#""outcome": "unknown""#])?;
    plugin(&lab, &["doctor"]).await?.says(HALTED, &["no operator holds the lease"])
}

async fn doctor_works_before_the_install(lab: &Lab) -> Result<()> {
    plugin(lab, &["doctor", "-n", "later"])
        .await?
        .says(0, &["chart's defaults", "later does not exist yet"])?;
    plugin(lab, &["doctor", "-n", "../nodes"]).await?.says(1, &["is not the name of a namespace"])?;

    let level = |level: &str| json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}});
    lab.add_namespace("strict").await?;
    lab.patch("Namespace", "strict", level("baseline")).await?;
    let says = async |phrases: &[&str]| {
        let check = || async { plugin(lab, &["doctor", "-n", "strict"]).await?.says(HALTED, phrases) };
        lab.eventually("admission has seen the change", check).await
    };
    says(&["level baseline refuses privileged pods", "enforce=privileged"]).await?;
    lab.patch("Namespace", "strict", level("privileged")).await?;
    lab.kubectl(&["create", "quota", "team", "--namespace=strict", "--hard=pods=2,limits.memory=1Ti"])
        .await?;
    // Admission goes by a quota's status, and the lab runs no controller that would write it.
    let counted = json!({"status": {"hard": {"limits.memory": "1Ti"}, "used": {"limits.memory": "0"}}});
    let patch = format!("--patch={counted}");
    lab.kubectl(&["patch", "quota", "team", "--namespace=strict", "--subresource=status", &patch]).await?;
    says(&["admits privileged pods", "refused in a dry run", "room for 2 more pods, and 6 are to come"])
        .await?;
    let pods = lab.kubectl(&["get", "pods", "--all-namespaces", "--output=name"]).await?;
    ensure!(pods.trim().is_empty(), "doctor has made {pods}");

    let nobody = lab.kubeconfig_for("default").await?;
    let diagnosis = Run::of(&nobody, &["doctor", "-o", "json"], b"").await?.json()?;
    let lacks_right = |it: &Value| it["verdict"] == "unchecked" && text(&it["message"]).contains("not");
    ensure!(items(&diagnosis["findings"]).iter().all(lacks_right), "{diagnosis:#}");
    Ok(())
}

/// Leaves the CRDs installed, and no resource.
async fn a_status_of_nvidias_ends_the_watch(lab: &Lab) -> Result<()> {
    let crds: Vec<_> = gpu_driver_api::crds().iter().map(|crd| json!(crd)).collect();
    let mut without_counts = crds.clone();
    let fields = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties";
    let status = without_counts[0].pointer_mut(fields).and_then(Value::as_object_mut).context("no status")?;
    status.retain(|field, _| ["state", "namespace", "conditions"].contains(&field.as_str()));
    lab.apply_crds(without_counts).await?;
    lab.create(
        json!({"apiVersion": "nvidia.com/v1alpha1", "kind": "NVIDIADriver", "metadata": {"name": "theirs"},
        "spec": {"version": "580.65.06"}}),
    )
    .await?;
    plugin(lab, &["status"]).await?.says(0, &["The installed CRD is NVIDIA's"])?;

    // The holder's clock is years behind.
    let holder = "gpu-operator-5d9f-x2x_0b7c6f4e-58f1-4f0a-9f43-0d6a1c2b3e4f";
    lab.create(json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
        "metadata": {"name": keys::LEASE, "namespace": "strict"},
        "spec": {"holderIdentity": holder, "leaseDurationSeconds": 600, "renewTime": "2020-01-01T00:00:00.000000Z"}}))
        .await?;
    let ready = json!({"type": "Ready", "status": "True", "reason": "Reconciled", "message": "",
        "lastTransitionTime": "2020-01-01T00:00:00Z"});
    lab.patch_status("NVIDIADriver", "theirs", json!({"state": "ready", "conditions": [ready]})).await?;
    let watched = plugin(lab, &["status", "--watch"]).await?;
    watched.says(NOT_LIVE, &["NVIDIA's operator holds the lease", "NVIDIA's operator wrote this status"])?;
    ensure!(!watched.out.contains("0/0"), "{}", watched.out);
    plugin(lab, &["doctor"]).await?.says(0, &["is NVIDIA's or an older release's, and drops status."])?;

    lab.kubectl(&["delete", "lease", keys::LEASE, "--namespace=strict"]).await?;
    lab.delete("NVIDIADriver", "theirs").await?;
    lab.apply_crds(crds).await
}

async fn a_bundle_has_logs_and_no_credentials(lab: &Lab) -> Result<()> {
    // The API server asks this in place of the node's kubelet.
    let log = || async { format!("logging in with {PASSWORD} and {LICENCE}\nthe module does not build\n") };
    let kubelet = lab.serve_https(Router::new().fallback(log)).await?;
    let port: u16 = kubelet.rsplit(':').next().context("no port")?.parse()?;
    let reachable = json!({"addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port}}});
    lab.patch_status("Node", "gpu-1", reachable).await?;
    let pod = lab.driver_pod("gpu-1").await?;
    let about = json!({"kind": "Pod", "name": pod["metadata"]["name"], "namespace": NAMESPACE});
    lab.create(
        json!({"apiVersion": "v1", "kind": "Event", "metadata": {"name": "echo", "namespace": NAMESPACE},
        "involvedObject": about, "message": format!("refused {PASSWORD}")}),
    )
    .await?;

    let path = lab.folder().join("report.tar.gz").display().to_string();
    // The operator's node has no kubelet to ask.
    plugin(lab, &["bundle", &path]).await?.says(0, &["Wrote", "Left out: logs/gpu-driver-operator"])?;
    let unpacked = Command::new("tar").args(["-xzOf", &path]).output().await?;
    let contents = String::from_utf8(unpacked.stdout)?;
    ensure!(unpacked.status.success() && !contents.contains("hunter2"), "{contents}");
    let expected =
        ["with [REDACTED] and [REDACTED]", "does not build", "refused [REDACTED]", "REPO_PASSWORD", "gpu-1"];
    ensure!(expected.iter().all(|phrase| contents.contains(phrase)), "{contents}");
    plugin(lab, &["bundle", &path]).await?.says(1, &["it exists"])?;

    // Whoever cannot read the Secret cannot have it masked.
    lab.kubectl(&["create", "role", "logs", "--verb=get,list", "--resource=pods,pods/log"]).await?;
    let account = format!("--serviceaccount={NAMESPACE}:default");
    lab.kubectl(&["create", "rolebinding", "logs", "--role=logs", &account]).await?;
    let (viewer, path) = (lab.kubeconfig_for("default").await?, format!("{path}.2"));
    let phrases = ["Left out: nodes.json", "forbidden", "which may quote Secret licence"];
    Run::of(&viewer, &["bundle", &path], b"").await?.says(0, &phrases)
}
