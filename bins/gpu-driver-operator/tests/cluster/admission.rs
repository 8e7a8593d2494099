//! Policies, webhooks and other controllers refuse, rewrite and undo the operator's writes.

use std::time::Duration;

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Answer, GpuJob, Lab, Requests, Webhook};
use serde_json::{Value, json};

use crate::support::*;

const NAMESPACE: &str = "gpu-operator";

fn all_at_once() -> Value {
    json!({"upgradePolicy": {"maxParallelUpgrades": 0, "maxUnavailable": "100%"}})
}

fn named(prefix: &str) -> String {
    format!("object.metadata.name.startsWith('{prefix}-')")
}

fn requests_so_far(lab: &Lab) -> Result<usize> {
    Ok(lab.operator_requests()?.iter().filter(|request| !request.is_background()).count())
}

/// Fails if the operator makes more than `most` requests in the next `time`.
async fn stays_below(lab: &Lab, most: usize, since: usize, time: Duration) -> Result<()> {
    let check = || async {
        let made = requests_so_far(lab)? - since;
        verify!(made < most, "{made} requests")
    };
    lab.consistently(time, "the operator holds back", check).await
}

#[tokio::test]
async fn pods_are_refused_or_rewritten() -> Result<()> {
    let cluster = Cluster::start().await?;
    no_pod_is_ever_updated(&cluster).await?;
    tokio::try_join!(a_refused_version_touches_nothing(&cluster), a_rewritten_pod_touches_nothing(&cluster))?;
    pod_security_is_quoted(&cluster).await
}

async fn no_pod_is_ever_updated(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "frozen", 2, json!({})).await?;
    lab.run_jobs_on(&group.nodes).await?;
    let monitor = lab.monitor().await?;
    let updates = || Requests::new(&["UPDATE"], &["pods"]).in_namespace(NAMESPACE);
    let webhook = lab.add_webhook(Webhook::mirroring_images(updates())).await?;
    let policy = lab.refuse(updates(), "pods are immutable").await?;
    group.upgrade().await?;
    group.runs(NEW).await?;
    assert!(monitor.sync().await?.drivers_restarted_under_jobs().is_empty());
    let mut for_pods = lab.operator_requests()?.into_iter().filter(|request| request.resource == "pods");
    assert!(!for_pods.any(|request| ["patch", "update"].contains(&request.verb.as_str())));
    lab.lift(webhook).await?;
    lab.lift(policy).await
}

async fn a_refused_version_touches_nothing(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "banned", 2, json!({"image": "banned"})).await?;
    let (jobs, pods) = (lab.run_jobs_on(&group.nodes).await?, group.pod_uids().await?);
    let is_new = format!("object.spec.containers[0].image.contains('banned:{NEW}')");
    let policy = lab.refuse(Requests::new(&["CREATE"], &["pods"]).when(&is_new), "not approved").await?;
    group.upgrade().await?;
    group.reports("notReady", "PodRefused", &["not approved"]).await?;
    group.blocked(1, "PodRefused", "not approved").await?;
    group.stays_untouched(&pods).await?;
    assert!(is_running(lab, &jobs[0]).await? && is_running(lab, &jobs[1]).await?);
    lab.lift(policy).await?;
    group.runs(NEW).await.map(drop)
}

async fn a_rewritten_pod_touches_nothing(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "relabelled", 1, json!({"image": "relabelled"})).await?;
    let pods = group.pod_uids().await?;
    let ours =
        Requests::new(&["CREATE"], &["pods"]).when("object.spec.containers[0].image.contains('relabelled')");
    let relabel = Webhook::mutating(ours, |review| {
        Answer::Rewrite(merged(
            review.object.clone(),
            json!({"metadata": {"labels": {keys::COMPONENT: "other"}}}),
        ))
    });
    let webhook = lab.add_webhook(relabel).await?;
    group.upgrade().await?;
    group.blocked(0, "PodRefused", keys::COMPONENT).await?;
    group.stays_untouched(&pods).await?;
    lab.lift(webhook).await?;
    group.runs(NEW).await.map(drop)
}

async fn pod_security_is_quoted(lab: &Lab) -> Result<()> {
    let enforce = |level| json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}});
    lab.patch("Namespace", NAMESPACE, enforce("baseline")).await?;
    let group = Group::create(lab, "baseline", 1, json!({})).await?;
    group.reports("notReady", "PodRefused", &["violates PodSecurity \"baseline"]).await?;
    lab.patch("Namespace", NAMESPACE, enforce("privileged")).await?;
    group.runs(OLD).await.map(drop)
}

