//! Keeping NVIDIA's operator from replacing the drivers that it takes back.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use gpu_driver_api::{UpgradeState, keys};
use gpu_driver_placement::REVISION_LABEL;
use kube::Client;
use kube::api::ListParams;
use serde_json::{Value, json};

use super::lease;
use super::waiting::wait;
use crate::Error;
use crate::fetch::{Collection, items, name_of, text};
use crate::migrate::installation::Installation;
use crate::migrate::obstacles;
use crate::output::{count, some_of};

const AT_ONCE: usize = 16;
/// How long NVIDIA's operator is given to act on what it had read before the pods were marked.
const SETTLING: Duration = Duration::from_secs(3);

async fn names(client: &Client, nodes: &Collection, labels: &str) -> Result<Vec<String>, Error> {
    let name_only = |it: Value| Some(it["metadata"]["name"].clone());
    let all = nodes.list_trimmed(client, ListParams::default().labels(labels), name_only).await;
    Ok(all.map_err(Error::during("list nodes"))?.iter().map(|name| text(name).into()).collect())
}

async fn patch_all(
    client: &Client,
    collection: &Collection,
    names: &[String],
    patch: &Value,
) -> Result<(), Error> {
    let patches = stream::iter(names).map(|name| collection.patch(client, name, patch));
    patches.buffer_unordered(AT_ONCE).try_collect().await
}

pub(super) async fn hold(client: &Client, found: &Installation) -> Result<String, Error> {
    let obstacles = obstacles::find(client, &found.namespace).await?;
    if !obstacles.is_empty() {
        return Err(Error::NotApplicable(obstacles.join(". And ")));
    }
    let nodes = Collection::v1("", "nodes", None);
    let unheld = names(client, &nodes, &format!("{},{}!=true", keys::POOL, keys::UPGRADE_SKIP)).await?;
    let patch =
        json!({"metadata": {"labels": {keys::UPGRADE_SKIP: "true", keys::HELD_FOR_WAY_BACK: "true"}}});
    patch_all(client, &nodes, &unheld, &patch).await?;
    Ok(format!("{} labelled {}", count(unheld.len(), "node"), keys::UPGRADE_SKIP))
}

pub(super) async fn end_hold(client: &Client) -> Result<(), Error> {
    let nodes = Collection::v1("", "nodes", None);
    let patch = json!({"metadata": {"labels": {keys::UPGRADE_SKIP: null, keys::HELD_FOR_WAY_BACK: null}}});
    patch_all(client, &nodes, &names(client, &nodes, keys::HELD_FOR_WAY_BACK).await?, &patch).await
}

pub(super) async fn release(client: &Client, found: &Installation) -> Result<String, Error> {
    let namespace = &found.namespace;
    lease::expect_leader(client, namespace, found.theirs.as_ref()).await?;
    let nodes = Collection::v1("", "nodes", None);
    let held = names(client, &nodes, keys::HELD_FOR_WAY_BACK).await?;
    let ours = names(client, &nodes, keys::POOL).await?;

    // Until its pod is marked, that operator queues a node again. It never takes one off the queue.
    let queued = format!("{}={}", keys::UPGRADE_STATE, UpgradeState::Required.as_str());
    let is_taken_back = |node: &String| held.contains(node) || ours.contains(node);
    let outdated = std::sync::OnceLock::new();
    wait(async || {
        let Some(other_image) = mark_pods(client, namespace, &is_taken_back).await? else {
            return Ok(Some("the DaemonSet controller has not caught up".into()));
        };
        tokio::time::sleep(SETTLING).await;
        let mut wrongly = names(client, &nodes, &queued).await?;
        wrongly.retain(|node| is_taken_back(node) && !other_image.contains(node));
        let done = json!({"metadata": {
            "labels": {keys::UPGRADE_STATE: UpgradeState::Done.as_str()}, "annotations": {keys::REFERENCE_CORDON: null},
        }});
        patch_all(client, &nodes, &wrongly, &done).await?;
        if wrongly.is_empty() {
            outdated.get_or_init(|| other_image);
        }
        Ok((!wrongly.is_empty()).then(|| format!("NVIDIA's operator still queues {}", some_of(&wrongly))))
    })
    .await?;

    // Only now, since after an interruption the pool label alone shows a node that its user has skipped.
    let mut cleanup = gpu_driver_setup::Cleanup::default();
    (cleanup.namespace, cleanup.keep_shared_labels) = (namespace.clone(), true);
    if let Some(ours) = &found.ours {
        let spec = &ours["spec"]["template"]["spec"];
        let secrets = spec["imagePullSecrets"].as_array().into_iter().flatten();
        cleanup.image = text(&spec["containers"][0]["image"]).into();
        cleanup.pull_secrets = secrets.map(|secret| text(&secret["name"]).into()).collect();
    }
    gpu_driver_setup::cleanup(client, &cleanup).await.map_err(Error::Cleanup)?;
    end_hold(client).await?;
    Ok(match outdated.get().filter(|nodes| !nodes.is_empty()) {
        None => "the running drivers count as current".into(),
        Some(nodes) => format!(
            "NVIDIA's operator will empty and upgrade the nodes that run another image: {}",
            some_of(nodes)
        ),
    })
}

