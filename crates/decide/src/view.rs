//! What one node should have, what it has, and the labels that follow.

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::cordon::Holder;
use gpu_driver_model::{Node, NodePatch, Phase, Pod, Scheduling, operands};
use gpu_driver_placement::{Components, Pool, Split, has_discovery_labels, has_gpu, workload};
use gpu_driver_render::Change;
use gpu_driver_upgrade::{Hold, Mode, Need, Policy, Standing, forget};

use crate::cluster::{Entry, Objects};
use crate::setup::Setup;

/// Units and DaemonSets are given by their index in the [`Setup`].
#[derive(Clone, Debug, Default)]
pub(crate) struct View {
    pub(crate) standing: Standing,
    pub(crate) has_gpu: bool,
    pub(crate) discovered: bool,
    /// The unit whose driver belongs on it.
    pub(crate) owner: Option<usize>,
    pub(crate) contested: Vec<usize>,
    /// The DaemonSet that it belongs in or, if there is none yet, its pool.
    pub(crate) target: Option<usize>,
    pub(crate) missing_pool: Option<Box<Pool>>,
    /// Whether it should have a driver pod, and not just an owner.
    pub(crate) due: bool,
    /// The DaemonSet that it is in, or whose pod it still has.
    pub(crate) source: Option<usize>,
    /// The unit under whose policy it is upgraded.
    pub(crate) fleet: Option<usize>,
    /// An index into the entry's own pods.
    pub(crate) driver_pod: Option<usize>,
    /// Whether that pod is of the right DaemonSet and is to stay in it.
    pub(crate) in_place: bool,
    pub(crate) ready: bool,
    pub(crate) need: Need,
    pub(crate) hold: Option<Box<Hold>>,
    /// It is between two DaemonSets, or one of them is about to change.
    pub(crate) settling: bool,
    pub(crate) has_pre_pull_pod: bool,
    /// The labels and annotations that it needs, whatever the state machine does.
    pub(crate) patch: Option<Box<NodePatch>>,
    /// It has paused labels or a manager's cordon, and no driver-manager seems to be at work.
    pub(crate) abandoned: bool,
    /// This view depends on pods other than driver pods.
    pub(crate) watches_pods: bool,
}

pub(crate) fn assess(node: &Node, entry: &Entry, setup: &Setup, objects: &Objects) -> View {
    let view = View {
        standing: Standing::of(node),
        has_gpu: has_gpu(node),
        discovered: has_discovery_labels(node),
        ..View::default()
    };
    let mut assessment = Assessment { node, entry, setup, objects, view, patch: NodePatch::default() };
    let attached = assessment.attached_to();
    assessment.choose_target(attached);
    let components = assessment.components();
    let settled = assessment.place(attached, components);
    assessment.label(settled, components);
    let Assessment { view, patch, .. } = assessment;
    View { patch: (!patch.is_empty()).then(|| Box::new(patch)), ..view }
}

struct Assessment<'a> {
    node: &'a Node,
    entry: &'a Entry,
    setup: &'a Setup,
    objects: &'a Objects,
    view: View,
    patch: NodePatch,
}

impl<'a> Assessment<'a> {
    /// Its driver pods with their indexes, the one most likely to be serving first.
    fn driver_pods(&self) -> Vec<(usize, &'a Pod)> {
        let mut pods: Vec<_> =
            self.entry.own_pods.iter().enumerate().filter(|(_, pod)| pod.is_driver()).collect();
        pods.sort_by_key(|(_, pod)| (pod.terminating, pod.phase != Phase::Running));
        pods
    }

    /// The DaemonSet that its label names or, before it has the label, that has a pod on it.
    fn attached_to(&self) -> Option<usize> {
        match self.node.labels.get(keys::POOL) {
            Some(label) => self.setup.set_labelled(label),
            None => self
                .driver_pods()
                .iter()
                .filter_map(|(_, pod)| self.setup.set_of(pod))
                .find(|set| self.setup.sets[*set].unit.is_some()),
        }
    }

    fn has_rebooted(&self) -> bool {
        self.node.annotations.get(keys::POOL_BOOT_ID).is_some_and(|boot| boot != self.node.boot_id)
    }

    fn hold(&mut self, reason: Reason, detail: impl Into<String>) {
        self.view.hold.get_or_insert_with(|| Box::new(Hold::new(reason, detail)));
    }

