//! What outlasts new pods, restores, empty pools and upgrades of the operator.

use gpu_driver_api::State;

use super::*;

/// Version 2 waits for its promotion, on one node of three. The driver reads the Secret `env`.
fn awaiting_promotion() -> Fleet {
    let mut fleet = Fleet::new(3, json!({"version": "1", "upgradePolicy": {"canary": {"manual": true}}}));
    fleet.set_contents("Secret", "env", "YQ==");
    fleet.edit(json!({"secretEnv": "env"}));
    fleet.annotate(keys::PROMOTE, &fleet.rollout_id());
    fleet.edit(json!({"version": "2"}));
    assert_eq!((fleet.versions(), fleet.phase()), (vec!["2", "1", "1"], RolloutPhase::AwaitingPromotion));
    fleet
}

#[test]
fn an_abort_outlasts_a_rotated_secret_a_change_of_the_pod_and_a_restore() {
    let mut fleet = awaiting_promotion();
    fleet.annotate(keys::ABORT, "true");
    let disturbances: [fn(&mut Fleet); 3] = [
        |fleet| fleet.set_contents("Secret", "env", "Yg=="),
        |fleet| fleet.store(json!({"priorityClassName": "high"})),
        |fleet| {
            fleet.metadata = json!({});
            fleet.edit_status(ResourceKind::NvidiaDriver, "default", |status| *status = None);
        },
    ];
    for disturb in disturbances {
        disturb(&mut fleet);
        fleet.edit(json!({}));
        assert_eq!((fleet.versions(), fleet.phase()), (vec!["1"; 3], RolloutPhase::RolledBack));
    }
    fleet.edit(json!({"version": "3"}));
    assert_eq!(fleet.versions(), ["3", "1", "1"]);
}

#[test]
fn a_busy_canary_stays_one_when_a_secret_is_rotated() {
    let mut fleet = awaiting_promotion();
    let id = fleet.rollout_id();
    fleet.add_job("gpu-0", true);
    fleet.set_contents("Secret", "env", "Yg==");
    fleet.rest();
    fleet.annotate(keys::PROMOTE, &id);
    assert_eq!((fleet.versions(), fleet.jobs()), (vec!["2"; 3], 1));
}

#[test]
fn the_hold_on_components_outlasts_a_restore() {
    let mut fleet = Fleet::new(1, json!({"version": "1"}));
    fleet.edit_status(ResourceKind::ClusterPolicy, "policy", |status| {
        let mut conditions = status.as_mut().unwrap().conditions.iter_mut();
        conditions.find(|it| it.type_ == "ComponentsManaged").unwrap().status = "False".into();
    });
    fleet.rest();
    fleet.edit_status(ResourceKind::ClusterPolicy, "policy", |status| *status = None);
    fleet.rest();
    let conditions = &fleet.policy_status().conditions;
    assert!(
        conditions.iter().any(|it| it.type_ == "ComponentsManaged" && it.status == "False"),
        "{conditions:?}"
    );
}

#[test]
fn a_pool_that_was_scaled_to_zero_begins_on_the_driver_that_worked() {
    let mut fleet = Fleet::new(1, json!({"version": "1", "upgradePolicy": {"paused": true}}));
    fleet.leave("gpu-0");
    fleet.edit(json!({"version": "2"}));
    fleet.join("gpu-1", json!([]));
    assert!(
        (0..10)
            .any(|_| fleet.step() && fleet.sim.objects().sets.keys().any(|it| it.contains("driver-ubuntu")))
    );
    assert_eq!(fleet.image_without_operator(), "nvcr.io/nvidia/driver:1-ubuntu24.04");
}

#[test]
fn a_large_spec_has_its_trial_and_one_beyond_the_limit_is_refused() {
    let env = |bytes| json!([{"name": "LARGE", "value": "x".repeat(bytes)}]);
    let mut fleet =
        Fleet::new(1, json!({"version": "1", "env": env(70_000), "upgradePolicy": {"paused": true}}));
    fleet.edit(json!({"version": "2"}));
    assert_eq!(fleet.image_without_operator(), "nvcr.io/nvidia/driver:1-ubuntu24.04");
    for set in fleet.sim.objects().sets.values() {
        let annotations =
            gpu_driver_render::trial::as_stored(&set.0).metadata.annotations.unwrap_or_default();
        assert!(annotations.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() < 256 * 1024);
    }
    fleet.edit(json!({"env": env(80_000)}));
    assert!(fleet.condition("Error").unwrap().contains("75000 is the limit"));
}

