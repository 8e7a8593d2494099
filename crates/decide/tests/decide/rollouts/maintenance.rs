//! Reboots, repairs, MIG layouts and switches of workload.

use std::collections::BTreeMap;

use gpu_driver_api::keys::{self, deploy};
use gpu_driver_api::{Reason, Remedy};
use gpu_driver_decide::{Input, Update};
use gpu_driver_model::{NodeCondition, Second};
use gpu_driver_upgrade::{LogEntry, Task};
use jiff::SignedDuration;
use serde_json::{Value, from_value, json};

use super::Fleet;

/// What was seen on the way to rest.
#[derive(Debug, Default)]
struct Seen {
    most_cordoned: usize,
    cordons: BTreeMap<String, usize>,
}

fn component() -> Value {
    json!({"repository": "registry.example", "image": "it", "version": "1", "enabled": true})
}

fn fleet(nodes: usize, policy: Value, mut sections: Value) -> Fleet {
    sections["devicePlugin"] = json!({});
    let mut fleet = Fleet::with_components(nodes, json!({"version": "1", "upgradePolicy": policy}), sections);
    for name in fleet.names() {
        fleet.sim.edit_node(&name, |node| (node.boot_id, node.allocatable_gpus) = ("f".repeat(32), 8));
        fleet.add_job(&name, true);
    }
    fleet.rest();
    fleet
}

impl Fleet {
    fn names(&self) -> Vec<String> {
        self.sim.objects().nodes.keys().cloned().collect()
    }

    fn ask(&mut self, name: &str, key: &str, value: &str) {
        self.sim.edit_node(name, |node| node.annotations = node.annotations.with(key, Some(value)));
    }

    fn cordoned(&self) -> Vec<String> {
        self.names().into_iter().filter(|name| self.node(name).unschedulable).collect()
    }

    /// `meddle` is called after every step.
    fn watch_with(&mut self, mut meddle: impl FnMut(&mut Self)) -> Seen {
        self.now += SignedDuration::from_secs(1);
        let (mut seen, mut before) = (Seen::default(), self.cordoned());
        for _ in 0..1000 {
            meddle(self);
            let has_moved = self.step() || self.sim.run_kubelets();
            let now = self.cordoned();
            now.iter()
                .filter(|it| !before.contains(it))
                .for_each(|it| *seen.cordons.entry(it.clone()).or_default() += 1);
            (seen.most_cordoned, before) = (seen.most_cordoned.max(now.len()), now);
            if !has_moved {
                return seen;
            }
        }
        panic!("it never rests");
    }

    fn watch(&mut self) -> Seen {
        self.watch_with(|_| ())
    }

    fn waits_for(&mut self, name: &str) -> Option<Reason> {
        Some(self.sim.explain(self.now).into_iter().find(|it| it.name == name)?.wait?.0)
    }

    fn log(&self, name: &str) -> Vec<(Vec<Task>, String)> {
        let outcome = |entry: &LogEntry| entry.outcome.split(':').next().unwrap_or_default().to_owned();
        LogEntry::all(self.node(name)).iter().map(|entry| (entry.tasks.clone(), outcome(entry))).collect()
    }

    fn has_had(&self, name: &str, tasks: &[Task]) -> bool {
        self.log(name) == [(tasks.to_vec(), "Done".into())] && !self.node(name).unschedulable
    }

    /// As its validator's pod does.
    fn report(&mut self, name: &str, remedy: Remedy) {
        let is_validator = |pod: &gpu_driver_model::Pod| pod.name.starts_with("nvidia-operator-validator");
        for mut pod in self.pods(name).into_iter().filter(is_validator) {
            pod.component.as_mut().unwrap().gpu_fault = Some(Box::new((remedy, "GPU 3: XID 48".into())));
            self.sim.apply(Input::Pods(Update::Applied(pod)));
        }
    }

    fn raise(&mut self, name: &str, condition: &str, holds: bool, reason: &str) {
        let mut raised = NodeCondition::new(condition, holds, Second::of(self.now));
        raised.reason = reason.into();
        self.sim.edit_node(name, |node| node.conditions = [raised].into());
    }

