//! A forecast: the cluster before and after its playback, as a plan.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_decide::{NodeReport, ResourceId};
use gpu_driver_sim::Objects;
use gpu_driver_upgrade::Task;
use jiff::Timestamp;
use serde_json::Value;

use super::components;
use super::options::PlanOptions;
use super::playback::{Playback, Trace};
use super::report::{Effect, Ending, NodePlan, Plan};
use crate::drivers::Driver;
use crate::error::Error;
use crate::explain::Wait;
use crate::output::count;
use crate::snapshot::Snapshot;

const SITE_GUESSED: &str = "the operator's Deployment could not be read, so components may wrongly seem to be \
    updated, and new ones to lack an image";

impl Snapshot {
    /// What would follow if `objects` were stored as they are. Those of other kinds are ignored.
    pub fn forecast(self, objects: &[Value], now: Timestamp, options: PlanOptions) -> Result<Plan, Error> {
        self.play(objects, now, options).map(|(plan, _)| plan)
    }

    /// The forecast, and the cluster at its end.
    pub(crate) fn play(
        mut self,
        objects: &[Value],
        now: Timestamp,
        options: PlanOptions,
    ) -> Result<(Plan, Self), Error> {
        let now = Timestamp::from_second(now.as_second()).unwrap_or(now);
        let before = self.cluster.explain(now);
        let mut notes = self.notes.clone();
        let named = objects.iter().map(|object| self.store(object, now)).collect::<Result<Vec<_>, _>>()?;
        let unseen = self.drivers().filter(|driver| self.hides("secrets") && !driver.secrets.is_empty());
        let unseen: Vec<_> = unseen.map(|driver| driver.id).collect();
        for id in &unseen {
            let namespace = self.cluster.namespace();
            let problem = format!("{id} reads a Secret and you may not list Secrets in {namespace}");
            if named.contains(&Some(id.clone())) {
                return Err(Error::NotApplicable(format!("{problem}, so a change to it cannot be planned")));
            }
            notes.push(format!("{problem}, so its nodes are left out"));
        }
        let is_seen = |report: &NodeReport| report.owner.as_ref().is_none_or(|owner| !unseen.contains(owner));
        match before.iter().filter(|report| report.wait.is_some() && is_seen(report)).count() {
            0 => {}
            unfinished => {
                notes.push(format!("the plan includes {} already unfinished", count(unfinished, "node")))
            }
        }

        let at_first = self.objects().clone();
        let mut played = Playback::new(self, &before, now);
        played.run(options.wave_time)?;
        let Playback { mut snapshot, now, mut traces, waves, jobs, .. } = played;
        // A node that is in flight or has failed may have been emptied for its new modules already.
        let installed = digests(&at_first);
        for (node, digest) in digests(snapshot.objects()) {
            traces.entry(node.into()).or_default().emptied |=
                installed.get(node).is_some_and(|old| *old != digest);
        }
        let after = snapshot.cluster.explain(now);
        let drivers = snapshot.drivers();
        let drivers: Vec<_> =
            drivers.filter(|driver| driver.runs_driver && !unseen.contains(&driver.id)).collect();
        let canaries: BTreeSet<_> =
            drivers.iter().filter_map(|driver| driver.rollout()?.canaries.as_ref()).flatten().collect();
        let has_driver = |report: &NodeReport| {
            report.owner.is_some() || report.driver_pod.is_some() || report.wait.is_some()
        };
        let in_waves: BTreeSet<_> = waves.iter().flat_map(|wave| &wave.nodes).collect();
        let nodes = before
            .into_iter()
            .zip(after)
            .filter(|(before, after)| {
                (has_driver(before) || has_driver(after) || in_waves.contains(&after.name)) && is_seen(after)
            })
            .map(|(before, after)| {
                let trace = traces.remove(&after.name).unwrap_or_default();
                node_plan(canaries.contains(&after.name), before, after, trace)
            });
        let ending = |driver: &Driver| Ending {
            name: driver.id.to_string(),
            state: driver.status.as_ref().map(|status| status.state).unwrap_or_default(),
            problem: Wait::of_driver(driver),
        };
        let (nodes, drivers): (Vec<_>, _) = (nodes.collect(), drivers.iter().map(ending).collect());
        let components = components::compare(&at_first, &snapshot);
        if snapshot.site_guessed && !components.is_empty() {
            notes.push(SITE_GUESSED.into());
        }
        let jobs = jobs.into_plans();
        let plan = Plan { applied: Vec::new(), waves, nodes, jobs, drivers, components, notes };
        Ok((plan, snapshot))
    }

    fn store(&mut self, object: &Value, now: Timestamp) -> Result<Option<ResourceId>, Error> {
        self.cluster.submit(object, now).map_err(|error| Error::Manifest {
            name: [&object["kind"], &object["metadata"]["name"]]
                .map(|it| it.as_str().unwrap_or_default())
                .join("/"),
            problem: error.to_string(),
        })
    }
}

/// What the driver pod of each node installs.
fn digests(cluster: &Objects) -> BTreeMap<&str, &str> {
    let pods = cluster.pods().filter(|pod| pod.is_driver());
    pods.filter_map(|pod| Some((&*pod.node, &*pod.driver.as_ref()?.digest))).collect()
}

fn node_plan(canary: bool, before: NodeReport, after: NodeReport, trace: Trace) -> NodePlan {
    let blocked_by = after.wait.map(|(reason, detail)| Wait::new(reason, &detail));
    let effect = match (&before.driver_pod, &after.driver_pod) {
        (old, new) if old == new && blocked_by.is_some() => Effect::Blocked,
        (old, new) if old == new && trace.wave.is_none() => Effect::None,
        (None, _) if trace.wave.is_none() => Effect::Install,
        (Some(_), None) => Effect::Remove,
        _ if before.daemon_set != after.daemon_set => Effect::Move,
        (old, new) if old == new && !trace.tasks.is_empty() && trace.tasks.iter().all(Task::spares_jobs) => {
            Effect::Repair
        }
        _ if trace.emptied && !(trace.is_refreshed && trace.evicted.is_empty()) => Effect::Drain,
        _ => Effect::Restart,
    };
    NodePlan {
        already_unhealthy: before.ailment.filter(|_| {
            effect != Effect::None && !trace.tasks.iter().any(|it| matches!(it, Task::Repair(_)))
        }),
        name: after.name,
        driver: after.owner.map(|owner| owner.to_string()),
        effect,
        wave: trace.wave,
        canary: canary && trace.wave.is_some(),
        pre_pull: trace.pre_pulled,
        maintenance: if after.tasks.is_empty() { trace.tasks } else { after.tasks }
            .iter()
            .map(ToString::to_string)
            .collect(),
        tests: trace.tests,
        image_before: before.driver_pod.map(|(_, image)| image),
        image_after: after.driver_pod.map(|(_, image)| image),
        evicts: trace.evicted,
        waits_for: trace.awaited,
        blocked_by,
    }
}
