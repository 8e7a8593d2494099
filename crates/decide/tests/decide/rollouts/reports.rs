//! What status says of waits that need a person, and of what cannot be known.

use gpu_driver_api::{Reason, State};

use super::*;

#[test]
fn nodes_that_are_blocked_for_good_stall_the_rollout_with_an_event_and_no_estimate() {
    let mut fleet = Fleet::new(6, json!({"version": "1"}));
    ["gpu-0", "gpu-1"].into_iter().for_each(|node| fleet.add_job(node, false));
    fleet.store(json!({"version": "2"}));
    while fleet.step() || fleet.sim.run_kubelets() {
        assert_eq!(fleet.status().estimated_seconds_left, None);
        let others_are_done = fleet.versions()[2..] == ["2"; 4];
        assert!(others_are_done || fleet.condition("Stalled").is_none(), "{:?}", fleet.status());
    }
    assert!(fleet.condition("Stalled").unwrap().starts_with("UnmanagedPod"));
    let subjects: Vec<_> = fleet.notices.iter().map(|it| (it.node.as_deref(), it.is_warning)).collect();
    assert_eq!(subjects, [(None, true), (Some("gpu-0"), true), (Some("gpu-1"), true)]);
    let overview = fleet.sim.decide(fleet.now, &Feedback::default()).overview;
    assert_eq!(overview.drivers.values().next().unwrap().need_attention, [(Reason::UnmanagedPod, 2)].into());
}

#[test]
fn a_budget_needs_a_person_only_when_others_have_used_it_up() {
    let mut fleet = Fleet::new(4, json!({"version": "1", "upgradePolicy": {"maxParallelUpgrades": 0}}));
    fleet.edit(json!({"version": "2"}));
    assert_eq!((fleet.phase(), &*fleet.notices), (RolloutPhase::Complete, &[][..]));

    fleet.sim.edit_node("gpu-0", |node| node.not_ready = true);
    fleet.edit(json!({"version": "3"}));
    assert!(fleet.condition("Stalled").unwrap().starts_with("TooManyUnavailable"));
    assert!(
        fleet.notices.iter().any(|it| it.message.starts_with("TooManyUnavailable")),
        "{:?}",
        fleet.notices
    );
}

#[test]
fn a_pause_has_an_event_and_is_no_stall() {
    let mut fleet = Fleet::new(2, json!({"version": "1", "upgradePolicy": {"paused": true}}));
    fleet.edit(json!({"version": "2"}));
    assert_eq!(
        (fleet.condition("Stalled"), fleet.notices.len(), fleet.notices[0].is_warning),
        (None, 1, false)
    );
}

#[test]
fn other_writers_conditions_stay() {
    let mut fleet = Fleet::new(1, json!({"version": "1"}));
    fleet.edit_status(ResourceKind::NvidiaDriver, "default", |status| {
        let mut theirs = status.as_ref().unwrap().conditions[0].clone();
        theirs.type_ = "Audited".into();
        status.as_mut().unwrap().conditions.insert(0, theirs);
    });
    fleet.edit(json!({"version": "2"}));
    assert!(fleet.condition("Audited").is_some() && fleet.versions() == ["2"]);
}

#[test]
fn a_selector_on_a_label_that_an_upgrade_changes_is_refused() {
    let policy = json!({"whileUpgrading": {"labels": {"example.com/monitor": "off"}}});
    let others = ["nvidia.com/cuda.driver-version.major", "example.com/monitor"];
    for key in [keys::VERSION, keys::RUNTIME, keys::deploy::DEVICE_PLUGIN].into_iter().chain(others) {
        let mut fleet = Fleet::new(1, json!({"version": "1", "upgradePolicy": policy}));
        let before = fleet.pods("gpu-0");
        fleet.edit(json!({"nodeSelector": {key: "1"}}));
        assert!(fleet.condition("Stalled").unwrap().starts_with("ConflictingNodeSelector"), "{key}");
        assert_eq!(fleet.pods("gpu-0"), before);
    }
}

#[test]
fn no_node_starts_whose_gpus_cannot_be_counted() {
    let mut fleet = Fleet::new(1, json!({"version": "1"}));
    fleet.label("gpu-0", keys::deploy::DRA_DRIVER, "true");
    fleet.submit("nvidia.com/v1alpha1", "GPUCluster", "gpu-cluster", json!({"spec": {}}));
    fleet.rest();
    fleet.sim.apply(Input::Forbidden("resourceslices".into()));
    fleet.edit(json!({"version": "2"}));
    assert_eq!(fleet.versions(), ["1"]);
    assert!(fleet.condition("Stalled").unwrap().starts_with("CannotList"));
    fleet.sim.apply(Input::Slices(Update::Listed(Vec::new())));
    fleet.rest();
    assert_eq!(fleet.versions(), ["2"]);
}

#[test]
fn a_mig_layout_that_is_not_applied_is_not_ready() {
    let mut fleet = Fleet::with_components(1, json!({"version": "1"}), json!({"migManager": {}}));
    fleet.label("gpu-0", keys::MIG_CAPABLE, "true");
    for (state, reason) in
        [("pending", Some("ComponentNotReady")), ("failed", Some("MIGFailed")), ("success", None)]
    {
        fleet.label("gpu-0", keys::MIG_CONFIG_STATE, state);
        fleet.rest();
        let status = fleet.policy_status();
        assert_eq!(status.blockers.first().map(|it| &*it.reason), reason);
        assert_eq!(status.state == State::Ready, reason.is_none());
    }
}

#[test]
fn a_node_on_which_a_component_never_worked_holds_no_other_back() {
    let mut fleet = Fleet::with_components(3, json!({"version": "1"}), json!({"toolkit": {}}));
    let toolkit = |fleet: &Fleet, node| fleet.pods(node).into_iter().find(|pod| pod.name.contains("toolkit"));
    let keep_broken = |fleet: &mut Fleet| {
        if let Some(mut pod) = toolkit(fleet, "gpu-0") {
            (pod.ready, pod.component.as_mut().unwrap().is_failing) = (false, true);
            fleet.sim.apply(Input::Pods(Update::Applied(pod)));
        }
    };
    keep_broken(&mut fleet);
    let mut spec = json!(fleet.sim.objects().policies["policy"].object.spec);
    spec["toolkit"]["version"] = "2".into();
    fleet.submit("nvidia.com/v1", "ClusterPolicy", "policy", json!({"spec": spec}));
    for _ in 0..20 {
        fleet.step();
        keep_broken(&mut fleet);
    }
    let line = fleet.policy_status().components.iter().find(|it| it.name == "toolkit").unwrap();
    assert_eq!((line.updated, line.ready, &*fleet.policy_status().blockers[0].node), (3, 2, "gpu-0"));
}