    fn sickness(&self, name: &str) -> Option<&str> {
        self.node(name).sickness.as_ref().filter(|it| it.is_certain).map(|it| &*it.message)
    }

    fn paused_labels(&self, name: &str) -> usize {
        self.node(name).labels.iter().filter(|(_, value)| value.contains(deploy::ANY_PAUSE)).count()
    }
}

fn with_mig(nodes: usize, policy: Value) -> Fleet {
    let mut fleet = fleet(nodes, policy, json!({"migManager": {}}));
    fleet.names().iter().for_each(|name| fleet.label(name, keys::MIG_CAPABLE, "true"));
    assert_eq!(fleet.watch().most_cordoned, 0);
    fleet
}

#[test]
fn a_driver_a_reboot_and_a_layout_cost_each_node_one_drain() {
    let mut fleet = with_mig(4, json!({"paused": true}));
    for name in fleet.names() {
        fleet.ask(&name, keys::REBOOT, "true");
        fleet.label(&name, keys::MIG_CONFIG, "all-1g.10gb");
    }
    fleet.store(json!({"version": "2"}));
    assert_eq!((fleet.watch().most_cordoned, fleet.waits_for("gpu-0")), (0, Some(Reason::Paused)));
    assert_eq!(fleet.node("gpu-0").annotations.get(keys::MIG_GRANTED), Some(""));

    fleet.store(json!({"upgradePolicy": {}}));
    let seen = fleet.watch();
    assert_eq!((seen.most_cordoned, Vec::from_iter(seen.cordons.into_values())), (1, vec![1; 4]));
    assert_eq!((fleet.versions(), fleet.jobs()), (vec!["2"; 4], 0));
    for name in fleet.names() {
        assert!(
            fleet.has_had(&name, &[Task::Reboot, Task::Layout("all-1g.10gb".into())]),
            "{:?}",
            fleet.log(&name)
        );
        let node = fleet.node(&name);
        assert!(node.boot_id != "f".repeat(32) && !node.annotations.contains(keys::REBOOT));
        assert_eq!(fleet.paused_labels(&name), 0);
    }
}

#[test]
fn a_request_for_a_past_boot_or_in_unknown_words_reboots_nothing() {
    let mut fleet = fleet(3, json!({}), json!({}));
    fleet.ask("gpu-0", keys::REBOOT, "0e0e0e0e-0e0e-0e0e-0e0e-0e0e0e0e0e0e");
    fleet.ask("gpu-1", keys::REBOOT, "soon");
    fleet.ask("gpu-2", keys::REBOOT, "false");
    assert_eq!((fleet.watch().most_cordoned, fleet.jobs()), (0, 3));
    assert!(!fleet.node("gpu-0").annotations.contains(keys::REBOOT));
    assert_eq!([fleet.waits_for("gpu-1"), fleet.waits_for("gpu-2")], [Some(Reason::BadRequest), None]);

    fleet.ask("gpu-0", keys::REBOOT, "FFFFFFFF-FFFF-FFFF-FFFF-FFFFFFFFFFFF");
    fleet.watch();
    assert!(fleet.has_had("gpu-0", &[Task::Reboot]));
}

#[test]
fn without_automatic_upgrades_work_waits_until_the_node_is_idle() {
    let mut fleet = with_mig(2, json!({"autoUpgrade": false}));
    fleet.ask("gpu-0", keys::REBOOT, "true");
    fleet.label("gpu-1", keys::MIG_CONFIG, "all-1g.10gb");
    assert_eq!((fleet.watch().most_cordoned, fleet.jobs()), (0, 2));
    for name in fleet.names() {
        assert!(fleet.waits_for(&name).is_some());
        fleet.pods(&name).into_iter().filter(|it| it.requests_gpu).for_each(|job| fleet.sim.remove_pod(job));
    }
    fleet.watch();
    assert!(
        fleet.has_had("gpu-0", &[Task::Reboot])
            && fleet.has_had("gpu-1", &[Task::Layout("all-1g.10gb".into())])
    );
}

