//! One node: which components are due on it, which are kept off it, and how each is.

use gpu_driver_api::keys::{self, deploy};
use gpu_driver_model::{Claims, Labels, Node, NodePatch, Pod, Requirement};
use gpu_driver_render::components::profiles::Difference;
use gpu_driver_upgrade::Impact;

use super::component::Component;
use super::daemon_set::{ComponentDaemonSet, Lists};
use super::layout::{self, Layout};
use super::resource::ResourceStack;
use super::stacks::Stacks;
use crate::drivers::Assessment;
use crate::store::{NodeEntry, ResourceKind};

#[derive(Clone, Debug, Default)]
pub(crate) struct NodeComponents {
    /// In the order of [`Stacks::components`].
    pub(crate) links: Box<[NodeLink]>,
}

/// One component on one node.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NodeLink {
    /// Its position in [`Stacks::components`].
    pub(crate) component: usize,
    pub(crate) state: LinkState,
    /// Whether its pod has earlier settings, and is not on its way out.
    pub(crate) is_outdated: bool,
    /// The position among the component's rivals of one that selects the node.
    pub(crate) rival: Option<usize>,
    /// Whether a taint would keep a new pod off the node.
    pub(super) is_tainted: bool,
    /// What replacing its pod would take from jobs, if that differs from the template.
    pub(super) impact: Option<Impact>,
    /// Whether the node has a GPU pod, where that matters.
    pub(super) has_jobs: bool,
    pub(super) daemon_set: Option<usize>,
    /// Its position in [`NodeEntry::pods`].
    pod: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkState {
    Ready,
    /// Its pod is starting, failing or stopping.
    NotReady,
    NoPod,
    /// It is stopped for a new driver, a new layout or other maintenance.
    Paused,
    /// Its deploy label is held back until the toolkit is ready, as its pod could get no sandbox before.
    AwaitsToolkit,
    /// The same until the node has its first MIG layout.
    AwaitsLayout,
    UnknownRuntime,
    /// Its spec is faulty, and it never had a DaemonSet.
    NoDaemonSet,
    /// Someone else's plugin runs in its place.
    LeftToRival,
    /// Its claim could never be met, since the node has given all its GPUs to MIG or VFIO.
    NothingToClaim,
}

impl LinkState {
    /// Whether the node should have the component's pod.
    pub(crate) fn is_due(self) -> bool {
        !matches!(self, Self::LeftToRival | Self::NothingToClaim)
    }
}

impl NodeLink {
    pub(crate) fn pod<'a>(&self, entry: &'a NodeEntry) -> Option<&'a Pod> {
        entry.pods.get(self.pod?)
    }
}

/// Also changes the labels that the drivers' `assessment` has planned for the node.
pub(crate) fn assess(
    node: &Node,
    entry: &NodeEntry,
    stacks: &Stacks,
    claims: &Claims,
    assessment: &mut Assessment,
) -> NodeComponents {
    assessment.depends_on_other_pods |= stacks.resources.iter().any(|it| it.leftovers.has_plugin_on(entry));
    let is_held = |it: &ResourceStack| it.id.kind == ResourceKind::ClusterPolicy && !it.is_managed;
    if stacks.resources.iter().any(is_held) {
        leave_mig_alone(node, assessment);
    }
    if stacks.components.is_empty() || !assessment.has_gpu {
        return NodeComponents::default();
    }
    let mut patch = assessment.patch.take().map_or_else(NodePatch::default, |patch| *patch);
    let mut planned = patch.clone();
    assessment.awaited_components.iter().for_each(|components| components.label(node, false, &mut planned));
    let mut labels = labels_after(&planned, node);
    let toolkit = stacks.toolkit().filter(|_| is_on(&labels, deploy::CONTAINER_TOOLKIT));
    if toolkit.is_some() {
        let runtime = entry.runtime.map(|runtime| runtime.as_str());
        // With the deploy labels, in one patch.
        if assessment.awaited_components.is_none() {
            patch.label(node, keys::RUNTIME, runtime);
        }
        labels = labels.with(keys::RUNTIME, runtime);
    }

    let site =
        NodeSite { node, entry, stacks, claims, labels: &labels, hosts_machines: assessment.hosts_machines };
    let lacks_toolkit =
        toolkit.is_some_and(|toolkit| site.link(0, toolkit).is_some_and(|it| it.state != LinkState::Ready));
    let mut links = Vec::new();
    for (position, component) in stacks.components.iter().enumerate() {
        let Some((mut link, label)) = site.link(position, component).zip(component.deploy_label) else {
            continue;
        };
        assessment.depends_on_other_pods |= link.impact >= Some(Impact::NeedsGpusIdle);
        if component.is(deploy::MIG_MANAGER) {
            site.gate_layout(component, &mut link, assessment, &mut patch);
        }
        let kept_off = site.why_kept_off(component, &link, label, lacks_toolkit);
        let is_left = kept_off == Some(LinkState::LeftToRival);
        if component.plugin().is_some() {
            patch.label(node, keys::OTHER_PLUGIN, is_left.then_some("true"));
        }
        if let Some(state) = kept_off {
            // Beside a rival the deploy label is not set, since an earlier template may go by that alone. Nor is it
            // taken off, which the MIG manager would undo.
            patch.label(node, label, node.labels.get(label).filter(|_| is_left));
            link = NodeLink { state, is_outdated: false, ..link };
        }
        links.push(link);
    }
    let is_still_broken = |name: &&str| {
        links.iter().any(|it| stacks.components[it.component].name == *name && (it.state != LinkState::Ready))
    };
    let broken = broken_before(node).filter(is_still_broken).collect::<Vec<_>>().join(",");
    patch.annotate(node, keys::BROKEN_BEFORE, Some(&*broken).filter(|names| !names.is_empty()));
    assessment.patch = (!patch.is_empty()).then(|| Box::new(patch));
    assessment.lacks_component_pods = links.iter().any(|it| {
        (it.state == LinkState::NoPod && !it.is_tainted)
            || it.pod(entry).is_some_and(|pod| pod.awaits_kubelet)
    });
    NodeComponents { links: links.into() }
}

