//! Checks of the nodes: their discovery labels, operating systems and container runtimes.

use std::collections::BTreeSet;

use gpu_driver_api::Reason;
use gpu_driver_api::keys::{self, deploy, nfd};
use gpu_driver_decide::{NodeReport, ResourceId, ResourceKind};
use gpu_driver_model::Node;
use gpu_driver_placement::{Pool, Split, has_discovery_labels, has_gpu};
use gpu_driver_render::components::Runtime;
use gpu_driver_render::{Driver, Recipe};

use super::rehearsal::Rehearsal;
use super::remark::{Checked, Remark, Verdict, by_cause, or_ok};
use super::survey::Survey;
use crate::output::count;

const NVIDIAS_IMAGE: &str = "nvcr.io/nvidia/driver:";
/// How the OS tags of that image start, as far as is known. The registry is not asked.
const NVIDIAS_SYSTEMS: [&str; 4] = ["ubuntu", "rhel", "rhcos", "rocky"];

pub(super) fn discovery(survey: &Survey) -> Checked {
    let nodes = survey.nodes.as_ref()?;
    let gpu_nodes = nodes.iter().filter(|node| has_gpu(node)).count();
    if !nodes.iter().any(has_discovery_labels) && gpu_nodes == 0 {
        let reason = Reason::NfdLabelsMissing;
        let message = "no node has discovery labels, and none is labelled by hand";
        return Ok(vec![Remark::new(Verdict::Problem, message, reason.advice())]);
    }
    let troubles = nodes.iter().filter_map(|node| Some((discovery_trouble(node)?, node.name.as_str())));
    let mut remarks: Vec<_> = by_cause(troubles)
        .map(|((trouble, fix), nodes)| Remark::new(Verdict::Warning, format!("{nodes}: {trouble}"), fix))
        .collect();
    if gpu_nodes == 0 {
        let message = format!("no node has the label {}, so none counts as a GPU node", nfd::GPU[0]);
        remarks.push(Remark::new(Verdict::Warning, message, CONFIGURE_DISCOVERY));
    }
    or_ok(remarks, format!("{} labelled by Node Feature Discovery", count(gpu_nodes, "GPU node")))
}

const CONFIGURE_DISCOVERY: &str = "Give Node Feature Discovery the values in \
    charts/node-feature-discovery-values.yaml, and have its worker tolerate the GPU nodes' taints.";

fn discovery_trouble(node: &Node) -> Option<(&'static str, &'static str)> {
    // Such as `pci-0302_10de_2330.present`, which other settings of `deviceLabelFields` give.
    let names_nvidia = |(key, _): (&str, &str)| {
        let fields = key.strip_prefix(nfd::PREFIX).and_then(|name| name.strip_prefix("pci-"));
        fields.is_some_and(|fields| fields.split(['_', '.']).any(|field| field == "10de"))
    };
    let shows_gpu = node.allocatable_gpus > 0
        || node.labels.contains(keys::GPU_PRODUCT)
        || node.labels.iter().filter(|(_, value)| *value == "true").any(names_nvidia);
    match (has_gpu(node), has_discovery_labels(node)) {
        (false, _) if shows_gpu => Some((
            "there seems to be a GPU, but no label that the operator reads says so",
            CONFIGURE_DISCOVERY,
        )),
        (true, false) => Some((
            "no discovery labels, so neither MIG nor MPS is set up",
            "Run Node Feature Discovery there, or do without it and set `gfd.enabled=false`.",
        )),
        _ => None,
    }
}

