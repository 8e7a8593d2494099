//! The metrics of NVIDIA's operator, and ours by driver, state, reason and component.

mod gpus;

use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use gpu_driver_api::{Attention, Reason, UpgradeState};
use gpu_driver_decide::{DriverReport, Overview, ResourceId};
use gpu_driver_upgrade::Transition;
use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use self::gpus::{Labels, LostGpuTime};

pub(crate) struct Metrics {
    /// The last decision, and when everything was last found ready.
    last: Mutex<(Overview, i64)>,
    decisions: Counter<u64, AtomicU64>,
    unready_decisions: Counter<u64, AtomicU64>,
    nodes_assessed: Counter<u64, AtomicU64>,
    out_of_service: Family<Labels, Histogram>,
    maintenance: Family<Labels, Counter>,
    lost_gpu_time: Mutex<LostGpuTime>,
}

fn all_ready(overview: &Overview) -> bool {
    overview.configured && overview.drivers.values().all(|driver| driver.ready != Some(false))
}

impl Metrics {
    pub(crate) fn new() -> Self {
        Self {
            last: Mutex::default(),
            decisions: Counter::default(),
            unready_decisions: Counter::default(),
            nodes_assessed: Counter::default(),
            maintenance: Family::default(),
            lost_gpu_time: Mutex::default(),
            // From ten seconds to nearly two days.
            out_of_service: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(10.0, 2.0, 15))
            }),
        }
    }

    pub(crate) fn decided(&self, overview: Overview, nodes_assessed: usize) {
        self.nodes_assessed.inc_by(nodes_assessed as u64);
        self.decisions.inc();
        self.unready_decisions.inc_by((!all_ready(&overview)).into());
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        for gone in last.0.drivers.keys().filter(|driver| !overview.drivers.contains_key(driver)) {
            self.out_of_service.remove(&vec![("driver", gone.to_string())]);
        }
        let last_success =
            if all_ready(&overview) || all_ready(&last.0) { Timestamp::now().as_second() } else { last.1 };
        let out_of_service = overview.drivers.iter().map(|(id, it)| (id, it.gpus_out_of_service as u64));
        self.lost_gpu_time
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .update(out_of_service, Instant::now());
        *last = (overview, last_success);
    }

    pub(crate) fn transition(&self, driver: &ResourceId, transition: &Transition) {
        if let Some(held) = transition.out_of_service {
            self.out_of_service
                .get_or_create(&vec![("driver", driver.to_string())])
                .observe(held.as_secs_f64());
        }
        let outcome = match transition.state {
            UpgradeState::Done => "done",
            UpgradeState::Failed => "failed",
            _ => return,
        };
        for task in &transition.tasks {
            self.maintenance
                .get_or_create(&vec![("kind", task.kind().into()), ("outcome", outcome.into())])
                .inc();
        }
    }

    /// The text of `/metrics`. A replica that is not leading knows nothing, and reports zeros so that sums stay right.
    pub(crate) fn render(&self, leading: bool) -> String {
        let (overview, last_success) = if leading {
            self.last.lock().unwrap_or_else(PoisonError::into_inner).clone()
        } else {
            Default::default()
        };
        let mut registry = Registry::default();
        registry.register("gpu_operator_reconciliation", "Decisions made", self.decisions.clone());
        registry.register(
            "gpu_operator_reconciliation_failed",
            "Decisions that found something not ready",
            self.unready_decisions.clone(),
        );
        registry.register(
            "gpu_driver_node_out_of_service_seconds",
            "Time from a node's cordon to its release",
            self.out_of_service.clone(),
        );
        registry.register(
            "gpu_driver_nodes_assessed",
            "Nodes that decisions have looked at",
            self.nodes_assessed.clone(),
        );
        registry.register(
            "gpu_driver_maintenance",
            "Reboots, repair steps, MIG layouts and switches, by how their node's maintenance ended",
            self.maintenance.clone(),
        );
        add_totals(&mut registry, &overview, last_success, leading);
        add_drivers(&mut registry, &overview);
        add_components(&mut registry, &overview);
        let mut lost_gpu_time = self.lost_gpu_time.lock().unwrap_or_else(PoisonError::into_inner);
        if !leading {
            *lost_gpu_time = LostGpuTime::default();
        }
        gpus::add(&mut registry, overview, &lost_gpu_time);
        let mut text = String::new();
        _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }
}