/// The components that did not work on the node, under settings that worked on others.
pub(super) fn broken_before(node: &Node) -> impl Iterator<Item = &str> {
    node.annotations.get(keys::BROKEN_BEFORE).into_iter().flat_map(|names| names.split(','))
}

/// Someone else's MIG manager would act on the default layout.
fn leave_mig_alone(node: &Node, assessment: &mut Assessment) {
    if let Some(patch) = &mut assessment.patch {
        patch.label(node, keys::MIG_CONFIG, node.labels.get(keys::MIG_CONFIG));
    }
    assessment.patch.take_if(|patch| patch.is_empty());
}

fn labels_after(patch: &NodePatch, node: &Node) -> Labels {
    if patch.is_empty() {
        return node.labels.clone();
    }
    let mut after = node.clone();
    patch.apply(&mut after);
    after.labels
}

fn is_paused(labels: &Labels, key: &str) -> bool {
    labels.get(key).is_some_and(|value| value.starts_with(deploy::ANY_PAUSE))
}

fn is_on(labels: &Labels, key: &str) -> bool {
    labels.is_true(key) || is_paused(labels, key)
}

struct NodeSite<'a> {
    node: &'a Node,
    entry: &'a NodeEntry,
    stacks: &'a Stacks,
    claims: &'a Claims,
    /// The labels that the node has once every deploy label that it is due has been set.
    labels: &'a Labels,
    hosts_machines: bool,
}