    fn choose_target(&mut self, attached: Option<usize>) {
        let (node, setup) = (self.node, self.setup);
        if !self.view.has_gpu {
            return;
        }
        let current = attached.and_then(|set| setup.sets[set].unit).or_else(|| setup.unit_named(node));
        let choice = setup.owners.choose(node, workload(node, setup.policy.as_ref()), current);
        (self.view.owner, self.view.contested) = (choice.owner, choice.contested);
        let Some(owner) = choice.owner else { return };

        let (driver, split) = (setup.units[owner].driver.as_ref(), setup.split(owner, self.objects));
        let pool = Pool::of(node, split).filter(|pool| {
            !pool.os_tag.is_empty() || driver.is_none_or(|driver| driver.recipe.suits_any_os())
        });
        let stays = |set: &usize| {
            let now = &setup.sets[*set].record.pool;
            // While discovery is away, only a reboot makes the kubelet's word count.
            let unknown = !now.is_discovered_on(node)
                && (!self.has_rebooted()
                    || now.rhcos.is_some()
                    || pool.as_ref().is_none_or(|pool| pool.os_tag.is_empty()));
            setup.sets[*set].unit == Some(owner)
                && !setup.sets[*set].deleting
                && (pool.as_ref() == Some(now)
                    || driver.is_none()
                    || (unknown && now.kernel.is_some() == (split == Split::Kernel)))
        };
        self.view.target = attached.filter(stays).or_else(|| setup.set_for(owner, pool.as_ref()?));
        match (self.view.target, pool, driver) {
            (Some(_), ..) => {}
            (None, None, _) => self.hold(
                Reason::UnknownOs,
                format!(
                    "the node has no discovery labels, and its kubelet reports the OS {:?}",
                    node.os_image
                ),
            ),
            (None, Some(_), None) => self.hold(
                Reason::DriverUnavailable,
                format!("driver {} has no DaemonSet for this node", setup.units[owner].id),
            ),
            (None, Some(pool), Some(_)) => self.view.missing_pool = Some(Box::new(pool)),
        }
    }

    /// The components that belong on it. `None` with no configuration, when its labels are left alone.
    fn components(&self) -> Option<Components> {
        let kind = self.view.owner.map(|owner| self.setup.units[owner].kind);
        match (&self.setup.policy, self.setup.has_gpu_cluster) {
            (None, false) => None,
            _ if !self.view.has_gpu => Some(Components::NONE),
            (Some(policy), cluster) if !cluster || kind.is_some_and(|kind| kind.is_policy()) => {
                Some(Components::of_policy(self.node, policy))
            }
            _ => Some(Components::of_gpu_cluster(self.node, kind.is_some_and(|kind| kind.is_vgpu_host()))),
        }
    }

    /// Works out what its driver lacks, and moves it where no job can be harmed. Returns whether it is
    /// where it belongs, so that its deploy labels can follow.
    fn place(&mut self, attached: Option<usize>, components: Option<Components>) -> bool {
        let (node, setup, pods) = (self.node, self.setup, self.driver_pods());
        let switch = self.view.owner.map(|owner| setup.units[owner].kind.deploy_label());
        let wanted =
            switch.is_some_and(|switch| components.is_none_or(|components| components.includes(switch)));
        let value = switch.and_then(|switch| node.labels.get(switch)).unwrap_or_default();
        self.view.due = wanted && (value == "true" || (value.is_empty() && components.is_some()));

        let is_stray = |pod: &Pod| attached.is_none() || setup.set_of(pod) != attached;
        let stray = pods.iter().find(|(_, pod)| is_stray(pod)).copied();
        let shown = stray.filter(|(_, pod)| !pod.terminating).or(pods.first().copied());
        self.view.driver_pod = shown.map(|(index, _)| index);
        self.view.source = attached.or_else(|| setup.set_of(shown?.1));
        let source_unit = self.view.source.and_then(|set| setup.sets[set].unit);
        self.view.fleet = self
            .view
            .owner
            .filter(|_| self.view.due)
            .or(source_unit.filter(|_| shown.is_some()))
            .or(self.view.owner.filter(|_| shown.is_some()));
        self.view.settling = self.view.missing_pool.is_some()
            || self.view.target.is_some_and(|set| setup.sets[set].is_settling());
        if let Some(set) = attached {
            self.attach(set, !pods.is_empty());
        }

        if let Some((_, pod)) = stray.filter(|(_, pod)| !pod.terminating) {
            match setup.set_of(pod).map(|set| &setup.sets[set]) {
                Some(set) if set.unit.is_none() => {
                    self.view.need = Need::Move;
                    self.hold(
                        Reason::DriverUnavailable,
                        format!(
                            "DaemonSet {}, which no driver resource owns, has a driver pod on the node",
                            set.name
                        ),
                    );
                }
                // The DaemonSet controller is about to remove it.
                Some(_) => self.view.settling = true,
                // An orphan stays where nothing is to take its place.
                None if self.view.due => self.view.need = Need::Move,
                None => self.view.fleet = None,
            }
            return false;
        }
        let Some(set) = attached else { return pods.is_empty() && self.assign() };
        if self.view.target != Some(set) || (!wanted && !pods.is_empty()) {
            return self.leave(set, shown.map(|(_, pod)| pod));
        }

        let (live, pod) = (&setup.sets[set], shown.map(|(_, pod)| pod).filter(|pod| !pod.terminating));
        self.view.in_place = pod.is_some();
        self.view.ready = pod.is_some_and(|pod| pod.ready);
        self.view.need = match pod.filter(|_| self.view.due).map(|pod| live.currency.change(pod)) {
            None | Some(Change::None) => Need::None,
            Some(Change::Pod) => Need::Restart,
            Some(_) => Need::Reinstall,
        };
        // A reboot that left it in its pool must not pass for the cause of a later change of labels.
        let confirmed =
            |reported: Pool| reported.os_tag.is_empty() || reported.os_tag == live.record.pool.os_tag;
        if self.view.ready && self.has_rebooted() && confirmed(Pool::reported_by(node)) {
            self.patch.annotate(node, keys::POOL_BOOT_ID, Some(&node.boot_id));
        }
        self.check_target(pod.is_none() || self.view.need != Need::None);
        true
    }