#[test]
fn a_node_that_does_not_come_back_fails_and_stops_the_other_reboots() {
    let mut fleet = fleet(8, json!({}), json!({}));
    ["gpu-0", "gpu-1"].iter().for_each(|name| fleet.ask(name, keys::REBOOT, "true"));
    let stays_down = |fleet: &mut Fleet| {
        if fleet.pods("gpu-0").iter().any(|pod| pod.name.starts_with("gpu-driver-reboot")) {
            fleet.sim.edit_node("gpu-0", |node| (node.not_ready, node.boot_id) = (true, "f".repeat(32)));
        }
    };
    fleet.watch_with(stays_down);
    assert_eq!(fleet.waits_for("gpu-0"), Some(Reason::Rebooting));
    fleet.now += SignedDuration::from_mins(31);
    fleet.watch();
    let waits = [fleet.waits_for("gpu-0"), fleet.waits_for("gpu-1")];
    assert_eq!(waits, [Some(Reason::RebootTimedOut), Some(Reason::MaintenanceHalted)]);

    fleet.sim.edit_node("gpu-0", |node| (node.not_ready, node.boot_id) = (false, "e".repeat(32)));
    let mut driver = fleet.pods("gpu-0").into_iter().find(|pod| pod.is_driver()).unwrap();
    driver.driver.as_mut().unwrap().all_restarts += 1;
    fleet.sim.apply(Input::Pods(Update::Applied(driver)));
    fleet.sim.resume_kubelets();
    fleet.watch();
    assert!(
        fleet.has_had("gpu-0", &[Task::Reboot]) && fleet.has_had("gpu-1", &[Task::Reboot]),
        "{:?}",
        fleet.log("gpu-0")
    );
}

#[test]
fn by_default_a_sick_gpu_is_only_reported() {
    let mut fleet = fleet(6, json!({}), json!({}));
    fleet.report("gpu-0", Remedy::Reset);
    fleet.raise("gpu-1", "SysLogsXIDError", true, "");
    fleet.raise("gpu-2", "AcceleratedHardwareReady", false, "NvidiaXID79Error");
    fleet.raise("gpu-3", "AcceleratedHardwareReady", false, "DCGMError");
    fleet.raise("gpu-4", "GpuDcgmConnectivityFailure", true, "");
    assert_eq!((fleet.watch().most_cordoned, fleet.jobs()), (0, 6));
    assert_eq!(fleet.sickness("gpu-0"), Some("GPU 3: XID 48; reset the GPU"));
    let named: Vec<_> = fleet.status().unhealthy_nodes.iter().map(|it| [&*it.node, &*it.reason]).collect();
    assert_eq!(named, [["gpu-0", "Reset"], ["gpu-1", "Reboot"], ["gpu-2", "Reboot"]]);

    fleet.raise("gpu-1", "SysLogsXIDError", false, "");
    fleet.ask("gpu-0", keys::REPAIR, "true");
    fleet.watch();
    assert!(fleet.has_had("gpu-0", &[Task::Repair(Remedy::Reset)]), "{:?}", fleet.log("gpu-0"));
    assert_eq!([fleet.sickness("gpu-0"), fleet.sickness("gpu-1")], [None; 2]);
}

#[test]
fn sick_nodes_count_as_unavailable_but_leave_one_slot() {
    for (sick, at_once) in [(0, 3), (1, 2), (3, 1)] {
        let mut fleet = fleet(8, json!({"maxParallelUpgrades": 0, "maxUnavailable": 3}), json!({}));
        (0..sick).for_each(|node| fleet.report(&format!("gpu-{node}"), Remedy::Reset));
        (3..8).for_each(|node| fleet.ask(&format!("gpu-{node}"), keys::REBOOT, "true"));
        let seen = fleet.watch();
        assert_eq!((seen.most_cordoned, seen.cordons.len()), (at_once, 5), "with {sick} sick");
    }
}