impl NodeSite<'_> {
    /// `None` if the component is not for this node.
    fn link(&self, position: usize, component: &Component) -> Option<NodeLink> {
        let label = component
            .deploy_label
            .filter(|label| is_on(self.labels, label) && !component.is_left_to_others)?;
        let mut link = NodeLink {
            component: position,
            state: LinkState::NoPod,
            is_outdated: false,
            rival: component.rivals.iter().position(|it| {
                it.scheduling.selects(&self.node.name, self.labels)
                    && it.scheduling.untolerated(self.node).is_none()
            }),
            is_tainted: false,
            impact: None,
            has_jobs: false,
            daemon_set: component.daemon_sets.iter().position(|it| self.is_selected_by(it, label)),
            pod: None,
        };
        match link.daemon_set {
            Some(index) => self.look_at_pod(&mut link, component, &component.daemon_sets[index]),
            None if component.fault.is_some() && component.daemon_sets.is_empty() => {
                link.state = LinkState::NoDaemonSet
            }
            None if label == deploy::CONTAINER_TOOLKIT && self.entry.runtime.is_none() => {
                link.state = LinkState::UnknownRuntime
            }
            None => return None,
        }
        if is_paused(self.labels, label) {
            link = NodeLink { state: LinkState::Paused, is_outdated: false, ..link };
        }
        Some(link)
    }

    fn is_selected_by(&self, daemon_set: &ComponentDaemonSet, deploy_label: &str) -> bool {
        let is_met = |it: &Requirement| {
            [deploy_label, keys::OTHER_PLUGIN].contains(&it.key()) || it.accepts(self.labels.get(it.key()))
        };
        daemon_set.scheduling.selects_by(&self.node.name, is_met)
    }

    fn look_at_pod(&self, link: &mut NodeLink, component: &Component, daemon_set: &ComponentDaemonSet) {
        link.is_tainted = daemon_set.scheduling.untolerated(self.node).is_some();
        let all = self.entry.pods.iter().enumerate();
        let its_own = all.filter_map(|(at, pod)| {
            Some((at, pod, pod.component.as_deref().filter(|it| daemon_set.has_made(it))?))
        });
        let Some((position, pod, details)) = its_own.min_by_key(|(_, pod, _)| pod.terminating) else {
            return;
        };
        link.pod = Some(position);
        link.state = if pod.ready && !pod.terminating { LinkState::Ready } else { LinkState::NotReady };
        if pod.terminating {
            return;
        }
        let of_settings =
            daemon_set.restart_for(pod, details, self.node).map(|it| it.max(component.impact()));
        let of_lists = daemon_set.compare_lists(pod, details).map(|lists| match lists {
            Lists::TooFew => Impact::RestartsPod,
            // A job's containers keep their list, and would come back from a restart without their GPUs.
            Lists::TooMany => Impact::NeedsGpusIdle,
        });
        link.impact = of_settings.max(of_lists);
        link.has_jobs = link.impact >= Some(Impact::NeedsGpusIdle) && self.has_jobs();
        // Lists that are only too many do no harm, and so keep no resource from being ready.
        link.is_outdated = of_settings.is_some() || (of_lists.is_some() && !(pod.ready && link.has_jobs));
    }

    fn has_jobs(&self) -> bool {
        self.entry.has_gpu_pod(self.claims) || (self.hosts_machines && self.entry.has_machine())
    }

    /// A new definition of the node's own layout is applied in a slot too, and not by a restart of the manager.
    fn gate_layout(
        &self,
        manager: &Component,
        link: &mut NodeLink,
        assessment: &mut Assessment,
        patch: &mut NodePatch,
    ) {
        let (node, labels) = (self.node, self.labels);
        let layouts = link.pod(self.entry).and_then(|pod| pod.component.as_ref()).map(|it| &*it.profiles);
        let is_redefined = link.is_outdated
            && assessment.governed_by().is_some()
            && self.stacks.resources[manager.resource].replaces_pods
            && link.daemon_set.zip(layouts.filter(|it| !it.is_empty())).is_some_and(|(index, layouts)| {
                matches!(manager.daemon_sets[index].profiles.compare(layouts, node), Difference::OwnProfile)
            });
        if is_redefined {
            (link.is_outdated, link.impact) = (false, None);
        }
        let is_tainted = self.stacks.startup_taints.iter().any(|key| node.has_taint(key));
        let has_served = node.labels.contains(deploy::DEVICE_PLUGIN) || self.entry.gpus_offered() > 0;
        let is_joining = (is_tainted || !has_served) && !assessment.standing.is_admitted();
        Layout { node, labels, manager, has_jobs: self.has_jobs(), is_joining, is_redefined }
            .settle(assessment, patch);
    }

    /// The MIG manager comes only once feature discovery has looked at the GPUs.
    fn awaits_layout(&self) -> bool {
        let can_come = self.labels.contains(deploy::MIG_MANAGER)
            || (self.stacks.deployable(deploy::GPU_FEATURE_DISCOVERY).is_some()
                && self.labels.is_true(deploy::GPU_FEATURE_DISCOVERY)
                && !self.labels.contains(keys::GPU_PRODUCT));
        can_come
            && self.stacks.deployable(deploy::MIG_MANAGER).is_some()
            && layout::awaited_before_jobs(self.labels).is_some()
    }

    /// A value that someone has paused is theirs to restore, so only `true` is ever taken off or held back.
    fn why_kept_off(
        &self,
        component: &Component,
        link: &NodeLink,
        label: &str,
        lacks_toolkit: bool,
    ) -> Option<LinkState> {
        if link.rival.is_some() && !self.had_own_plugin_first(label) {
            Some(LinkState::LeftToRival)
        } else if link.state == LinkState::Paused {
            None
        } else if component.holds_claim && self.has_nothing_to_claim(label) {
            Some(LinkState::NothingToClaim)
        } else {
            let is_joining = !self.node.labels.is_true(label);
            let awaits_layout = || label == deploy::DEVICE_PLUGIN && is_joining && self.awaits_layout();
            let awaits_toolkit = component.needs_toolkit && lacks_toolkit && is_joining;
            awaits_toolkit
                .then_some(LinkState::AwaitsToolkit)
                .or_else(|| awaits_layout().then_some(LinkState::AwaitsLayout))
        }
    }

    /// The validator makes do with a MIG device, and DCGM does not.
    fn has_nothing_to_claim(&self, deploy_label: &str) -> bool {
        let takes_mig = deploy_label == deploy::DRA_VALIDATOR;
        let slices = || self.entry.slices.iter();
        slices().any(|it| it.devices > 0)
            && !slices().any(|it| it.whole_gpus > 0 || (takes_mig && it.mig_devices > 0))
    }

    /// A plugin of ours that was there first may serve jobs, so it stays. Our DaemonSet is not created until the
    /// nodes that have a rival are labelled so, and a node that joins gets that label before any other.
    fn had_own_plugin_first(&self, deploy_label: &str) -> bool {
        let with_label = self.stacks.components.iter().filter(|component| component.is(deploy_label));
        is_on(&self.node.labels, deploy_label)
            && !self.node.labels.contains(keys::OTHER_PLUGIN)
            && with_label.flat_map(|it| &it.daemon_sets).any(|it| it.uid.is_some())
    }
}
