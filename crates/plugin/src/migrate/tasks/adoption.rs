//! Giving live objects to a Helm release, so that it can change any of their fields from then on.

use std::collections::BTreeSet;

use gpu_driver_decide::ResourceKind;
use jiff::Timestamp;
use kube::Client;
use kube::core::{GroupVersion, GroupVersionKind};
use kube::discovery::{Scope, pinned_kind};
use serde_json::{Value, json};

use super::lease;
use crate::fetch::{Collection, items, name_of, text};
use crate::json::{merge, remove};
use crate::migrate::installation::Installation;
use crate::migrate::release::{
    DISCOVERY, KEEP, OURS, RELEASE_NAME, RELEASE_NAMESPACE, is_from_chart, release_of,
};
use crate::migrate::values::resources::CHART_LABELS;
use crate::output::{count, some_of};
use crate::{ComponentEffect, Effect, Error, Manifest, PlanOptions, Snapshot};

/// What NVIDIA's chart writes into the resources and ours does not. Left there, it would overrule our values.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Leftover {
    ValidatorImage,
    ChartLabels,
    ManagerImage,
}

/// An object of the release that exists already.
struct Existing<'a> {
    collection: Collection,
    live: Value,
    rendered: &'a Value,
}

pub(super) async fn adopt(
    client: &Client,
    found: &Installation,
    release: &str,
    manifest: &Manifest,
) -> Result<String, Error> {
    let operator = manifest.objects().iter().find(|it| it["kind"] == "Deployment" && is_from_chart(it, OURS));
    if manifest.objects().is_empty() {
        return Err(Error::NotFound("Helm has printed no objects; see its error above".into()));
    }
    let existing = find_existing(client, found, release, manifest).await?;
    let removed = match operator {
        Some(_) => {
            lease::expect_leader(client, &found.namespace, found.ours.as_ref()).await?;
            harmless_removals(client, found, &existing).await?
        }
        None => Vec::new(),
    };
    for object in &existing {
        object.give_to(client, found, release, &removed).await?;
    }
    let mut message = format!("release {release} has {}", count(existing.len(), "existing object"));
    if operator.is_some() && !removed.contains(&Leftover::ManagerImage) {
        message +=
            "; the resources go on naming NVIDIA's driver manager, since removing it would restart drivers";
    }
    Ok(message)
}

async fn find_existing<'a>(
    client: &Client,
    found: &Installation,
    release: &str,
    manifest: &'a Manifest,
) -> Result<Vec<Existing<'a>>, Error> {
    let mut existing = Vec::new();
    for rendered in manifest.objects() {
        let title = title(rendered);
        let unknown = |problem: String| Error::Manifest { name: title.clone(), problem };
        let version: GroupVersion =
            text(&rendered["apiVersion"]).parse().map_err(|error| unknown(format!("{error}")))?;
        let kind = GroupVersionKind::gvk(&version.group, &version.version, text(&rendered["kind"]));
        let (api, capabilities) = pinned_kind(client, &kind)
            .await
            .map_err(|error| unknown(format!("cannot find its kind: {error}")))?;
        let namespace = rendered["metadata"]["namespace"].as_str().unwrap_or(&found.namespace);
        let collection = Collection::of(&api, (capabilities.scope == Scope::Namespaced).then_some(namespace));
        let Some(live) = collection.find(client, name_of(rendered)).await? else { continue };

        // A release that has no record here any more has been forgotten by an earlier migration.
        let is_of_stranger = |owner: &&str| match found.releases.iter().find(|it| it.name == *owner) {
            Some(it) => it.name != release && !it.is_theirs && ![OURS, DISCOVERY].contains(&&*it.chart),
            None => live["metadata"]["annotations"][RELEASE_NAMESPACE] != *found.namespace,
        };
        if let Some(owner) = release_of(&live).filter(is_of_stranger) {
            return Err(Error::NotApplicable(format!(
                "{title} belongs to the Helm release {owner}; take it out of the values"
            )));
        }
        existing.push(Existing { collection, live, rendered });
    }
    Ok(existing)
}