#[test]
fn a_node_that_stays_sick_gets_each_step_once_and_is_left_with_its_evidence() {
    let mut fleet = fleet(8, json!({"repair": {}}), json!({}));
    fleet.watch_with(|fleet| fleet.report("gpu-0", Remedy::Reset));
    let steps = vec![Task::Repair(Remedy::Reset), Task::Repair(Remedy::Reboot)];
    assert_eq!(fleet.log("gpu-0"), [(steps, "RepairFailed".into())]);
    assert_eq!(LogEntry::all(fleet.node("gpu-0"))[0].fault, "GPU 3: XID 48");
    assert_eq!((fleet.cordoned(), fleet.paused_labels("gpu-0")), (vec!["gpu-0".into()], 0));

    // It holds no rollout back, and time alone gives it no new try.
    fleet.now += SignedDuration::from_hours(48);
    fleet.store(json!({"version": "2"}));
    fleet.watch_with(|fleet| fleet.report("gpu-0", Remedy::Reset));
    assert_eq!(
        (&fleet.versions()[1..], fleet.cordoned().len(), fleet.log("gpu-0").len()),
        (&["2"; 7][..], 1, 1)
    );

    fleet.ask("gpu-0", keys::REPAIR, "Reset");
    fleet.watch();
    assert_eq!((fleet.cordoned().len(), fleet.sickness("gpu-0"), fleet.versions()[0]), (0, None, "2"));
    assert_eq!(Vec::from_iter(fleet.log("gpu-0").into_iter().map(|it| it.1)), ["Done", "RepairFailed"]);
}

#[test]
fn no_repair_starts_while_too_many_look_sick_or_on_a_claimed_node() {
    let mut fleet = fleet(5, json!({"repair": {}, "maxUnavailable": "100%"}), json!({}));
    ["gpu-0", "gpu-1"].iter().for_each(|name| fleet.raise(name, "GpuMemWatch", true, ""));
    assert_eq!((fleet.watch().most_cordoned, fleet.waits_for("gpu-0")), (0, Some(Reason::TooManyUnhealthy)));

    fleet.raise("gpu-1", "GpuMemWatch", false, "");
    fleet.ask("gpu-0", keys::QUARANTINE, "True");
    assert_eq!((fleet.watch().most_cordoned, fleet.waits_for("gpu-0")), (0, Some(Reason::NodeClaimed)));

    fleet.ask("gpu-0", keys::QUARANTINE, "False");
    fleet.watch();
    assert!(fleet.has_had("gpu-0", &[Task::Repair(Remedy::Reset)]), "{:?}", fleet.log("gpu-0"));
}

#[test]
fn a_joining_node_has_its_layout_before_its_plugin_and_without_a_slot() {
    let mut fleet = with_mig(1, json!({"paused": true}));
    fleet.join("new", json!([]));
    fleet.label("new", keys::MIG_CAPABLE, "true");
    fleet.label("new", keys::MIG_CONFIG, "all-1g.10gb");
    let seen = fleet.watch_with(|fleet| {
        let labels = &fleet.node("new").labels;
        assert!(
            !labels.is_true(deploy::DEVICE_PLUGIN) || labels.get(keys::MIG_CONFIG_STATE) == Some("success")
        );
    });
    assert!(seen.most_cordoned == 0 && fleet.node("new").labels.is_true(deploy::DEVICE_PLUGIN));
}