#[test]
fn a_selector_that_matches_no_node_waits_for_a_promotion() {
    let mut fleet = Fleet::new(2, json!({"version": "1", "nodeSelector": {"pool": "a"}}));
    fleet.add_job("gpu-0", true);
    for is_meant in [false, true] {
        fleet.edit(json!({"nodeSelector": {"pool": "typo"}}));
        assert_eq!((fleet.versions(), fleet.jobs()), (vec!["1"; 2], 1));
        assert_eq!((fleet.status().state, fleet.phase()), (State::NotReady, RolloutPhase::AwaitingPromotion));
        assert!(fleet.condition("Stalled").unwrap().starts_with("SelectsNoNode"));
        if !is_meant {
            fleet.edit(json!({"nodeSelector": {"pool": "a"}}));
            assert_eq!(fleet.status().state, State::Ready);
        }
    }
    promote_removal(&mut fleet);
    assert_eq!(fleet.versions(), ["none"; 2]);
}

fn promote_removal(fleet: &mut Fleet) {
    let value = fleet.status().rollout.clone().unwrap().removal.unwrap().awaits.unwrap();
    fleet.annotate(keys::PROMOTE, &value);
}

#[test]
fn taking_a_driver_away_obeys_canaries() {
    let policy = json!({"canary": {"soakSeconds": 60, "manual": true}});
    let mut fleet = Fleet::new(4, json!({"version": "1", "upgradePolicy": policy}));
    fleet.label("gpu-3", "pool", "b");
    fleet.edit(json!({"nodeSelector": {"pool": "b"}}));
    assert_eq!((fleet.versions(), fleet.phase()), (vec!["none", "1", "1", "1"], RolloutPhase::Soaking));
    fleet.now += jiff::SignedDuration::from_secs(61);
    fleet.rest();
    assert_eq!(
        (fleet.versions(), fleet.phase()),
        (vec!["none", "1", "1", "1"], RolloutPhase::AwaitingPromotion)
    );
    promote_removal(&mut fleet);
    assert_eq!((fleet.versions(), fleet.status().state), (vec!["none", "none", "none", "1"], State::Ready));
}

#[test]
fn so_does_deleting_it() {
    let mut fleet = Fleet::new(3, json!({"version": "1", "upgradePolicy": {"canary": {"manual": true}}}));
    fleet.metadata = json!({"deletionTimestamp": fleet.now, "finalizers": ["nvidia.com/gpu-driver-drain"]});
    fleet.edit(json!({}));
    assert_eq!((fleet.versions(), fleet.phase()), (vec!["none", "1", "1"], RolloutPhase::AwaitingPromotion));
    promote_removal(&mut fleet);
    assert_eq!(fleet.versions(), ["none"; 3]);
}

#[test]
fn a_typing_mistake_in_the_selector_spares_the_node_in_flight() {
    let policy = json!({"waitForCompletion": {"podSelector": "!done"}});
    let mut fleet = Fleet::new(1, json!({"version": "1", "upgradePolicy": policy}));
    fleet.add_job("gpu-0", true);
    fleet.edit(json!({"version": "2"}));
    assert!(fleet.node("gpu-0").unschedulable);
    fleet.edit(json!({"nodeSelector": {"pool": "typo"}}));
    assert_eq!((fleet.node("gpu-0").unschedulable, fleet.jobs()), (false, 1));
}

#[test]
fn an_abort_of_module_parameters_outlasts_a_rotated_secret() {
    let mut fleet = Fleet::new(2, json!({"version": "1"}));
    fleet.set_contents("ConfigMap", "parameters", "NVreg_A=1");
    fleet.set_contents("Secret", "env", "YQ==");
    fleet.edit(json!({"kernelModuleConfig": {"name": "parameters"}, "secretEnv": "env"}));
    fleet.edit(json!({"upgradePolicy": {"canary": {"manual": true}}}));
    fleet.set_contents("ConfigMap", "parameters", "NVreg_A=2");
    fleet.rest();
    fleet.annotate(keys::ABORT, &fleet.rollout_id());
    fleet.set_contents("Secret", "env", "Yg==");
    fleet.rest();
    assert_eq!(fleet.phase(), RolloutPhase::Halted);
}

#[test]
fn new_module_parameters_do_not_ride_on_a_rollback() {
    let mut fleet = Fleet::new(3, json!({"version": "1"}));
    fleet.set_contents("ConfigMap", "parameters", "NVreg_A=1");
    fleet.edit(json!({"kernelModuleConfig": {"name": "parameters"}}));
    fleet.edit(json!({"version": "2", "upgradePolicy": {"canary": {"manual": true}}}));
    fleet.annotate(keys::ABORT, &fleet.rollout_id());
    ["gpu-0", "gpu-1", "gpu-2"].into_iter().for_each(|node| fleet.add_job(node, true));
    fleet.set_contents("ConfigMap", "parameters", "NVreg_A=2");
    fleet.rest();
    assert_eq!((fleet.versions(), fleet.jobs(), fleet.phase()), (vec!["1"; 3], 3, RolloutPhase::RolledBack));
    fleet.edit(json!({"version": "1"}));
    assert_eq!((fleet.jobs(), fleet.phase()), (2, RolloutPhase::AwaitingPromotion));
}