pub(super) fn operating_systems(survey: &Survey, rehearsal: &Rehearsal) -> Checked {
    let pods = || survey.pods.iter().flatten();
    let owners: BTreeSet<_> = rehearsal.gpu_nodes.iter().filter_map(|(_, it)| it.owner.as_ref()).collect();
    let recipes: Vec<_> =
        owners.into_iter().filter_map(|id| Some((id, recipe(survey, rehearsal, id)?))).collect();
    let (mut tags, mut troubles) = (BTreeSet::new(), Vec::new());
    for (node, report) in &rehearsal.gpu_nodes {
        let is_due_pod = node.labels.get(deploy::DRIVER).is_none_or(|value| value == "true");
        let recipe = recipes.iter().find(|(id, _)| report.owner.as_ref() == Some(id) && is_due_pod);
        let Some((_, recipe)) = recipe else { continue };
        let tag = Pool::of(node, Split::Os).unwrap_or_default().os_tag;
        let pod = report.driver_pod.as_ref().and_then(|(name, _)| pods().find(|pod| pod.name == *name));
        let trouble = match pod.and_then(|pod| Some((pod.ready, pod.driver.as_deref()?))) {
            Some((_, driver)) if driver.pull_failed => Some(OsTrouble::NotPulled(driver.image.clone())),
            Some((true, _)) => None,
            _ if recipe.suits_any_os() => None,
            _ if tag.is_empty() => Some(OsTrouble::Unknown(node.os_image.clone())),
            _ if NVIDIAS_SYSTEMS.iter().any(|system| tag.starts_with(system)) => None,
            _ => recipe.image().starts_with(NVIDIAS_IMAGE).then(|| OsTrouble::NotNvidias(tag.clone())),
        };
        troubles.extend(trouble.map(|trouble| (trouble, node.name.as_str())));
        tags.extend((!recipe.suits_any_os() && !tag.is_empty()).then_some(tag));
    }
    let all_is_well = match Vec::from_iter(tags).join(", ") {
        tags if tags.is_empty() => "no node needs a driver image that goes by its OS".into(),
        tags => format!("the driver image needs a tag for each of: {tags}; the registry was not asked"),
    };
    or_ok(by_cause(troubles.into_iter()).map(|(trouble, nodes)| trouble.remark(&nodes)), all_is_well)
}

