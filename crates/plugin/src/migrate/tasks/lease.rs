//! Passing the lease from one operator to the other. Whatever an earlier process left in the cluster proves nothing.

use gpu_driver_api::{Reason, keys};
use gpu_driver_decide::ResourceKind;
use gpu_driver_render::Record;
use kube::Client;
use kube::api::ListParams;
use serde_json::{Value, json};

use super::waiting::wait;
use crate::fetch::{Collection, items, name_of, text};
use crate::migrate::installation::Installation;
use crate::migrate::{cordons, obstacles, scraping};
use crate::operator::has_flag;
use crate::{Error, OperatorState, OperatorStatus, Snapshot};

/// Only our operator writes it.
const PROOF: &str = "FieldsKept";

pub(super) async fn take_over(
    client: &Client,
    found: &Installation,
    lifts_cordons: bool,
) -> Result<String, Error> {
    let ours = found.ours.as_ref().filter(|it| !has_flag(it, "observe"));
    let ours =
        ours.ok_or_else(|| Error::NotApplicable("this operator is not installed, or only observes".into()))?;
    // NVIDIA's operator ends at once, and its lease lasts 15 seconds more.
    let meanwhile = async {
        if let Some(theirs) = found.theirs.as_ref().filter(|_| lifts_cordons) {
            let has_pod = async || Ok(!pods_of(client, &found.namespace, theirs).await?.is_empty());
            wait(async || {
                has_pod().await.map(|has: bool| has.then(|| "NVIDIA's operator has not stopped".into()))
            })
            .await?;
            cordons::hand_over(client).await?;
        }
        Ok(())
    };
    pass_lease(client, &found.namespace, found.theirs.as_ref(), ours, meanwhile).await?;
    scraping::point_to_ours(client, &found.namespace).await?;

    for (kind, resource) in &found.resources {
        let (resources, name) = (Collection::of(&kind.api(), None), name_of(resource));
        remove_conditions(client, *kind, name, |condition| condition == PROOF).await?;
        let read = async || Ok(resources.find(client, name).await?.unwrap_or_default());
        let title = format!("{} {name}", kind.api().kind);
        wait(async || {
            let live = read().await?;
            let is_written = live.is_null() || current_conditions(&live).any(|it| it["type"] == PROOF);
            Ok((!is_written).then(|| format!("the operator has not written the status of {title}")))
        })
        .await?;
        let live = read().await?;
        if let Some(refusal) =
            current_conditions(&live).find(|it| it["reason"] == Reason::ReconcileFailed.as_str())
        {
            let problem = text(&refusal["message"]);
            return Err(Error::NotApplicable(format!(
                "{title} cannot be used: {problem}; edit it, and run the script again"
            )));
        }
    }
    Ok("this operator is at work".into())
}

pub(super) async fn hand_back(client: &Client, found: &Installation) -> Result<String, Error> {
    let theirs = found
        .theirs
        .as_ref()
        .ok_or_else(|| Error::NotApplicable("NVIDIA's operator is not installed".into()))?;
    pass_lease(client, &found.namespace, found.ours.as_ref(), theirs, async { Ok(()) }).await?;
    scraping::point_back(client, &found.namespace).await?;

    // They would refuse what the pods of NVIDIA's operator write.
    let managed = ListParams::default().labels(keys::MANAGED.0);
    for plural in ["validatingadmissionpolicybindings", "validatingadmissionpolicies"] {
        Collection::v1("admissionregistration.k8s.io", plural, None)
            .delete_all(client, managed.clone())
            .await?;
    }
    let daemon_sets = Collection::v1("apps", "daemonsets", Some(&found.namespace));
    let snapshot = Snapshot::load(client, Some(&found.namespace)).await?;
    for (name, set) in &snapshot.objects().sets {
        if obstacles::is_unknown_to_nvidia(snapshot.objects(), &set.0) {
            daemon_sets.delete(client, name).await?;
        }
    }
    wait(async || {
        let all = daemon_sets
            .list(client, ListParams::default())
            .await
            .map_err(Error::during("list daemonsets"))?;
        let is_ours = |set: &&k8s_openapi::api::apps::v1::DaemonSet| {
            Record::read(set).is_some()
                && set.status.as_ref().is_some_and(|it| it.current_number_scheduled > 0)
        };
        let name = all.iter().find(is_ours).and_then(|set| set.metadata.name.as_ref());
        Ok(name.map(|name| format!("NVIDIA's operator has not rewritten DaemonSet {name}; its log says why")))
    })
    .await?;
    Ok("NVIDIA's operator is at work".into())
}

