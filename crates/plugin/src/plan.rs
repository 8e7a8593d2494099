//! `plan`: what applying a manifest would do, found by playing the operator's decisions forward.

mod components;
mod dropped;
mod dry_run;
mod forecast;
mod jobs;
mod options;
mod playback;
mod report;

use jiff::Timestamp;
use kube::Client;

pub use self::components::{ComponentEffect, ComponentPlan};
pub use self::jobs::JobPlan;
pub use self::options::PlanOptions;
pub use self::report::{Applied, Effect, Ending, NodePlan, Plan, Wave};
use crate::error::Error;
use crate::fetch::{name_of, text};
use crate::manifest::Manifest;
use crate::output::some_of;
use crate::snapshot::Snapshot;

/// Forecasts what applying `manifest` would do. It writes nothing: its only requests besides reads are
/// dry runs, which give it the API server's defaults and refusals.
pub async fn plan(
    client: &Client,
    namespace: Option<&str>,
    manifest: &Manifest,
    options: PlanOptions,
) -> Result<Plan, Error> {
    let snapshot = Snapshot::load(client, namespace).await?;
    let default_namespace = namespace.unwrap_or(client.default_namespace());
    let (subjects, others) = dry_run::sort(manifest, snapshot.cluster.namespace(), default_namespace)?;
    let (mut objects, mut applied, mut unchecked) = (Vec::new(), Vec::new(), Vec::new());
    for subject in subjects {
        let outcome = subject.try_out(client, options.server_side.as_deref()).await?;
        unchecked.extend((!outcome.checked).then(|| outcome.applied.object.clone()));
        applied.push(outcome.applied);
        objects.push(outcome.object);
    }
    for resource in dropped::find(client, manifest).await? {
        let object = format!("{}/{}", text(&resource["kind"]), name_of(&resource));
        applied.push(Applied { object, change: "deleted" });
        objects.push(resource);
    }

    let mut plan = snapshot.forecast(&objects, Timestamp::now(), options)?;
    plan.applied = applied;
    if !unchecked.is_empty() {
        let names = some_of(&unchecked);
        plan.notes.push(format!("you may not write {names}, so the API server has not checked the change"));
    }
    if !others.is_empty() {
        plan.notes
            .push(format!("left out, as no driver or component is made from them: {}", some_of(&others)));
    }
    Ok(plan)
}