/// The leftovers that can go without restarting a pod. Fails if the values themselves would restart one.
async fn harmless_removals(
    client: &Client,
    found: &Installation,
    existing: &[Existing<'_>],
) -> Result<Vec<Leftover>, Error> {
    let snapshot = Snapshot::load(client, Some(&found.namespace)).await?;
    let due_anyway = disruptions(&snapshot, &[])?;
    let caused_without = async |removed: &[Leftover]| {
        let mut objects = Vec::new();
        for object in existing.iter().filter(|it| it.has_contents()) {
            let patch = object.contents(removed);
            objects.push(object.collection.try_patch(client, name_of(&object.live), &patch).await?);
        }
        Ok::<Vec<_>, Error>(disruptions(&snapshot, &objects)?.difference(&due_anyway).cloned().collect())
    };
    let caused = caused_without(&[]).await?;
    if !caused.is_empty() {
        return Err(Error::NotApplicable(format!(
            "the values would change {}, so the resources were left as they are; compare them with `helm template`, \
             correct the values in the script, and run it again",
            some_of(&caused)
        )));
    }
    let mut removed = Vec::new();
    for leftover in [Leftover::ValidatorImage, Leftover::ChartLabels, Leftover::ManagerImage] {
        if caused_without(&[&removed[..], &[leftover]].concat()).await?.is_empty() {
            removed.push(leftover);
        }
    }
    Ok(removed)
}

/// Each pod that would start, stop or restart if `objects` were stored, or would wait to.
fn disruptions(snapshot: &Snapshot, objects: &[Value]) -> Result<BTreeSet<String>, Error> {
    let plan = snapshot.clone().forecast(objects, Timestamp::now(), PlanOptions::default())?;
    let drivers = plan
        .nodes
        .iter()
        .filter(|it| it.effect != Effect::None)
        .map(|it| format!("the driver on {}", it.name));
    let components =
        plan.components.iter().filter(|it| it.effect != ComponentEffect::None).flat_map(|component| {
            let nodes = component.restarts_on.iter().chain(&component.starts_on).chain(&component.stops_on);
            nodes.map(|node| format!("{} on {node}", component.name))
        });
    Ok(drivers.chain(components).collect())
}

fn title(object: &Value) -> String {
    format!("{}/{}", text(&object["kind"]), name_of(object))
}

impl Existing<'_> {
    fn is_resource(&self) -> bool {
        let mut kinds = ResourceKind::ALL.iter().map(|kind| kind.api());
        kinds.any(|api| self.live["kind"] == api.kind && self.live["apiVersion"] == api.api_version)
    }

    /// Whether the pods are made from it.
    fn has_contents(&self) -> bool {
        self.is_resource() || self.live["kind"] == "ConfigMap"
    }

    /// A merge patch for what Helm is about to apply. Helm 3 would adopt a resource without applying anything.
    fn contents(&self, removed: &[Leftover]) -> Value {
        if !self.is_resource() {
            return json!({"data": self.rendered["data"]});
        }
        let image = json!({"repository": null, "image": null, "version": null});
        let mut patch = json!({});
        for leftover in removed {
            let mut fields = match leftover {
                Leftover::ValidatorImage => json!({"validator": image, "nodeStatusExporter": image}),
                Leftover::ChartLabels => {
                    json!({"daemonsets": {"labels": {CHART_LABELS[0]: null, CHART_LABELS[1]: null}}})
                }
                Leftover::ManagerImage => {
                    json!({"manager": image, "driver": {"manager": image}, "vgpuManager": {"driverManager": image}})
                }
            };
            keep_present(&mut fields, &self.live["spec"]);
            overlay(&mut patch, &fields);
        }
        // A null that a chart prints for an empty value must not remove what a person has set there.
        let mut spec = Value::Null;
        merge(&mut spec, self.rendered["spec"].clone());
        overlay(&mut patch, &spec);
        json!({"spec": patch})
    }

    async fn give_to(
        &self,
        client: &Client,
        found: &Installation,
        release: &str,
        removed: &[Leftover],
    ) -> Result<(), Error> {
        let namespace = &found.namespace;
        let name = name_of(&self.live);
        let mut patch = json!({"metadata": {
            "labels": {"app.kubernetes.io/managed-by": "Helm"},
            "annotations": {RELEASE_NAME: release, RELEASE_NAMESPACE: namespace},
        }});
        if self.is_resource() {
            overlay(&mut patch, &self.contents(removed));
        }
        // A chart of the user's own goes on listing the object, and would delete it with its next upgrade.
        if found.releases.iter().any(|it| it.is_wrapper()) {
            patch["metadata"]["annotations"][KEEP.0] = KEEP.1.into();
        } else if self.has_contents() {
            patch["metadata"]["annotations"][KEEP.0] =
                self.rendered["metadata"]["annotations"][KEEP.0].clone();
        }
        self.collection.patch(client, name, &patch).await?;

        // Helm applies server-side, and stops at a field that kubectl or another release has written.
        let stays_in_release = release_of(&self.live) == Some(release);
        let managers = |live: &Value| {
            let stays =
                |it: &&Value| it["subresource"] == "status" || (stays_in_release && it["manager"] == "helm");
            let mut kept: Vec<_> =
                items(&live["metadata"]["managedFields"]).iter().filter(stays).cloned().collect();
            if !kept.iter().any(|it| it["manager"] == "helm") {
                // Without any entry, the API server would give every field to a stand-in for an earlier writer.
                let fields = json!({"f:metadata": {"f:annotations": {format!("f:{RELEASE_NAME}"): {}}}});
                kept.push(json!({"manager": "helm", "operation": "Apply", "apiVersion": live["apiVersion"], "fieldsType": "FieldsV1", "fieldsV1": fields}));
            }
            Some(json!({"metadata": {"managedFields": kept}}))
        };
        self.collection.edit(client, name, None, managers).await
    }
}

/// Takes out of a merge patch the sections that `live` does not have, which it would create.
fn keep_present(patch: &mut Value, live: &Value) {
    for key in patch.as_object().map(|it| it.keys().cloned().collect::<Vec<_>>()).unwrap_or_default() {
        if live[&key].is_object() {
            keep_present(&mut patch[&key], &live[&key]);
        } else if patch[&key].is_object() {
            remove(patch, &key);
        }
    }
}

/// Joins two merge patches, keeping their nulls.
fn overlay(patch: &mut Value, later: &Value) {
    match (patch, later) {
        (Value::Object(members), Value::Object(later)) => {
            later.iter().for_each(|(key, value)| overlay(members.entry(key).or_insert(Value::Null), value));
        }
        (patch, later) => *patch = later.clone(),
    }
}