#[test]
fn a_switch_drains_jobs_waits_for_machines_and_ignores_an_unknown_workload() {
    let sections = json!({"sandboxWorkloads": {"enabled": true}, "vfioManager": component()});
    let mut fleet = fleet(2, json!({}), sections);
    let has = |fleet: &Fleet, start: &str| fleet.pods("gpu-0").iter().any(|pod| pod.name.starts_with(start));
    fleet.label("gpu-0", keys::WORKLOAD, "vm-passthrough");
    fleet.watch_with(|fleet| {
        assert!(
            !has(fleet, "nvidia-vfio-manager") || !(has(fleet, "job") || has(fleet, "nvidia-gpu-driver"))
        );
    });
    assert!(
        has(&fleet, "nvidia-vfio-manager") && fleet.cordoned().is_empty(),
        "{:?}",
        fleet.waits_for("gpu-0")
    );

    let machine = json!({
        "metadata": {"name": "virt-launcher", "namespace": "vms", "ownerReferences": [{"kind": "VirtualMachineInstance", "controller": true}]},
        "spec": {"containers": [{"resources": {"limits": {"nvidia.com/GA102GL_A10": "1"}}}]},
    });
    fleet.sim.run_pod(from_value(machine).unwrap(), "gpu-0");
    for (workload, reason) in [("vm-pasthrough", Reason::BadRequest), ("container", Reason::WaitingForIdle)] {
        fleet.label("gpu-0", keys::WORKLOAD, workload);
        assert_eq!((fleet.watch().most_cordoned, fleet.waits_for("gpu-0")), (0, Some(reason)));
        assert!(
            has(&fleet, "virt-launcher")
                && has(&fleet, "nvidia-vfio-manager")
                && !has(&fleet, "nvidia-gpu-driver")
        );
    }

    fleet.edit(json!({"version": "2"}));
    assert_eq!(fleet.versions()[1], "2");
    let machine = fleet.pods("gpu-0").into_iter().find(|pod| pod.name == "virt-launcher").unwrap();
    fleet.sim.remove_pod(machine);
    fleet
        .watch_with(|fleet| assert!(!(has(fleet, "nvidia-vfio-manager") && has(fleet, "nvidia-gpu-driver"))));
    assert_eq!(fleet.waits_for("gpu-0"), None);
    assert_eq!((fleet.versions(), fleet.cordoned().len()), (vec!["2"; 2], 0));
    assert!(has(&fleet, "nvidia-device-plugin") && fleet.log("gpu-0").len() == 2);
}

#[test]
fn a_pod_that_hangs_on_a_dead_gpu_does_not_keep_the_node_from_its_reboot() {
    let mut fleet = fleet(1, json!({}), json!({}));
    let mut job = fleet.pods("gpu-0").into_iter().find(|it| it.requests_gpu).unwrap();
    (job.terminating, job.killed) = (true, Second::of(fleet.now));
    fleet.sim.apply(Input::Pods(Update::Applied(job)));
    fleet.ask("gpu-0", keys::REBOOT, "true");
    let reboots = |fleet: &mut Fleet| {
        while fleet.step() {}
        fleet.log("gpu-0").len()
    };
    assert_eq!(reboots(&mut fleet), 0);
    fleet.now += SignedDuration::from_secs(121);
    assert_eq!(reboots(&mut fleet), 1);
}

#[test]
fn a_reboot_evicts_the_pods_that_came_while_someone_had_uncordoned_the_node() {
    let mut fleet = fleet(1, json!({}), json!({}));
    fleet.ask("gpu-0", keys::REBOOT, "true");
    while fleet.cordoned().is_empty() {
        assert!(fleet.step());
    }
    fleet.sim.edit_node("gpu-0", |node| node.unschedulable = false);
    fleet.now += SignedDuration::from_secs(10);
    let owners = json!([{"kind": "ReplicaSet", "controller": true}]);
    let metadata = json!({"name": "web", "namespace": "web", "ownerReferences": owners, "creationTimestamp": fleet.now.to_string()});
    fleet.sim.run_pod(from_value(json!({"metadata": metadata})).unwrap(), "gpu-0");
    fleet.watch();
    assert!(fleet.has_had("gpu-0", &[Task::Reboot]) && fleet.pods("gpu-0").iter().all(|it| it.name != "web"));
}