/// The next operator must be ready first. If it does not take the lease, the former one is started again.
async fn pass_lease(
    client: &Client,
    namespace: &str,
    former: Option<&Value>,
    next: &Value,
    meanwhile: impl Future<Output = Result<(), Error>>,
) -> Result<(), Error> {
    let deployments = Collection::v1("apps", "deployments", Some(namespace));
    let scale = async |deployment: Option<&Value>, replicas: u64| match deployment {
        Some(it) => deployments.scale(client, name_of(it), replicas).await,
        None => Ok(()),
    };
    if next["spec"]["replicas"] == 0 {
        scale(Some(next), 1).await?;
    }
    wait(async || {
        let is_ready = deployments
            .find(client, name_of(next))
            .await?
            .is_some_and(|it| it["status"]["readyReplicas"].as_u64() > Some(0));
        Ok((!is_ready).then(|| format!("Deployment {} has no ready pod", name_of(next))))
    })
    .await?;
    scale(former, 0).await?;
    meanwhile.await?;
    let outcome = wait(async || why_not_leading(client, namespace, next).await).await;
    if matches!(outcome, Err(Error::NotApplicable(_))) {
        scale(former, former.and_then(|it| it["spec"]["replicas"].as_u64()).unwrap_or(1).max(1)).await?;
    }
    outcome
}

/// `None` if a pod that the Deployment has now holds the lease.
pub(super) async fn why_not_leading(
    client: &Client,
    namespace: &str,
    deployment: &Value,
) -> Result<Option<String>, Error> {
    let status = OperatorStatus::look_up(client, namespace).await;
    let pods = pods_of(client, namespace, deployment).await?;
    let holder = status.holder.as_deref().filter(|_| status.state != OperatorState::Absent);
    let holds = |pod: &Value| {
        pod["metadata"]["deletionTimestamp"].is_null()
            && holder.is_some_and(|it| it.starts_with(name_of(pod)))
    };
    Ok((!pods.iter().any(holds))
        .then(|| format!("no pod of Deployment {} is at work: {}", name_of(deployment), status.message)))
}

async fn pods_of(client: &Client, namespace: &str, deployment: &Value) -> Result<Vec<Value>, Error> {
    let labels = deployment["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
    let selector: Vec<_> = labels.map(|(key, value)| format!("{key}={}", text(value))).collect();
    let selection = ListParams::default().labels(&selector.join(",")).fields("status.phase=Running");
    Collection::v1("", "pods", Some(namespace))
        .list(client, selection)
        .await
        .map_err(Error::during("list pods"))
}

/// Fails unless this operator is at work.
pub(super) async fn expect_leader(
    client: &Client,
    namespace: &str,
    deployment: Option<&Value>,
) -> Result<(), Error> {
    let deployment = deployment
        .ok_or_else(|| Error::NotApplicable("the operator that is to stay is not installed".into()))?;
    why_not_leading(client, namespace, deployment)
        .await?
        .map_or(Ok(()), |problem| Err(Error::NotApplicable(problem)))
}

fn current_conditions(resource: &Value) -> impl Iterator<Item = &Value> {
    let all = items(&resource["status"]["conditions"]).iter();
    all.filter(|it| it["observedGeneration"] == resource["metadata"]["generation"])
}

pub(super) async fn remove_conditions(
    client: &Client,
    kind: ResourceKind,
    name: &str,
    goes: impl Fn(&str) -> bool,
) -> Result<(), Error> {
    let resources = Collection::of(&kind.api(), None);
    let without = |live: &Value| {
        let all = items(&live["status"]["conditions"]);
        let kept: Vec<_> = all.iter().filter(|it| !goes(text(&it["type"]))).collect();
        (kept.len() < all.len()).then(|| json!({"status": {"conditions": kept}}))
    };
    resources.edit(client, name, Some("status"), without).await
}