#[tokio::test]
async fn nodes_are_refused_rewritten_or_fought_over() -> Result<()> {
    let cluster = Cluster::on(Lab::builder().without_manager().start().await?, no_default_driver()).await?;
    // First, because it counts requests, and the Events of a large rollout are sent after its end.
    a_fight_is_slowed_and_reported(&cluster).await?;
    refused_cordons_are_tried_one_at_a_time(&cluster).await?;
    a_rewritten_state_label_keeps_its_slot(&cluster).await?;
    a_hanging_eviction_webhook_holds_up_no_other_driver(&cluster).await?;
    a_refused_status_is_told_in_an_event(&cluster).await
}

async fn refused_cordons_are_tried_one_at_a_time(lab: &Lab) -> Result<()> {
    // The requests that are counted are to be those for cordons.
    let spec = merged(all_at_once(), json!({"upgradePolicy": {"prePull": false}}));
    let group = Group::new(lab, "many", 30, spec).await?;
    let cordons = Requests::new(&["UPDATE"], &["nodes"]).when("has(object.spec.unschedulable)");
    let policy = lab.refuse(cordons, "no cordons").await?;
    let before = requests_so_far(lab)?;
    group.upgrade().await?;
    group.blocked(0, "WriteFailed", "no cordons").await?;
    stays_below(lab, 150, before, Duration::from_secs(20)).await?;
    lab.lift(policy).await?;
    group.runs(NEW).await.map(drop)
}

async fn a_fight_is_slowed_and_reported(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "fought", 1, json!({})).await?;
    let undo = |node: &Value| {
        let metadata = &node["metadata"];
        let has_ours =
            metadata["name"] == "fought-0" && metadata["annotations"][keys::UPGRADE_ENABLED].is_string();
        has_ours.then(|| json!({"metadata": {"annotations": {keys::UPGRADE_ENABLED: null}}}))
    };
    let before = requests_so_far(lab)?;
    let rival = lab.add_rival("Node", undo).await?;
    group.blocked(0, "WriteUndone", "keeps undoing").await?;
    stays_below(lab, 30, before, QUIET * 2).await?;
    drop(rival);
    group.ready().await.map(drop)
}

async fn a_rewritten_state_label_keeps_its_slot(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "garbled", 3, json!({})).await?;
    let monitor = lab.monitor().await?;
    let cordoned = format!("{} && has(object.spec.unschedulable)", named("garbled"));
    let garble = Webhook::mutating(Requests::new(&["UPDATE"], &["nodes"]).when(&cordoned), |review| {
        Answer::Rewrite(merged(
            review.object.clone(),
            json!({"metadata": {"labels": {keys::UPGRADE_STATE: "odd"}}}),
        ))
    });
    let webhook = lab.add_webhook(garble).await?;
    group.upgrade().await?;
    group.blocked(0, "UnknownState", "a webhook or a person has changed").await?;
    warning(lab, "Node", "a mutating webhook sets label").await?;
    lab.lift(webhook).await?;
    lab.label_node(&group.nodes[0], json!({keys::UPGRADE_STATE: null})).await?;
    group.runs(NEW).await?;
    verify!(monitor.sync().await?.peak_cordoned == 1)
}

async fn a_hanging_eviction_webhook_holds_up_no_other_driver(lab: &Lab) -> Result<()> {
    let slow = Group::new(lab, "slow", 1, json!({})).await?;
    let other = Group::new(lab, "other", 3, all_at_once()).await?;
    lab.run_jobs_on(&other.nodes).await?;
    for job in 0..40 {
        lab.run_job(GpuJob::on(&slow.nodes[0]).named(&format!("stuck-{job}"))).await?;
    }
    let evictions = Requests::new(&["CREATE"], &["pods/eviction"]).when(&named("stuck"));
    let hang = Webhook::validating(evictions, |_| Answer::Hang).timeout_seconds(19);
    let webhook = lab.add_webhook(hang).await?;
    slow.upgrade().await?;
    slow.in_state(0, "pod-deletion-required").await?;
    other.upgrade().await?;
    other.runs(NEW).await?;
    let requests = lab.operator_requests()?;
    let evictions =
        |pod| requests.iter().filter(move |it| it.subresource == "eviction" && it.name.starts_with(pod));
    let first_of_other = evictions("job-other").map(|request| request.time).min();
    let first_timeout = evictions("stuck").filter_map(|request| request.ended).min();
    ensure!(
        first_of_other.is_some_and(|sent| first_timeout.is_none_or(|ended| sent < ended)),
        "it had to wait"
    );
    lab.lift(webhook).await
}

async fn a_refused_status_is_told_in_an_event(cluster: &Cluster) -> Result<()> {
    let status = Requests::new(&["UPDATE"], &["nvidiadrivers/status"]).when("object.metadata.name == 'mute'");
    cluster.refuse(status, "status is frozen").await?;
    Group::create(cluster, "mute", 1, json!({})).await?;
    warning(cluster, "NVIDIADriver", "status is frozen").await?;
    verify!(cluster.operator.log().contains("status is frozen"))
}
