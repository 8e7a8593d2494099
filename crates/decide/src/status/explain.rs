//! Each node in words, for the kubectl plugin.

use gpu_driver_model::build::{Source, Start};
use gpu_driver_placement::Rank;
use gpu_driver_upgrade::Need;

use crate::components::{LinkState, OnNode, StackOutcome, describe, driver_is_missing, pods_in_vain};
use crate::drivers::{AssessedNode, Assessment, Driver, DriverIndex, Drivers, Facts};
use crate::report::{Link, NodeReport};

pub(crate) fn explain(facts: Facts, drivers: &Drivers, stacks: &StackOutcome) -> Vec<NodeReport> {
    let catalog = facts.catalog;
    let id = |driver: DriverIndex| catalog.drivers[driver].id.clone();
    let report = |assessed: AssessedNode| {
        let (assessment, wait) = (assessed.assessment, drivers.waits.of(&assessed.node.name));
        let on_node = stacks.nodes.get(&assessed.entry.name)?;
        let driver_pod = assessed.driver_pod();
        let in_vain = pods_in_vain(assessed, on_node, stacks.stacks, facts.store);
        Some(NodeReport {
            name: assessed.node.name.clone(),
            owner: assessment.owner.map(id),
            because: why_this_owner(facts, assessment),
            upgraded_by: assessment.upgraded_by.map(id),
            daemon_set: assessment.source.map(|index| catalog.daemon_sets[index].name.clone()),
            driver_pod: driver_pod
                .and_then(|pod| Some((pod.name.clone(), pod.driver.as_ref()?.image.clone()))),
            modules: modules(facts, assessed),
            state: assessment.standing.state(),
            need: assessment.need(),
            wait: wait.map(|wait| (wait.reason, wait.detail.clone())),
            ailment: ailment(facts, assessed),
            maintained_by: assessment.governed_by().map(id),
            tasks: assessment
                .governed_by()
                .iter()
                .flat_map(|it| drivers.upgrades[*it].planner.tasks_of(&assessed.node.name))
                .cloned()
                .collect(),
            since: wait.and_then(|wait| wait.since),
            chain: chain(assessed, stacks, OnNode::all(assessed, on_node, stacks.stacks).collect()),
            pods_in_vain: in_vain.into_iter().map(|pod| pod.path()).collect(),
        })
    };
    facts.all_nodes().filter_map(report).collect()
}

fn modules(facts: Facts, assessed: AssessedNode) -> Option<String> {
    let pod = assessed.driver_pod()?;
    let declined = |why: &str| Source::Declined(why.into()).to_string();
    if pod.driver.as_ref()?.has_build_cache {
        return match Start::of(assessed.node).filter(|start| start.pod == pod.uid) {
            Some(start) => Some(start.source.to_string()),
            None => pod.ready.then(|| declined("its entry point has not run the build cache's hook")),
        };
    }
    let driver = facts.catalog.drivers[assessed.assessment.owner?].description.as_ref()?;
    let is_older =
        driver.asks_for_build_cache().then_some("its pod is from before the build cache was turned on");
    driver.why_no_build_cache(&facts.store.site).or(is_older).map(declined)
}

fn ailment(facts: Facts, assessed: AssessedNode) -> Option<String> {
    let driver = assessed.assessment.governed_by().filter(|_| !assessed.assessment.standing.is_admitted())?;
    facts.catalog.drivers[driver].policy.ailment(&assessed.member())
}

fn chain(assessed: AssessedNode, stacks: &StackOutcome, components: Vec<OnNode>) -> Vec<Link> {
    if components.is_empty() {
        return Vec::new();
    }
    let components = components.into_iter().map(|at| Link {
        name: at.component.name.into(),
        is_ready: at.link.state == LinkState::Ready || !at.link.state.is_due(),
        is_outdated: at.link.is_outdated,
        detail: describe(stacks, at).detail,
    });
    // Machines get theirs under the names of models, which are not counted.
    let gpus = (!assessed.assessment.hosts_machines).then(|| gpus_link(assessed));
    [driver_link(assessed)].into_iter().chain(components).chain(gpus).collect()
}

fn driver_link(assessed: AssessedNode) -> Link {
    let is_ready = !driver_is_missing(assessed);
    let detail = match assessed.driver_pod() {
        Some(pod) if is_ready => format!("pod {}", pod.name),
        Some(pod) => pod.why_not_ready(),
        None if is_ready && assessed.assessment.hosts_machines => "its GPUs are for virtual machines".into(),
        None if is_ready => "it is due no driver pod, so the host must have the driver".into(),
        None => "it has no driver pod".into(),
    };
    Link { name: "driver".into(), is_ready, is_outdated: assessed.assessment.need() != Need::None, detail }
}

fn gpus_link(assessed: AssessedNode) -> Link {
    let in_slices: usize = assessed.entry.slices.iter().map(|slice| slice.devices).sum();
    let (is_ready, detail) = match (assessed.node.allocatable_gpus, in_slices) {
        (0, 0) => (false, "none is allocatable".into()),
        (0, devices) => (true, format!("{devices} in its ResourceSlices")),
        (allocatable, _) => (true, format!("{allocatable} allocatable")),
    };
    Link { name: "gpus".into(), is_ready, is_outdated: false, detail }
}

fn why_this_owner(facts: Facts, assessment: &Assessment) -> String {
    let owner = assessment.owner.map(|owner| &facts.catalog.drivers[owner]);
    let because = match owner {
        _ if !assessment.has_gpu => "the node has no GPU label".into(),
        _ if !assessment.contested_by.is_empty() => {
            let names = facts.catalog.names(&assessment.contested_by);
            format!("several drivers select it, so it keeps what it has: {names}")
        }
        Some(owner) => why_it_owns(owner),
        None => {
            let closed_gate = facts.config.gate.closed_because();
            closed_gate.unwrap_or("no usable driver selects it, and there is no default").into()
        }
    };
    match owner.filter(|_| !assessment.is_due_pod).map(|owner| owner.kind.deploy_label()) {
        Some(label) => format!("{because}; it gets no driver pod, because {label} is not to be true on it"),
        None => because,
    }
}

fn why_it_owns(driver: &Driver) -> String {
    if let Some(fault) = &driver.fault {
        return format!("it stays with its driver while that is not in order: {}", fault.detail);
    }
    let selector = driver.claimant.selects.selector();
    match driver.claimant.rank {
        Rank::Default => "no other driver selects it, and this is the default".into(),
        Rank::Policy => "no NVIDIADriver selects it, and the ClusterPolicy runs a driver of its own".into(),
        _ if selector.is_empty() => "the driver selects it".into(),
        _ => format!("the driver selects {selector}"),
    }
}