fn recipe(survey: &Survey, rehearsal: &Rehearsal, id: &ResourceId) -> Option<Recipe> {
    let resources = &rehearsal.resources;
    let driver = if id.kind == ResourceKind::NvidiaDriver {
        let named = resources.drivers.iter().find(|it| it.object.metadata.name.as_ref() == Some(&id.name))?;
        Driver::of_nvidia_driver(&named.object, "/")
    } else {
        let (policy, site) = (resources.policy()?, survey.site());
        Driver::of_policy_driver(policy, "/", &site.fallbacks)
            .or_else(|_| Driver::of_policy_driver(policy, "/", &site.default_images))
    };
    Some(driver.ok()?.recipe)
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum OsTrouble {
    NotPulled(String),
    Unknown(String),
    NotNvidias(String),
}

impl OsTrouble {
    fn remark(self, nodes: &str) -> Remark {
        match self {
            Self::NotPulled(image) => Remark::new(
                Verdict::Problem,
                format!("{nodes}: the pod of {image} cannot pull an image"),
                format!(
                    "{} If only the OS part of the tag is wrong, set `osTag`.",
                    Reason::ImagePullFailed.advice()
                ),
            ),
            Self::Unknown(os) => Remark::new(
                Verdict::Problem,
                format!("{nodes}: no image tag is known for the OS {os:?}"),
                format!(
                    "{} If the OS brings its own driver, set `driver.enabled=false`.",
                    Reason::UnknownOs.advice()
                ),
            ),
            Self::NotNvidias(tag) => Remark::new(
                Verdict::Warning,
                format!("{nodes}: NVIDIA's driver image may have no tag that ends in -{tag}"),
                "Look the tag up. Without it, set `repository` to an image for this OS, or install the driver on \
                 the hosts and set `driver.enabled=false`.",
            ),
        }
    }
}

pub(super) fn runtimes(rehearsal: &Rehearsal) -> Checked {
    let cdi = rehearsal.resources.policy().and_then(|policy| policy.spec.cdi.as_ref());
    let policy_uses_cdi = cdi.is_none_or(|cdi| cdi.enabled != Some(false));
    let with_components = || rehearsal.gpu_nodes.iter().filter(|(_, report)| !report.chain.is_empty());
    let troubles = with_components().filter_map(|(node, report)| {
        Some(((runtime_trouble(node, report, policy_uses_cdi)?, &node.runtime), node.name.as_str()))
    });
    let remarks = by_cause(troubles).map(|((trouble, runtime), nodes)| trouble.remark(&nodes, runtime));
    let in_use: BTreeSet<_> = with_components().map(|(node, _)| node.runtime.as_str()).collect();
    let all_is_well = match Vec::from_iter(in_use).join(", ") {
        runtimes if runtimes.is_empty() => "no node is due a component".into(),
        runtimes => format!("going by its version, each runtime will do: {runtimes}"),
    };
    or_ok(remarks, all_is_well)
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum RuntimeTrouble {
    UnknownToToolkit,
    NoCdiForPlugin,
    NoCdiForDra,
    CdiMayBeOff,
}

/// A node does not report its runtime's settings, so this goes by what each version has by default.
fn runtime_trouble(node: &Node, report: &NodeReport, policy_uses_cdi: bool) -> Option<RuntimeTrouble> {
    const FIRST_WITH_CDI: (u32, u32) = (1, 7);
    const FIRST_WITH_CDI_ON: (u32, u32) = (2, 0);
    let has = |component: &str| report.chain.iter().any(|link| link.name == component);
    let (has_dra, has_toolkit) = (has("draDriver"), has("toolkit"));
    let needs_cdi = has_dra || (has("devicePlugin") && policy_uses_cdi);
    match Runtime::of(&node.runtime, &node.kubelet_version, &node.labels) {
        None if has_toolkit => Some(RuntimeTrouble::UnknownToToolkit),
        _ if !needs_cdi => None,
        Some(Runtime::CriO) => None,
        None | Some(Runtime::Docker) => (!has_toolkit).then_some(RuntimeTrouble::CdiMayBeOff),
        Some(_) => match version_of(&node.runtime)? {
            version if version < FIRST_WITH_CDI && has_dra => Some(RuntimeTrouble::NoCdiForDra),
            version if version < FIRST_WITH_CDI => Some(RuntimeTrouble::NoCdiForPlugin),
            // The toolkit turns it on.
            version => (version < FIRST_WITH_CDI_ON && !has_toolkit).then_some(RuntimeTrouble::CdiMayBeOff),
        },
    }
}

/// The first two numbers of `containerd://1.7.2-k3s1`.
fn version_of(runtime: &str) -> Option<(u32, u32)> {
    let mut numbers = runtime.split_once("://")?.1.trim_start_matches('v').split(['.', '-', '+']);
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

impl RuntimeTrouble {
    fn remark(self, nodes: &str, runtime: &str) -> Remark {
        let (verdict, trouble, fix) = match self {
            Self::UnknownToToolkit => (
                Verdict::Problem,
                "is no runtime that the toolkit can set up",
                Reason::UnknownRuntime.advice(),
            ),
            Self::NoCdiForPlugin => (
                Verdict::Problem,
                "has no CDI, through which the device plugin hands out GPUs",
                "Upgrade containerd to 1.7 or later, or set `cdi.enabled=false`.",
            ),
            Self::NoCdiForDra => (
                Verdict::Problem,
                "has no CDI, which the DRA driver needs",
                "Upgrade containerd to 2.0 or later.",
            ),
            Self::CdiMayBeOff => (
                Verdict::Warning,
                "may have CDI off, and no toolkit of this operator turns it on",
                "Check that the runtime's configuration turns it on; for containerd 1.7, `enable_cdi = true`.",
            ),
        };
        Remark::new(verdict, format!("{nodes}: {runtime:?} {trouble}"), fix)
    }
}
