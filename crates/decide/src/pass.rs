//! One decision, from the nodes to the status.

use std::collections::{BTreeMap, HashSet};

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::cordon::{self, Holder};
use gpu_driver_model::operands;
use gpu_driver_placement::{Grip, Rank, is_stale};
use gpu_driver_upgrade::Hold;
use jiff::{SignedDuration, Timestamp};

use crate::census::Counts;
use crate::cluster::Objects;
use crate::fleets::{Outcome, Seen};
use crate::setup::Setup;
use crate::view::assess;
use crate::{Cluster, Decision, Feedback, NodeReport, Target, Write};

/// Labels are written this many nodes at a time. Each write leads to another decision.
const MOST_LABELLED: usize = 64;
/// The node and pod watches are not in step, so a live manager can look dead for a moment.
const MANAGER_GRACE: SignedDuration = SignedDuration::from_secs(10);
/// Time for the DaemonSet controller's cache of nodes to show the pool labels.
const CACHE_GRACE_SECONDS: i64 = 120;
const OPENSHIFT_NAMESPACE: &str = "nvidia-gpu-operator";

pub(crate) struct Pass<'a> {
    pub(crate) objects: &'a Objects,
    pub(crate) setup: &'a Setup,
    pub(crate) feedback: &'a Feedback,
}

impl Cluster {
    /// Decides what to write. Asking again with nothing changed gives the same writes.
    pub fn decide(&mut self, now: Timestamp, feedback: &Feedback) -> Decision {
        self.run(now, feedback, None)
    }

    /// Describes every node, as a decision made now would see it.
    pub fn explain(&mut self, now: Timestamp) -> Vec<NodeReport> {
        let mut reports = Vec::new();
        self.run(now, &Feedback::default(), Some(&mut reports));
        reports
    }

    fn run(
        &mut self,
        now: Timestamp,
        feedback: &Feedback,
        reports: Option<&mut Vec<NodeReport>>,
    ) -> Decision {
        let edited = std::mem::take(&mut self.edited);
        self.setup.take_if(|setup| {
            edited.iter().any(|unit| setup.refresh(*unit, &self.objects, &self.entries).is_none())
        });
        if self.setup.is_none() {
            self.entries.values_mut().for_each(|entry| entry.view = None);
        }
        let setup = &*self.setup.get_or_insert_with(|| Setup::new(&mut self.objects, &self.entries));
        let pass = Pass { objects: &self.objects, setup, feedback };
        let mut counts = Counts::new(setup);
        let mut fleets = vec![Vec::new(); setup.units.len()];
        let (mut all, mut untidy) = (Vec::with_capacity(self.entries.len()), Vec::new());
        for entry in self.entries.values_mut() {
            if !edited.is_empty() {
                entry.view.take_if(|view| setup.units_in(view).any(|unit| edited.contains(&unit)));
            }
            if let Some(node) = entry.node.as_ref().filter(|_| entry.view.is_none()) {
                let view = assess(node, entry, setup, pass.objects);
                entry.abandoned_since = entry.abandoned_since.or(Some(now)).filter(|_| view.abandoned);
                entry.view = Some(view);
            }
            let entry = &*entry;
            let (Some(node), Some(view)) = (&entry.node, &entry.view) else { continue };
            let seen = Seen { node, entry, view };
            counts.add(node, view, setup);
            all.push(seen);
            if let Some(unit) = view.fleet {
                fleets[unit].push(seen);
            }
            if view.patch.is_some() || view.abandoned || view.has_pre_pull_pod {
                untidy.push(seen);
            }
        }

        let mut decision = Decision::default();
        let mut faults = pass.write_objects(&counts, &all, now, &mut decision);
        let run = |(unit, nodes)| pass.run_fleet(unit, nodes, faults.get(&unit), now, &mut decision);
        let outcomes: Vec<_> = fleets.into_iter().enumerate().map(run).collect();
        // A node that has just lost its last driver is in no fleet, but is unavailable until it is released.
        let being_released = |seen: &Seen| {
            seen.view.fleet.is_none()
                && seen.view.standing.is_admitted()
                && !feedback.nodes.contains_key(&seen.node.name)
        };
        if untidy.iter().any(being_released) {
            decision.writes.retain(|write| !matches!(write, Write::PatchNode { takes_slot: true, .. }));
        }
        pass.tidy_nodes(&untidy, now, &mut decision);
        for (unit, outcome) in outcomes.iter().enumerate() {
            let of_pool = setup.sets_of[unit].iter().find_map(|set| setup.sets[*set].fault.clone());
            if let Some(fault) = outcome.hold.clone().or(of_pool) {
                faults.insert(unit, fault);
            }
        }
        pass.write_status(&counts, &outcomes, &faults, now, &mut decision);
        if let Some(reports) = reports {
            *reports = pass.describe(&all, &outcomes);
        }
        self.busy = outcomes.iter().any(|outcome| !outcome.waits.is_empty());
        decision
    }
}

