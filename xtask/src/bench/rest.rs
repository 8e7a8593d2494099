//! The operator on a cluster where it has nothing to do.

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::fleet::{Contents, Fleet};
use super::report::Report;
use super::{listing, usage};

const HEARTBEATS_PER_NODE: usize = 3;
const UNRELATED_PODS_PER_NODE: usize = 30;
const UNRELATED_NAMESPACE: &str = "web";

/// In MiB.
pub(super) fn rss_target(fleet: &Fleet) -> Option<f64> {
    match (fleet.nodes.len(), fleet.contents) {
        (100, Contents::Drivers) => Some(20.0),
        (100, Contents::Stack) => Some(22.0),
        (1000, Contents::Drivers) => Some(40.0),
        (1000, Contents::Stack) => Some(41.0),
        (5000, _) => Some(96.0),
        _ => None,
    }
}

pub(super) async fn restart(fleet: &Fleet, report: &mut Report) -> Result<()> {
    let floor = listing::bare_list(fleet, report).await?;
    let operator = fleet.start_operator().await?;
    let seconds = operator.ready_after.as_secs_f64();
    report.note("ready after", seconds, "s");
    report.figure("ready after, over the bare list", seconds / floor, "x", Some(1.2));
    let requests = fleet.settle(&operator).await?;
    let writes = requests.iter().filter(|request| request.is_write() && !request.is_background());
    report.figure("writes, the lease aside", writes.count() as f64, "", Some(0.0));
    let watches =
        requests.iter().filter(|request| request.verb == "watch" && request.ended.is_none()).count();
    report.note("watches open", watches as f64, "");
    report.growth("watches open", fleet.nodes.len(), watches as f64, 1.0);
    let pid = operator.process.pid();
    report.note("operator CPU", usage::cpu_seconds(pid)?, "s");
    report.figure("peak RSS", usage::peak_rss_mib(pid)?, "MiB", rss_target(fleet));
    operator.process.terminate().await;
    Ok(())
}

pub(super) async fn settled(fleet: &Fleet, report: &mut Report) -> Result<()> {
    let operator = fleet.start_operator().await?;
    fleet.settle(&operator).await?;
    let pid = operator.process.pid();
    let (since, cpu_before) = (Timestamp::now(), usage::cpu_seconds(pid)?);
    for _ in 0..HEARTBEATS_PER_NODE {
        fleet.send_heartbeats().await?;
    }
    let requests = fleet.settle(&operator).await?;
    let requests = requests.iter().filter(|request| request.time >= since && !request.is_background());
    let updates = (HEARTBEATS_PER_NODE * fleet.nodes.len()) as f64;
    report.figure(
        &format!("requests during {updates} status updates"),
        requests.count() as f64,
        "",
        Some(0.0),
    );
    let cpu = usage::cpu_seconds(pid)? - cpu_before;
    report.note("operator CPU for each update", cpu * 1000.0 / updates, "ms");
    operator.process.terminate().await;
    Ok(())
}

/// Leaves the pods in place and the controllers stopped.
pub(super) async fn unrelated_pods(fleet: &Fleet, report: &mut Report) -> Result<()> {
    fleet.put_jobs_back().await?;
    fleet.lab.add_namespace(UNRELATED_NAMESPACE).await?;
    // They have nothing to do with these pods, and would spend CPU time on every one.
    fleet.lab.stop_controllers().await;
    let watching = fleet.start_operator().await?;
    fleet.settle(&watching).await?;
    let before = usage::peak_rss_mib(watching.process.pid())?;
    report.note("peak RSS before", before, "MiB");

    let pods_of = |node| (0..UNRELATED_PODS_PER_NODE).map(move |app| Ok(unrelated_pod(node, app)));
    fleet.create(fleet.nodes.iter().map(String::as_str).flat_map(pods_of)).await?;
    let pods = fleet.pods_per_node + UNRELATED_PODS_PER_NODE;
    fleet.until_all("run their pods", |sight| sight.ready_pods() == pods).await?;
    fleet.settle(&watching).await?;
    let watched = usage::peak_rss_mib(watching.process.pid())?;
    report.note("peak RSS after watching them start", watched, "MiB");
    watching.process.terminate().await;

    let listing = fleet.start_operator().await?;
    fleet.settle(&listing).await?;
    let listed = usage::peak_rss_mib(listing.process.pid())?;
    report.note("peak RSS after a restart that lists them", listed, "MiB");
    listing.process.terminate().await;

    let measure = format!("peak RSS added by {} pods", UNRELATED_PODS_PER_NODE * fleet.nodes.len());
    report.figure(&measure, watched.max(listed) - before, "MiB", (fleet.nodes.len() == 1000).then_some(20.0));
    Ok(())
}

/// A pod of one of several Deployments.
fn unrelated_pod(node: &str, app: usize) -> Value {
    let (name, hash) = (format!("service-{app}"), format!("7c9d5b{app:04x}"));
    let owner = json!({
        "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{name}-{hash}"), "controller": true,
        "uid": format!("00000000-0000-4000-8000-{app:012}"),
    });
    let labels = json!({
        "app.kubernetes.io/name": name, "app.kubernetes.io/instance": "production", "pod-template-hash": hash,
    });
    let container = json!({
        "name": "server", "image": format!("registry.example/{name}:v1"),
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
    });
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {
            "name": format!("{name}-{hash}-{node}"), "namespace": UNRELATED_NAMESPACE,
            "labels": labels, "ownerReferences": [owner],
        },
        "spec": {"nodeName": node, "containers": [container]},
    })
}
