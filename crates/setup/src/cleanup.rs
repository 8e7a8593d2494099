//! Uninstalling: taking everything of ours off the cluster without disturbing a pod.

use futures::{StreamExt, stream};
use gpu_driver_api::keys;
use gpu_driver_decide::{Object, ResourceKind, WatchedDaemonSet, unlabel_beside};
use gpu_driver_model::{DaemonSetOutline, Named, Node, NodePatch, Pod, Scheduling};
use gpu_driver_node::{NodeEditor, RequestError, send, watch};
use gpu_driver_placement::is_observed;
use gpu_driver_render::{Record, disown};
use gpu_driver_watch::api_resource;
use kube::Client;
use kube::api::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::removal::NODES_AT_ONCE;
use crate::waiting::{PATIENCE, absent_is_fine, wait_until};
use crate::{Cleanup, Error, build_caches, claim_holders, crds, gpu_pods};

/// Removes the operator's finalizers, anchors, labels, annotations, cordons and build caches. Driver pods keep running
/// for as long as their resources exist. It can be run again after any failure.
pub async fn cleanup(client: &Client, options: &Cleanup) -> Result<(), Error> {
    gpu_pods::protect(client, options).await?;
    let dra_nodes = if options.keep_shared_labels {
        Vec::new()
    } else {
        claim_holders::nodes_of_idle_plugin(client, &options.namespace).await?
    };
    if let Some(name) = &options.stop_deployment {
        stop(client, &options.namespace, name).await?;
    }
    // Finalizers go first: if a later step fails, the resources can still be deleted.
    for kind in ResourceKind::ALL {
        retry(|| remove_finalizers(client, *kind))
            .await
            .map_err(Error::while_trying_to(format!("remove the finalizers of {}", kind.api().plural)))?;
    }
    remove_anchors(client)
        .await
        .map_err(Error::while_trying_to("remove the anchors of the driver resources"))?;
    let nodes = wait_until(
        "the nodes are listed",
        watch::<Node>(client, &api_resource("", "v1", "nodes"), None, "", ""),
        |_| true,
    )
    .await?;
    // A cache that stays costs only disk, and must not leave nodes cordoned.
    let unpurged = build_caches::purge(client, options, &nodes).await;
    let unpinned = pin_daemon_sets(client, &options.namespace, &nodes).await?;
    let sick: Vec<_> = nodes.iter().filter(|node| node.sickness.is_some()).collect();
    // A DaemonSet of NVIDIA's operator that was never taken over selects on the same label keys. Its nodes
    // keep their labels, or they would lose their driver pods. One that it has taken back needs only the shared ones.
    let is_taken_back = |node: &Node| options.keep_shared_labels && node.labels.contains(keys::POOL);
    let is_nvidias = |node: &Node| unpinned.iter().any(|set| set.selects(&node.name, &node.labels));
    let nodes = nodes.iter().filter(|node| is_taken_back(node) || !is_nvidias(node));

    let all_daemon_sets =
        watch::<DaemonSetOutline>(client, &api_resource("apps", "v1", "daemonsets"), None, "", "");
    let daemon_sets =
        wait_until("the DaemonSets of all namespaces are listed", all_daemon_sets, |_| true).await?;
    let unlabel = |node: &Node| {
        let mut patch = unlabel_beside(node, options.keep_shared_labels, &daemon_sets, &options.namespace);
        if unpurged.contains(&node.name) {
            // So that another run finds it.
            patch.annotate(node, keys::BUILD_CACHE, node.annotations.get(keys::BUILD_CACHE));
        }
        patch
    };
    let marked: Vec<_> = nodes.filter(|node| !unlabel(node).is_empty()).collect();
    if !dra_nodes.is_empty() {
        let keep_plugin = |node: &Node| {
            let mut patch = unlabel(node);
            patch.label(node, keys::deploy::DRA_DRIVER, node.labels.get(keys::deploy::DRA_DRIVER));
            patch
        };
        patch_nodes(client, &marked, keep_plugin).await?;
        // Nodes that keep their labels keep their components.
        let emptied: Vec<_> =
            dra_nodes.into_iter().filter(|name| marked.iter().any(|it| it.name == *name)).collect();
        claim_holders::wait_for_components(client, &options.namespace, &emptied).await?;
    }
    patch_nodes(client, &marked, unlabel).await?;
    patch_nodes(client, &sick, |_| NodePatch::of_sickness(None)).await?;
    tracing::info!("cleaned up {} nodes", marked.len());

    for kind in ResourceKind::ALL.iter().filter(|_| options.delete_crds) {
        let deleted =
            send::<IgnoredAny>(client, crds::collection().delete(kind.crd_name(), &DeleteParams::default()))
                .await;
        deleted
            .or_else(absent_is_fine)
            .map_err(Error::while_trying_to(format!("delete CRD {}", kind.crd_name())))?;
    }
    Ok(())
}

/// Goes on past a node that fails, and then gives the first error.
async fn patch_nodes(
    client: &Client,
    nodes: &[&Node],
    patch: impl Fn(&Node) -> NodePatch,
) -> Result<(), Error> {
    let clean = async |node: &&Node| {
        let edit = async {
            NodeEditor::open(client, &node.name, PATIENCE)
                .await?
                .edit(|node, changes| *changes = patch(node))
                .await
        };
        edit.await
            .or_else(absent_is_fine)
            .map_err(Error::while_trying_to(format!("clean up node {}", node.name)))
    };
    let results: Vec<_> = stream::iter(nodes).map(clean).buffer_unordered(NODES_AT_ONCE).collect().await;
    results.into_iter().try_for_each(|result| result.map(drop))
}