impl<'a> Pass<'a> {
    pub(crate) fn refusal(&self, target: Target) -> Option<Hold> {
        self.feedback
            .objects
            .get(&target)
            .map(|failure| Hold::new(Reason::ReconcileFailed, &*failure.message))
    }

    /// Why no node of a unit may start.
    pub(crate) fn hold(&self, unit: usize) -> Option<Hold> {
        let unwritten = self.setup.sets_of[unit]
            .iter()
            .map(|set| &self.setup.sets[*set])
            .filter(|set| set.write.is_some());
        self.setup.units[unit].fault.clone().or_else(|| {
            unwritten.into_iter().find_map(|set| self.refusal(Target::DaemonSet(set.name.clone())))
        })
    }

    /// Writes DaemonSets and their companions. Returns, by unit, what keeps one from being made.
    fn write_objects(
        &self,
        counts: &Counts,
        all: &[Seen],
        now: Timestamp,
        decision: &mut Decision,
    ) -> BTreeMap<usize, Hold> {
        let (setup, mut faults) = (self.setup, BTreeMap::new());
        for write in &setup.companion_writes {
            if let (Write::ApplyCompanion(companion), Some(refusal)) = (write, self.refusal(write.target())) {
                let owners = companion.body["metadata"]["ownerReferences"].as_array().into_iter().flatten();
                let units = owners.filter_map(|owner| {
                    setup.units.iter().position(|unit| owner["uid"] == unit.uid && unit.driver.is_some())
                });
                faults.extend(units.map(|unit| (unit, refusal.clone())));
            }
            decision.writes.push(write.clone());
        }
        for (unit, pools) in &counts.missing {
            for created in
                pools.iter().filter_map(|pool| setup.create(*unit, pool, pools.len() == 1, self.objects))
            {
                let write = created.map(|set| Write::PutDaemonSet(Box::new(set)));
                faults.extend(
                    write
                        .as_ref()
                        .map_or_else(|fault| Some(fault.clone()), |write| self.refusal(write.target()))
                        .map(|fault| (*unit, fault)),
                );
                decision.writes.extend(write);
            }
        }

        for (set, count) in setup.sets.iter().zip(&counts.sets).filter(|(set, _)| !set.deleting) {
            let (Some(unit), Some(live)) =
                (set.unit.map(|unit| &setup.units[unit]), self.objects.sets.get(&set.name))
            else {
                continue;
            };
            let resource_version = live.0.metadata.resource_version.clone();
            let is_frozen = matches!(unit.claim.grip, Grip::Frozen | Grip::Blind);
            if !count.in_use && !is_frozen && is_stale(&live.0, all.iter().map(|seen| seen.node)) {
                decision.writes.push(Write::DeleteDaemonSet {
                    name: set.name.clone(),
                    resource_version: resource_version.unwrap_or_default(),
                });
                continue;
            }
            let mut write = set.write.clone();
            if !set.record.inherited.is_empty()
                && !set.is_settling()
                && !count.has_unlabelled_node
                && unit.driver.is_some()
            {
                // Once the DaemonSet controller must have seen the labels, the inherited placement can go.
                let mut record = set.record.clone();
                let narrow_at =
                    record.labelled_since.get_or_insert(now.as_second()).saturating_add(CACHE_GRACE_SECONDS);
                if now.as_second() >= narrow_at {
                    (record.inherited, record.labelled_since) = (Vec::new(), None);
                } else {
                    decision.wake(Timestamp::from_second(narrow_at).ok());
                }
                if record != set.record {
                    write = set.render(&record, unit, self.objects).and_then(Result::ok).flatten();
                }
            }
            if let Some(mut write) = write {
                // Its status may have changed since the write was rendered.
                write.metadata.resource_version = resource_version;
                decision.writes.push(Write::PutDaemonSet(write));
            }
        }
        decision.writes.extend(self.pod_security_labels());
        faults
    }

    fn pod_security_labels(&self) -> Option<Write> {
        let (psa, site) = (self.setup.policy.as_ref()?.spec.psa.as_ref()?, &self.objects.site);
        let has = &self.objects.namespace.as_ref()?.0["metadata"]["labels"];
        let keys = ["enforce", "audit", "warn"].map(|mode| format!("pod-security.kubernetes.io/{mode}"));
        // On OpenShift, any other namespace may be shared with other operators.
        let wanted =
            psa.enabled == Some(true) && (site.openshift.is_none() || site.namespace == OPENSHIFT_NAMESPACE);
        (wanted && keys.iter().any(|key| has[key] != "privileged"))
            .then(|| Write::LabelNamespace(keys.map(|key| (key, "privileged".into())).into()))
    }