/// Gives each driver pod the revision of its DaemonSet, if it runs that one's image. Returns the nodes of the others,
/// or `None` while a DaemonSet's revision is not known yet.
async fn mark_pods(
    client: &Client,
    namespace: &str,
    is_wanted: &impl Fn(&String) -> bool,
) -> Result<Option<Vec<String>>, Error> {
    let list = async |group, plural| {
        let all =
            Collection::v1(group, plural, Some(namespace)).list::<Value>(client, ListParams::default()).await;
        all.map_err(Error::during(format!("list {plural}")))
    };
    let (daemon_sets, revisions) =
        (list("apps", "daemonsets").await?, list("apps", "controllerrevisions").await?);
    let is_of = |object: &Value, set: &Value| {
        items(&object["metadata"]["ownerReferences"])
            .iter()
            .any(|owner| owner["uid"] == set["metadata"]["uid"])
    };
    let image = |pod: &Value| pod["spec"]["containers"][0]["image"].clone();
    let pods = Collection::v1("", "pods", Some(namespace));
    let drivers =
        format!("{} in ({},{})", keys::COMPONENT, keys::DRIVER_COMPONENT, keys::HOST_MANAGER_COMPONENT);
    let all: Vec<Value> = pods
        .list(client, ListParams::default().labels(&drivers))
        .await
        .map_err(Error::during("list pods"))?;

    let (mut others, mut to_mark) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for pod in &all {
        let node = text(&pod["spec"]["nodeName"]).to_owned();
        let Some(set) = daemon_sets.iter().find(|set| is_of(pod, set)).filter(|_| is_wanted(&node)) else {
            continue;
        };
        let latest = revisions.iter().filter(|it| is_of(it, set)).max_by_key(|it| it["revision"].as_i64());
        let Some(latest) =
            latest.filter(|_| set["status"]["observedGeneration"] == set["metadata"]["generation"])
        else {
            return Ok(None);
        };
        let hash = text(&latest["metadata"]["labels"][REVISION_LABEL]);
        if !is_same_image(text(&image(pod)), text(&image(&set["spec"]["template"]))) {
            others.push(node);
        } else if pod["metadata"]["labels"][REVISION_LABEL] != hash {
            to_mark.entry(hash).or_default().push(name_of(pod).to_owned());
        }
    }
    for (hash, names) in to_mark {
        // Without our fingerprints, a later takeover judges the pod by that revision too.
        let labels = json!({REVISION_LABEL: hash, keys::SETTINGS_FINGERPRINT: null});
        let patch =
            json!({"metadata": {"labels": labels, "annotations": {keys::WORKLOAD_FINGERPRINT: null}}});
        patch_all(client, &pods, &names, &patch).await?;
    }
    Ok(Some(others))
}

/// A webhook may have sent the pod to a mirror, or pinned its tag to a digest.
fn is_same_image(pod: &str, template: &str) -> bool {
    let file_name = |image| str::rsplit(image, '/').next().unwrap_or_default();
    let (pod, template) = (file_name(pod), file_name(template));
    pod == template || pod.split('@').next() == Some(template)
}