#[test]
fn a_monitors_warning_cordons_nothing_and_a_late_quarantine_stops_a_repair() {
    let mut fleet = fleet(10, json!({"repair": {}}), json!({}));
    fleet.raise("gpu-0", "GpuThermalWatch", true, "");
    assert_eq!((fleet.watch().most_cordoned, fleet.sickness("gpu-0").is_some()), (0, true));

    fleet.raise("gpu-1", "GpuMemWatch", true, "");
    fleet.watch_with(|fleet| {
        if !fleet.log("gpu-1").is_empty() {
            fleet.ask("gpu-1", keys::QUARANTINE, "True");
        }
    });
    assert_eq!((fleet.waits_for("gpu-1"), fleet.paused_labels("gpu-1")), (Some(Reason::NodeClaimed), 0));
}

#[test]
fn a_gpu_that_stays_dead_is_not_blamed_on_the_new_driver() {
    let mut fleet = fleet(8, json!({"repair": {}, "paused": true}), json!({}));
    fleet.report("gpu-0", Remedy::Reboot);
    fleet.store(json!({"version": "2", "upgradePolicy": {"repair": {}}}));
    let stays_dead = |fleet: &mut Fleet| {
        if !fleet.log("gpu-0").is_empty() {
            fleet.sim.edit_node("gpu-0", |node| node.allocatable_gpus = 7);
        }
    };
    for _ in 0..3 {
        fleet.watch_with(stays_dead);
        fleet.now += SignedDuration::from_mins(11);
    }
    assert_eq!((&fleet.versions()[1..], fleet.cordoned()), (&["2"; 7][..], vec!["gpu-0".into()]));
}

#[test]
fn the_nodes_of_a_job_go_together_though_their_requests_come_one_by_one() {
    let mut fleet = fleet(2, json!({"maxUnavailable": 2}), json!({}));
    for name in fleet.names() {
        let metadata = json!({
            "name": format!("worker-{name}"), "namespace": "team", "labels": {"jobset.sigs.k8s.io/jobset-name": "train"},
            "ownerReferences": [{"kind": "Job", "controller": true}],
        });
        let spec = json!({"containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]});
        fleet.sim.run_pod(from_value(json!({"metadata": metadata, "spec": spec})).unwrap(), &name);
    }
    for name in fleet.names() {
        fleet.ask(&name, keys::REBOOT, "true");
        assert_eq!(fleet.watch().most_cordoned, 0);
    }
    fleet.now += SignedDuration::from_secs(3);
    assert_eq!(fleet.watch().most_cordoned, 0);
    assert_eq!((fleet.watch().most_cordoned, fleet.jobs()), (2, 0));
}

#[test]
fn a_repair_that_has_begun_is_finished_though_the_breaker_trips() {
    let mut fleet = fleet(5, json!({"repair": {}}), json!({}));
    fleet.report("gpu-0", Remedy::Reset);
    fleet.watch_with(|fleet| {
        if fleet.node("gpu-0").unschedulable {
            ["gpu-1", "gpu-2"].iter().for_each(|name| fleet.report(name, Remedy::Reset));
        }
    });
    assert!(fleet.has_had("gpu-0", &[Task::Repair(Remedy::Reset)]), "{:?}", fleet.log("gpu-0"));
    assert_eq!((fleet.jobs(), fleet.waits_for("gpu-1")), (4, Some(Reason::TooManyUnhealthy)));
}

#[test]
fn a_layout_that_no_gpu_can_have_costs_no_job() {
    let mut fleet = with_mig(1, json!({"paused": true}));
    for layout in ["typo", "all-1g.10gbb", "all-1g-10gb", "1g.10gb", "all-balance"] {
        fleet.label("gpu-0", keys::MIG_CONFIG, layout);
        fleet.watch();
        assert_eq!(fleet.waits_for("gpu-0"), Some(Reason::BadRequest), "{layout}");
    }
    for layout in ["all-balanced", "all-7g.186gb", "all-1g.24gb.me.all", "all-1g.24gb-me"] {
        fleet.label("gpu-0", keys::MIG_CONFIG, layout);
        fleet.watch();
        assert_eq!(fleet.waits_for("gpu-0"), Some(Reason::Paused), "{layout}");
    }
}