    /// Writes labels and repairs on the nodes that the state machine is not writing to.
    fn tidy_nodes(&self, untidy: &[Seen<'a>], now: Timestamp, decision: &mut Decision) {
        if untidy.is_empty() {
            return;
        }
        let taken: HashSet<_> = decision.writes.iter().map(Write::target).collect();
        let is_free = |seen: &&Seen| !taken.contains(&Target::Node(seen.node.name.clone()));
        let mut labelled = 0;
        for seen in untidy.iter().filter(is_free) {
            let (node, view) = (seen.node, seen.view);
            let mut patch = view.patch.as_deref().cloned().unwrap_or_default();
            // With no driver pod and none to come, there is nothing that the watch could be late with.
            let grace = if view.fleet.is_none() && !node.labels.is_true(keys::deploy::VFIO_MANAGER) {
                SignedDuration::ZERO
            } else {
                MANAGER_GRACE
            };
            match seen.entry.abandoned_since.and_then(|since| since.checked_add(grace).ok()) {
                Some(due) if due <= now => {
                    let mut repair = gpu_driver_model::NodePatch::default();
                    operands::restore(node, &mut repair);
                    if !view.standing.is_admitted() {
                        cordon::release(node, Holder::Manager, &mut repair);
                    }
                    repair.merge(patch);
                    patch = repair;
                }
                due => decision.wake(due),
            }
            if !patch.is_empty() {
                let (name, resource_version) = (node.name.clone(), node.resource_version.clone());
                decision.writes.push(Write::PatchNode {
                    name,
                    resource_version,
                    patch,
                    takes_slot: false,
                    transition: None,
                });
                // A node whose writes fail must not use up the turn of the others.
                labelled += usize::from(!self.feedback.nodes.contains_key(&node.name));
            } else if let Some(pod) = self.spent_pre_pull_pod(seen) {
                decision.writes.push(Write::DeletePod(pod.into(), None));
            }
            if labelled == MOST_LABELLED {
                break;
            }
        }
    }

    fn describe(&self, all: &[Seen], outcomes: &[Outcome]) -> Vec<NodeReport> {
        let waits = outcomes.iter().flat_map(|outcome| {
            outcome.waits.iter().map(|wait| (outcome.nodes[wait.member].node.name.as_str(), wait))
        });
        let waits: BTreeMap<_, _> = waits.collect();
        let id = |unit: usize| self.setup.units[unit].id.clone();
        let report = |seen: &Seen| {
            let (view, wait) = (seen.view, waits.get(seen.node.name.as_str()));
            NodeReport {
                name: seen.node.name.clone(),
                owner: view.owner.map(id),
                because: self.why_owned(seen),
                upgraded_by: view.fleet.map(id),
                daemon_set: view.source.map(|set| self.setup.sets[set].name.clone()),
                driver_pod: seen
                    .driver_pod()
                    .and_then(|pod| Some((pod.name.clone(), pod.driver.as_ref()?.image.clone()))),
                state: view.standing.state(),
                need: view.need,
                wait: wait.map(|wait| (wait.reason, wait.detail.clone())),
                since: wait.and_then(|wait| wait.since),
            }
        };
        all.iter().map(report).collect()
    }

    fn why_owned(&self, seen: &Seen) -> String {
        let (view, units) = (seen.view, &self.setup.units);
        let because = match view.owner.map(|owner| &units[owner]) {
            _ if !view.has_gpu => "the node has no GPU label".into(),
            _ if !view.contested.is_empty() => {
                format!("several drivers select it, so it keeps what it has: {}", self.names(&view.contested))
            }
            None => self
                .setup
                .gate
                .closed_because()
                .unwrap_or("no usable driver selects it, and there is no default")
                .into(),
            Some(unit) => match (&unit.fault, unit.claim.rank) {
                (Some(fault), _) => {
                    format!("it stays with its driver while that is not in order: {}", fault.detail)
                }
                (None, Rank::Default) => "no other driver selects it, and this is the default".into(),
                (None, Rank::Policy) => {
                    "no NVIDIADriver selects it, and the ClusterPolicy runs a driver of its own".into()
                }
                (None, _) if unit.claim.selects.selector().is_empty() => "the driver selects it".into(),
                (None, _) => format!("the driver selects {}", unit.claim.selects.selector()),
            },
        };
        match view.owner.filter(|_| !view.due).map(|owner| units[owner].kind.deploy_label()) {
            Some(label) => {
                format!("{because}; it gets no driver pod, because {label} is not to be true on it")
            }
            None => because,
        }
    }

    pub(crate) fn names(&self, units: &[usize]) -> String {
        units.iter().map(|unit| self.setup.units[*unit].id.name.as_str()).collect::<Vec<_>>().join(" ")
    }
}