    /// Holds the node back if the DaemonSet that it belongs in could not give it a new pod.
    fn check_target(&mut self, needs_pod: bool) {
        let Some(target) =
            self.view.target.filter(|_| needs_pod && self.view.due).map(|set| &self.setup.sets[set])
        else {
            return;
        };
        if let Some(fault) = &target.fault {
            self.hold(fault.reason, &*fault.detail);
        } else if self.node.is_being_removed() {
            self.hold(Reason::NodeBeingRemoved, "");
        } else if let Some(taint) = target
            .scheduling
            .untolerated(self.node)
            .filter(|taint| !taint.key.starts_with("node.kubernetes.io/"))
        {
            self.hold(
                Reason::UntoleratedTaint,
                format!("the driver pod does not tolerate the taint {}", Scheduling::show(taint)),
            );
        }
    }

    /// The node is in a DaemonSet that it does not belong in.
    fn leave(&mut self, set: usize, pod: Option<&Pod>) -> bool {
        let (setup, source) = (self.setup, &self.setup.sets[set]);
        self.view.watches_pods = true;
        self.view.need = Need::Move;
        if !source.follows_labels() && !source.deleting {
            if source.is_settling() {
                self.view.settling = true;
            } else {
                self.hold(
                    Reason::DriverUnavailable,
                    format!(
                        "DaemonSet {} has not been taken over, because its driver is not in order",
                        source.name
                    ),
                );
            }
            return false;
        }

        let [policy, givers] =
            [self.view.fleet, source.unit].map(|unit| unit.map(|unit| &setup.units[unit].policy));
        let (pods, claims) = (&self.entry.pods, &self.objects.claims);
        let holds = |policy: Option<&Policy>, pod| policy.is_some_and(|policy| policy.holds_gpu(pod, claims));
        let busy = pods.iter().any(|pod| holds(policy, pod) || holds(givers, pod));
        let serving = pod.is_some_and(|pod| pod.phase == Phase::Running && !pod.terminating);
        let automatic = policy.is_some_and(|policy| policy.mode() == Mode::Automatic);
        let wanted_pool =
            self.view.missing_pool.as_deref().or(self.view.target.map(|set| &setup.sets[set].record.pool));
        let now = &source.record.pool;
        let outgrown = wanted_pool.is_some_and(|pool| {
            let differs = |one: &Option<String>, other: &Option<String>| {
                one.is_some() && other.is_some() && one != other
            };
            let other_os =
                (pool.os_tag != now.os_tag && !now.os_tag.is_empty()) || differs(&pool.rhcos, &now.rhcos);
            let other_kernel =
                differs(&pool.kernel, &now.kernel) && Pool::reported_by(self.node).kernel != now.kernel;
            // A label can change without a reboot, and an old driver may well work after one.
            other_kernel || (other_os && self.has_rebooted() && !(busy && pod.is_some_and(|pod| pod.ready)))
        });
        let nowhere_to_go = self.view.due && self.view.target.is_none();
        let in_use = serving || (busy && automatic);
        if nowhere_to_go || (in_use && !outgrown) {
            self.check_target(true);
            if self.view.target.is_some_and(|set| setup.sets[set].lacks_companion) {
                self.hold(
                    Reason::DriverUnavailable,
                    "the objects that its new driver pod needs do not exist yet",
                );
            }
            // The receiver's policy does the evicting, and would overlook a virtual machine or an undeclared GPU pod.
            if let Some(pod) = pods.iter().find(|pod| holds(givers, pod) && !holds(policy, pod)) {
                self.hold(
                    Reason::WaitingForIdle,
                    format!(
                        "waiting for pod {} to end, which only the old driver's policy counts as a GPU pod",
                        pod.path()
                    ),
                );
            }
            return false;
        }
        self.view.need = Need::None;
        if pod.is_none() {
            return self.assign();
        }
        self.view.settling = true;
        self.patch.label(self.node, keys::POOL, Some(keys::NO_POOL));
        false
    }