/// Repeats a read and its write while they conflict with someone else's.
async fn retry<F: Future<Output = Result<(), RequestError>>>(
    attempt: impl Fn() -> F,
) -> Result<(), RequestError> {
    for _ in 0..10 {
        match attempt().await {
            Err(error) if error.code() == Some(409) => {}
            result => return result.or_else(absent_is_fine),
        }
    }
    attempt().await
}

async fn stop(client: &Client, namespace: &str, name: &str) -> Result<(), Error> {
    let deployments = Request::new(format!("/apis/apps/v1/namespaces/{namespace}/deployments"));
    let request = deployments.patch_subresource(
        "scale",
        name,
        &PatchParams::default(),
        &Patch::Merge(json!({"spec": {"replicas": 0}})),
    );
    let scale: Value = send(client, request)
        .await
        .or_else(absent_is_fine)
        .map_err(Error::while_trying_to(format!("scale Deployment {name} to zero")))?;
    if let Some(selector) = scale["status"]["selector"].as_str().filter(|selector| !selector.is_empty()) {
        let pods = watch::<Pod>(
            client,
            &api_resource("", "v1", "pods"),
            Some(namespace),
            selector,
            "status.phase!=Failed,status.phase!=Succeeded",
        );
        wait_until("the operator's pods are gone", pods, <[Pod]>::is_empty).await?;
    }
    Ok(())
}

async fn remove_finalizers(client: &Client, kind: ResourceKind) -> Result<(), RequestError> {
    let list: Value = send(client, kind.requests().list(&ListParams::default())).await?;
    for object in list["items"].as_array().into_iter().flatten().cloned().map(Object::from) {
        let finalizers: Vec<String> =
            serde_json::from_value(object.json()["metadata"]["finalizers"].clone()).unwrap_or_default();
        let is_ours = |name: &str| [keys::FINALIZER, keys::REFERENCE_FINALIZER].contains(&name);
        let others: Vec<_> = finalizers.iter().filter(|name| !is_ours(name)).cloned().collect();
        if others != finalizers {
            let patch =
                json!({"metadata": {"resourceVersion": object.resource_version(), "finalizers": others}});
            send::<IgnoredAny>(
                client,
                kind.requests().patch(object.key().1, &PatchParams::default(), &Patch::Merge(patch)),
            )
            .await
            .or_else(absent_is_fine)?;
        }
    }
    Ok(())
}

/// Leaves each resource the only owner of its objects, so that they go when it does.
async fn remove_anchors(client: &Client) -> Result<(), RequestError> {
    let roles = Request::new("/apis/rbac.authorization.k8s.io/v1/clusterroles");
    let list: Value = send(client, roles.list(&ListParams::default().labels(keys::MANAGED.0))).await?;
    let all = || list["items"].as_array().into_iter().flatten().map(|role| &role["metadata"]);
    let with = |label: &'static str| all().filter(move |role| role["labels"][label].is_string());
    // Witnesses go last: one without an owner is the only sign of a deletion with `--cascade=orphan`.
    for role in with(keys::ANCHOR).chain(with(keys::WITNESS)) {
        let leaves_orphans = with(keys::WITNESS).any(|witness| {
            witness["labels"][keys::WITNESS] == role["labels"][keys::ANCHOR]
                && witness["ownerReferences"].is_null()
        });
        let how = if leaves_orphans { DeleteParams::orphan() } else { DeleteParams::default() };
        let request = roles.delete(role["name"].as_str().unwrap_or_default(), &how);
        send::<IgnoredAny>(client, request).await.or_else(absent_is_fine)?;
    }
    Ok(())
}

/// Ties each DaemonSet to the nodes that it has now, so that taking the labels away removes no pod.
/// Returns the placement of the driver DaemonSets that were never taken over, and so are left alone.
async fn pin_daemon_sets(client: &Client, namespace: &str, nodes: &[Node]) -> Result<Vec<Scheduling>, Error> {
    let daemon_sets = &Request::new(format!("/apis/apps/v1/namespaces/{namespace}/daemonsets"));
    let sets = || {
        watch::<WatchedDaemonSet>(client, &api_resource("apps", "v1", "daemonsets"), Some(namespace), "", "")
    };
    let is_ours = |set: &&WatchedDaemonSet| set.runs_driver() && Record::read(&set.0).is_some();
    for set in wait_until("the DaemonSets are listed", sets(), |_| true).await?.iter().filter(is_ours) {
        let name = set.key().1;
        let pin = || async {
            let set: WatchedDaemonSet = send(client, daemon_sets.get(name, &GetParams::default())).await?;
            let scheduling = set.scheduling();
            let served = nodes.iter().filter(|node| scheduling.selects(&node.name, &node.labels));
            let hosts: Vec<_> = served.filter_map(|node| node.labels.get(keys::HOSTNAME)).collect();
            // In mid-trial it is left with the proven template.
            let pinned = disown(&gpu_driver_render::trial::as_stored(&set.0), &hosts);
            let body = serde_json::to_vec(&pinned).map_err(kube::core::request::Error::SerializeBody);
            let request = body.and_then(|body| daemon_sets.replace(name, &PostParams::default(), body));
            send::<IgnoredAny>(client, request).await.map(drop)
        };
        retry(pin).await.map_err(Error::while_trying_to(format!("pin DaemonSet {name} to its nodes")))?;
    }
    let observed = |all: &[WatchedDaemonSet]| all.iter().filter(is_ours).all(|set| is_observed(&set.0));
    let all = wait_until("the DaemonSet controller has seen the pinned DaemonSets", sets(), observed).await?;
    Ok(all
        .iter()
        .filter(|set| set.runs_driver() && !is_ours(set))
        .map(WatchedDaemonSet::scheduling)
        .collect())
}
