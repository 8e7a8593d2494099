//! Deleting the operator that has stopped. Its release is forgotten, since uninstalling it would take the resources along.

use kube::Client;
use kube::api::ListParams;
use serde_json::{Value, json};

use super::{drivers, lease};
use crate::Error;
use crate::fetch::{Collection, name_of};
use crate::migrate::installation::Installation;
use crate::migrate::release::{KEEP, NVIDIA, OURS, Release, SAVED_RELEASE, release_of};

const RBAC: &str = "rbac.authorization.k8s.io";
/// The kinds that both charts make for their operator, under its name, and whether each has a namespace.
const OF_EITHER: [(&str, &str, bool); 6] = [
    ("", "serviceaccounts", true),
    (RBAC, "roles", true),
    (RBAC, "rolebindings", true),
    (RBAC, "clusterroles", false),
    (RBAC, "clusterrolebindings", false),
    ("apps", "deployments", true),
];
/// The ResourceQuota stays, since on GKE any operator's pods need it.
const OF_OURS: [(&str, &str, bool); 7] = [
    ("", "services", true),
    ("", "configmaps", true),
    ("batch", "jobs", true),
    ("policy", "poddisruptionbudgets", true),
    ("monitoring.coreos.com", "servicemonitors", true),
    ("monitoring.coreos.com", "prometheusrules", true),
    ("security.openshift.io", "securitycontextconstraints", false),
];
/// The conditions that NVIDIA's operator would leave as they are for ever.
const OUR_CONDITIONS: [&str; 5] =
    ["Progressing", "ComponentsManaged", "FieldsKept", "Reconciling", "Stalled"];

pub(super) async fn remove_nvidias(client: &Client, found: &Installation) -> Result<String, Error> {
    lease::expect_leader(client, &found.namespace, found.ours.as_ref()).await?;
    expect_releases(found)?;
    if found.has_resources_to_adopt() {
        return Err(Error::NotApplicable(
            "our release does not have the resources yet; make the script again".into(),
        ));
    }
    if let Some(release) = found.their_release() {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": SAVED_RELEASE}, "data": release.data});
        Collection::v1("", "secrets", Some(&found.namespace)).apply(client, &secret).await?;
    }
    delete_named(client, found, &OF_EITHER, &[found.theirs.as_ref().map_or(NVIDIA, name_of)]).await?;
    // What a way back that was given up has left.
    drivers::end_hold(client).await?;
    // The record of a user's own chart must stay for its other contents. An upgrade that drops a resource must leave it.
    let is_wrapper = |name: &str| found.releases.iter().any(|it| it.name == name && it.is_wrapper());
    for (kind, resource) in found.resources.iter().filter(|(_, it)| release_of(it).is_some_and(is_wrapper)) {
        let keep = json!({"metadata": {"annotations": {KEEP.0: KEEP.1}}});
        Collection::of(&kind.api(), None).patch(client, name_of(resource), &keep).await?;
    }
    for release in found.releases.iter().filter(|it| it.is_theirs && !it.is_wrapper()) {
        forget(client, release).await?;
    }
    Ok("NVIDIA's operator is gone".into())
}

pub(super) async fn remove_ours(client: &Client, found: &Installation) -> Result<String, Error> {
    lease::expect_leader(client, &found.namespace, found.theirs.as_ref()).await?;
    expect_releases(found)?;
    for (kind, resource) in &found.resources {
        lease::remove_conditions(client, *kind, name_of(resource), |it| OUR_CONDITIONS.contains(&it)).await?;
    }
    let names =
        ["", "-dashboard", "-prometheus", "-apply-crds", "-cleanup"].map(|suffix| format!("{OURS}{suffix}"));
    delete_named(client, found, &[&OF_OURS[..], &OF_EITHER].concat(), &names.each_ref().map(String::as_str))
        .await?;
    if let Some(release) = found.our_release() {
        forget(client, release).await?;
    }
    Collection::v1("", "secrets", Some(&found.namespace)).delete(client, SAVED_RELEASE).await?;
    Ok("this operator is gone".into())
}

fn expect_releases(found: &Installation) -> Result<(), Error> {
    found
        .hidden_releases
        .as_ref()
        .map_or(Ok(()), |cause| Err(Error::NotApplicable(format!("cannot read Helm's releases: {cause}"))))
}

async fn delete_named(
    client: &Client,
    found: &Installation,
    kinds: &[(&str, &str, bool)],
    names: &[&str],
) -> Result<(), Error> {
    for (group, plural, has_namespace) in kinds {
        let collection = Collection::v1(group, plural, has_namespace.then_some(&found.namespace));
        for name in names {
            collection.delete(client, name).await?;
        }
    }
    Ok(())
}

/// The latest revision goes last, so that an interruption leaves a release that is found again.
async fn forget(client: &Client, release: &Release) -> Result<(), Error> {
    let secrets = Collection::v1("", "secrets", Some(&release.namespace));
    let selection = ListParams::default().labels(&format!("owner=helm,name={}", release.name));
    let mut records: Vec<Value> =
        secrets.list(client, selection).await.map_err(Error::during("list secrets"))?;
    records.sort_by_key(|it| it["metadata"]["labels"]["status"] != "superseded");
    for record in &records {
        secrets.delete(client, name_of(record)).await?;
    }
    Ok(())
}