    /// Keeps the labels that hold the node in a DaemonSet.
    fn attach(&mut self, set: usize, has_pod: bool) {
        let (node, live) = (self.node, &self.setup.sets[set]);
        let Some(unit) = live.unit.map(|unit| &self.setup.units[unit]) else { return };
        if !live.record.is_adopted() && live.write.is_none() {
            return;
        }
        self.patch.label(node, keys::POOL, Some(&live.label));
        // An inherited selector may rest on a stale owner label being there, but never on its absence.
        if live.follows_labels() || unit.owner_label().is_some() {
            self.patch.label(node, keys::OWNER, unit.owner_label());
        }
        if has_pod && node.labels.get(unit.kind.deploy_label()).is_none_or(str::is_empty) {
            self.patch.label(node, unit.kind.deploy_label(), Some("true"));
        }
        if node.labels.get(keys::POOL) != Some(&live.label) || !node.annotations.contains(keys::POOL_BOOT_ID)
        {
            self.patch.annotate(node, keys::POOL_BOOT_ID, Some(&node.boot_id));
        }
    }

    /// Puts a node that has no driver pod where it belongs. Returns false if that must wait.
    fn assign(&mut self) -> bool {
        let (node, setup) = (self.node, self.setup);
        self.check_target(true);
        match self.view.target {
            Some(set) if setup.sets[set].lacks_companion || setup.sets[set].is_settling() => return false,
            Some(set) => self.attach(set, false),
            None if self.view.missing_pool.is_some() => return false,
            None => {
                let fenced_off = self.view.has_gpu
                    && setup.takes_unlabelled_nodes
                    && setup.gate.closed_because().is_none_or(|_| setup.policy.is_some());
                self.patch.label(node, keys::POOL, fenced_off.then_some(keys::NO_POOL));
                self.patch.label(
                    node,
                    keys::OWNER,
                    self.view.owner.and_then(|owner| setup.units[owner].owner_label()),
                );
                self.patch.annotate(node, keys::POOL_BOOT_ID, None);
            }
        }
        true
    }

    fn label(&mut self, settled: bool, components: Option<Components>) {
        let (node, entry) = (self.node, self.entry);
        if let Some(components) = components.filter(|_| settled) {
            if self.view.has_gpu || node.labels.is_true(keys::GPU_PRESENT) {
                self.patch.label(
                    node,
                    keys::GPU_PRESENT,
                    Some(if self.view.has_gpu { "true" } else { "false" }),
                );
            }
            let dra_leaves = node.labels.contains(keys::deploy::DRA_DRIVER)
                && !components.includes(keys::deploy::DRA_DRIVER);
            self.view.watches_pods |= dra_leaves;
            components.label(
                node,
                dra_leaves && entry.pods.iter().any(|pod| pod.may_hold_gpu_claim(&self.objects.claims)),
                &mut self.patch,
            );
        }

        match self.view.fleet.map(|unit| &self.setup.units[unit]) {
            None if self.view.standing != Standing::default()
                || node.annotations.contains(keys::UPGRADE_ENABLED) =>
            {
                self.patch.merge(forget(node))
            }
            // While a node is held, driver-manager must go on leaving cordons and evictions to the operator.
            Some(unit)
                if (unit.fault.is_none() || unit.policy.mode() == Mode::Automatic)
                    && (settled || self.view.driver_pod.is_some()) =>
            {
                let automatic = unit.policy.mode() == Mode::Automatic;
                if automatic || !self.view.standing.is_admitted() {
                    self.patch.annotate(node, keys::UPGRADE_ENABLED, automatic.then_some("true"));
                }
            }
            _ => {}
        }
        let driver = self.view.owner.and_then(|owner| self.setup.units[owner].driver.as_ref());
        if let Some(taint) =
            driver.and_then(|driver| driver.startup_taint.as_ref()).filter(|_| self.view.ready)
        {
            self.patch.taint(node, taint, None);
        }

        self.view.has_pre_pull_pod = entry.own_pods.iter().any(|pod| !pod.is_driver());
        let left_behind = operands::any_paused(&node.labels)
            || (node.annotations.contains(Holder::Manager.record()) && !self.view.standing.is_admitted());
        self.view.watches_pods |= left_behind;
        let expects_manager = self.view.due && self.view.hold.is_none() && !self.view.in_place;
        self.view.abandoned = left_behind
            && !expects_manager
            && !entry.pods.iter().chain(&entry.own_pods).any(|pod| pod.runs_manager);
    }
}