#[test]
fn taking_a_version_out_again_is_a_revert_only_until_it_is_rolled_out() {
    for (is_paused, kept) in [(true, "1"), (false, "2")] {
        let mut fleet = Fleet::new(1, json!({"repository": "nvcr.io/nvidia", "image": "driver"}));
        fleet.edit(json!({"version": "2", "upgradePolicy": {"paused": is_paused}}));
        fleet.edit(json!({"version": null, "upgradePolicy": {}}));
        assert_eq!((fleet.versions(), fleet.phase()), (vec![kept], RolloutPhase::Complete));
    }
}

#[test]
fn new_module_parameters_are_an_install() {
    let mut fleet = Fleet::new(1, json!({"version": "1"}));
    fleet.set_contents("ConfigMap", "parameters", "NVreg_A=1");
    fleet.edit(json!({"kernelModuleConfig": {"name": "parameters"}}));
    let digest =
        |fleet: &Fleet| fleet.pods("gpu-0").into_iter().find(Pod::is_driver).unwrap().driver.unwrap().digest;
    let first = digest(&fleet);
    for (parameters, is_first) in [("NVreg_A=2", false), ("NVreg_A=1", true)] {
        fleet.add_job("gpu-0", true);
        fleet.set_contents("ConfigMap", "parameters", parameters);
        fleet.rest();
        assert_eq!(
            (digest(&fleet) == first, fleet.jobs(), fleet.phase()),
            (is_first, 0, RolloutPhase::Complete)
        );
    }
}

#[test]
fn a_driver_that_names_no_version_keeps_the_one_that_runs() {
    assert_eq!(Fleet::new(1, json!({"repository": "nvcr.io/nvidia", "image": "driver"})).versions(), ["1"]);
    let mut fleet =
        Fleet::new(1, json!({"repository": "nvcr.io/nvidia", "image": "driver", "version": "0.9"}));
    let before = fleet.pods("gpu-0");
    fleet.edit(json!({"version": null}));
    assert_eq!(fleet.pods("gpu-0"), before);
    assert!(
        fleet.status().not_acted_on[0].contains("stays although the default is now nvcr.io/nvidia/driver:1")
    );

    fleet.leave("gpu-0");
    fleet.rest();
    fleet.join("gpu-1", json!([]));
    fleet.rest();
    assert_eq!(fleet.versions(), ["0.9"]);
}

#[test]
fn new_defaults_wait_for_the_next_rollout() {
    for (is_of_earlier_release, pre_pulls) in [(true, false), (false, true)] {
        let mut fleet =
            Fleet::new(1, json!({"version": "1", "upgradePolicy": {"paused": true, "prePull": false}}));
        fleet.edit(json!({"version": "2"}));
        fleet.edit_status(ResourceKind::NvidiaDriver, "default", |status| {
            status.as_mut().unwrap().rollout.as_mut().unwrap().defaults.take_if(|_| is_of_earlier_release);
        });
        fleet.edit(json!({"upgradePolicy": {"paused": true}}));
        assert_eq!(fleet.pods("gpu-0").iter().any(|pod| pod.labels.contains(keys::PRE_PULL)), pre_pulls);
    }
}

#[test]
fn a_node_in_kureds_lock_does_not_start() {
    for lock in [json!({"nodeID": "gpu-0"}), json!({"maxOwners": 2, "locks": [{"nodeID": "gpu-0"}]})] {
        let mut fleet = Fleet::new(2, json!({"version": "1"}));
        let kured = |annotations| {
            from_value(json!({"metadata": {"name": "kured", "annotations": annotations}})).unwrap()
        };
        fleet.sim.apply(Input::Outlines(Update::Applied(kured(json!({keys::KURED_LOCK: lock.to_string()})))));
        fleet.edit(json!({"version": "2"}));
        assert_eq!(fleet.versions(), ["1", "2"]);
        fleet.sim.apply(Input::Outlines(Update::Applied(kured(json!({})))));
        fleet.rest();
        assert_eq!(fleet.versions(), ["2", "2"]);
    }
}

#[test]
fn a_toleration_stays_while_a_node_would_lose_its_driver_without_it() {
    let tolerations =
        json!([{"key": "needed", "operator": "Exists"}, {"key": "spare", "operator": "Exists"}]);
    let mut fleet = Fleet::new(0, json!({"version": "1", "tolerations": tolerations}));
    fleet.join("gpu-0", json!([{"key": "needed", "effect": "NoExecute"}]));
    fleet.rest();
    fleet.edit(json!({"tolerations": null}));
    let sets =
        json!(fleet.sim.objects().sets.values().map(|set| &set.0.spec).collect::<Vec<_>>()).to_string();
    assert!(sets.contains("needed") && !sets.contains("spare"), "{sets}");
    assert!(fleet.status().not_acted_on[0].contains("needed:NoExecute stays"));
}