fn add_totals(registry: &mut Registry, overview: &Overview, last_success: i64, leading: bool) {
    let sum = |count: fn(&DriverReport) -> usize| {
        overview.drivers.values().filter(|driver| driver.automatic).map(count).sum::<usize>() as i64
    };
    // A first install can fail without automatic upgrades too.
    let failed = sum(|driver| driver.tally.failed - driver.tally.failed_installs)
        + overview.drivers.values().map(|driver| driver.tally.failed_installs).sum::<usize>() as i64;
    let status = if overview.configured { all_ready(overview).into() } else { -i64::from(leading) };
    // There is no periodic reconciliation, so while all is ready the last success is now.
    let last_success = if all_ready(overview) { Timestamp::now().as_second() } else { last_success };
    let toolkit_failed = overview.toolkit == Some(false);
    for (name, help, value) in [
        ("driver_auto_upgrade_enabled", "1 if any driver has automatic upgrades on", sum(|_| 1).min(1)),
        (
            "nodes_upgrades_in_progress",
            "Nodes admitted to an upgrade, failed ones included",
            sum(|driver| driver.tally.upgrading + driver.tally.failed - driver.tally.failed_installs),
        ),
        (
            "nodes_upgrades_done",
            "Nodes in upgrade-done",
            sum(|driver| driver.states.get(&UpgradeState::Done).copied().unwrap_or(0)),
        ),
        ("nodes_upgrades_failed", "Nodes whose upgrade or first install has failed", failed),
        ("nodes_upgrades_pending", "Nodes queued for an upgrade", sum(|driver| driver.tally.waiting)),
        (
            "nodes_upgrades_available",
            "Nodes that the budgets would still admit",
            sum(|driver| driver.tally.slots),
        ),
        ("gpu_nodes_total", "Nodes with a GPU", overview.gpu_nodes as i64),
        (
            "reconciliation_status",
            "1 if every driver is ready, 0 if not, -1 with no ClusterPolicy or GPUCluster",
            status,
        ),
        ("reconciliation_last_success_ts_seconds", "When every driver was last ready", last_success),
        (
            "reconciliation_has_nfd_labels",
            "1 if any node has discovery labels",
            overview.has_discovery_labels.into(),
        ),
        (
            "openshift_driver_toolkit_enabled",
            "1 if used, 0 if not asked for, -1 if it cannot be used",
            overview.toolkit.map_or(0, |used| if used { 1 } else { -1 }),
        ),
        (
            "openshift_driver_toolkit_nfd_too_old",
            "1 if a node lacks the label for its RHCOS build",
            overview.rhcos_label_missing.into(),
        ),
        (
            "openshift_driver_toolkit_imagestream_missing",
            "1 if the ImageStream does not exist",
            (toolkit_failed && !overview.has_image_stream).into(),
        ),
        (
            "openshift_driver_toolkit_imagestream_broken",
            "1 if the ImageStream has no usable tag",
            (toolkit_failed && overview.has_image_stream).into(),
        ),
        (
            "openshift_driver_toolkit_rhcos_tags_missing",
            "1 if some node's build has no image",
            overview.rhcos_image_missing.into(),
        ),
    ] {
        let gauge = Gauge::<i64>::default();
        gauge.set(value);
        registry.register(format!("gpu_operator_{name}"), help, gauge);
    }
}

fn add_drivers(registry: &mut Registry, overview: &Overview) {
    let mut family = |name, help| {
        let family = Family::<Labels, Gauge>::default();
        registry.register(name, help, family.clone());
        family
    };
    let ready = family("gpu_driver_ready", "1 if the driver is ready");
    let halted = family("gpu_driver_rollout_halted", "1 if the rollout has halted or been rolled back");
    let nodes = family("gpu_driver_nodes", "Nodes by upgrade state");
    let unhealthy = family("gpu_driver_nodes_unhealthy", "Nodes with a sick GPU");
    let waiting = family("gpu_driver_nodes_waiting", "Unfinished nodes by what they wait for");
    let need_repair =
        family("gpu_driver_nodes_blocked", "Nodes that wait for a person to remove an obstacle");
    let need_decision =
        family("gpu_driver_nodes_held", "Nodes that wait, as someone has chosen, with no end");
    let versions =
        family("gpu_driver_nodes_by_version", "Nodes by the version of the driver that runs on them");
    for (id, report) in &overview.drivers {
        let set = |family: &Family<Labels, Gauge>, more: Option<(&'static str, &str)>, value: usize| {
            let labels = [("driver", id.to_string())]
                .into_iter()
                .chain(more.map(|(name, value)| (name, value.to_owned())));
            family.get_or_create(&labels.collect()).set(value as i64);
        };
        report.ready.into_iter().for_each(|is_ready| set(&ready, None, is_ready.into()));
        set(&halted, None, report.halted.into());
        set(&unhealthy, None, report.unhealthy_nodes);
        for state in UpgradeState::ALL {
            set(&nodes, Some(("state", state.as_str())), report.states.get(state).copied().unwrap_or(0));
        }
        for (version, count) in &report.versions {
            set(&versions, Some(("version", version)), *count);
        }
        for (reason, count) in &report.need_attention {
            let family = if reason.attention() == Attention::Repair { &need_repair } else { &need_decision };
            set(family, Some(("reason", reason.as_str())), *count);
        }
        for (reason, count) in &report.reasons {
            set(&waiting, Some(("reason", Reason::as_str(*reason))), *count);
        }
    }
}

fn add_components(registry: &mut Registry, overview: &Overview) {
    let (nodes, failing) = (Family::<Labels, Gauge>::default(), Family::<Labels, Gauge>::default());
    for report in &overview.components {
        let labels = vec![("resource", report.resource.to_string()), ("component", report.name.into())];
        failing.get_or_create(&labels).set(report.is_failing.into());
        for (state, count) in
            [("desired", report.desired), ("ready", report.ready), ("updated", report.updated)]
        {
            nodes.get_or_create(&[labels.clone(), vec![("state", state.into())]].concat()).set(count as i64);
        }
    }
    registry.register(
        "gpu_driver_component_nodes",
        "Nodes that should run the component, and those on which it is ready and updated",
        nodes,
    );
    registry.register(
        "gpu_driver_component_failing",
        "1 if the component is refused, or is not ready somewhere for a cause of its own",
        failing,
    );
}
