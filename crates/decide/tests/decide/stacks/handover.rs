//! Where `NVIDIA_VISIBLE_DEVICES` is honoured, and which pods are replaced for that.

use gpu_driver_model::device_list::{
    ACCEPT_MOUNTS, ACCEPT_VARIABLE, RUNTIME_MODE, STRATEGY, VISIBLE_DEVICES,
};

use super::*;

impl World {
    fn variable(&self, daemon_set: &str, name: &str) -> String {
        let template = self.template(daemon_set);
        let found =
            template["spec"]["containers"][0]["env"].as_array().unwrap().iter().find(|it| it["name"] == name);
        found.map_or("-", |it| it["value"].as_str().unwrap()).into()
    }

    /// The toolkit's settings for the variable, for mounts and for its mode.
    fn toolkit(&mut self) -> String {
        self.settle();
        [ACCEPT_VARIABLE, ACCEPT_MOUNTS, RUNTIME_MODE].map(|name| self.variable(TOOLKIT, name)).join(" ")
    }

    fn in_vain(&mut self) -> Vec<String> {
        self.cluster.explain("2026-01-01T00:00:00Z".parse().unwrap()).remove(0).pods_in_vain
    }

    /// A cluster whose DaemonSets and pods are those of `self` after `edit`.
    fn rewritten(&self, edit: impl Fn(&mut Value)) -> Self {
        let mut world = Self::new(&["containerd://2.1.0"]);
        for daemon_set in self.cluster.objects().sets.values() {
            let mut daemon_set = json!(daemon_set.0);
            edit(&mut daemon_set);
            world.cluster.apply(Input::Sets(applied(daemon_set)));
        }
        [TOOLKIT, PLUGIN].into_iter().for_each(|daemon_set| world.run_pod(daemon_set, 0, true));
        world
    }
}

fn running(spec: &Value) -> World {
    let mut world = World::new(&["containerd://2.1.0"]);
    world.set_policy(json!({}), spec.clone(), Value::Null);
    world.settle();
    world.run_pod(TOOLKIT, 0, true);
    if world.settle().contains(&PLUGIN.into()) {
        world.run_pod(PLUGIN, 0, true);
    }
    world
}

fn env(name: &str, value: &str) -> Value {
    json!([{"name": name, "value": value}])
}

fn plugin(name: &str, env: Value) -> Value {
    let template = json!({"spec": {"containers": [{"image": "registry.example/it:1", "env": env}]}});
    json!({"metadata": {"name": name, "namespace": "kube-system"}, "spec": {"template": template}})
}

fn pod(namespace: &str, name: &str, container: Value) -> Value {
    let spec = json!({"nodeName": "gpu-0", "containers": [container]});
    json!({"metadata": {"namespace": namespace, "name": name, "uid": name}, "spec": spec, "status": {"phase": "Running"}})
}

fn job() -> Value {
    pod("team", "job", json!({"resources": {"limits": {"nvidia.com/gpu": "1"}}}))
}

/// Takes the settings out that NVIDIA's operator, and the second release without CDI, do not make.
pub(super) fn with_nvidias_defaults(daemon_set: &mut Value) {
    daemon_set["metadata"]["annotations"].as_object_mut().unwrap().retain(|key, _| key == keys::RUNTIME);
    let env = daemon_set["spec"]["template"]["spec"]["containers"][0]["env"].as_array_mut().unwrap();
    env.retain(|it| it["name"] != ACCEPT_VARIABLE && it["name"] != ACCEPT_MOUNTS);
    env.iter_mut().filter(|it| it["value"] == "volume-mounts").for_each(|it| it["value"] = "envvar".into());
}

#[test]
fn the_variable_is_honoured_only_where_the_spec_grants_gpus_by_it() {
    let no_cdi = json!({"enabled": false});
    for (spec, expected) in [
        (json!({}), "false - cdi"),
        (json!({"cdi": no_cdi}), "false true -"),
        (json!({"cdi": no_cdi, "toolkit": {"env": env(ACCEPT_MOUNTS, "false")}}), "true false -"),
        (json!({"devicePlugin": {"enabled": false}}), "true - auto"),
        (json!({"toolkit": {"env": env(ACCEPT_VARIABLE, "true")}}), "true - auto"),
        (json!({"devicePlugin": {"env": env(STRATEGY, "cdi-cri,envvar")}}), "true - auto"),
        (json!({"devicePlugin": {"args": ["--device-list-strategy", "envvar"]}}), "true - auto"),
        (json!({"devicePlugin": {"env": env(STRATEGY, "volume-mounts")}}), "false true auto"),
        (
            json!({"devicePlugin": {"enabled": false}, "toolkit": {"env": env(ACCEPT_VARIABLE, "false")}}),
            "false - cdi",
        ),
    ] {
        assert_eq!(running(&spec).toolkit(), expected, "{spec}");
    }
    assert_eq!(running(&json!({"cdi": no_cdi})).variable(PLUGIN, STRATEGY), "volume-mounts");

    let mut world = World::new(&["containerd://2.1.0"]);
    world.set_policy(json!({}), json!({"cdi": no_cdi, "toolkit": {"enabled": false}}), Value::Null);
    world.settle();
    assert_eq!(world.variable(PLUGIN, STRATEGY), "envvar", "a host's toolkit takes no mounts");
}

#[test]
fn someone_elses_plugin_gets_the_lists_that_it_writes() {
    for (name, env, expected) in [
        ("hami-device-plugin", json!([]), "true - auto"),
        ("volcano-device-plugin", json!([]), "true - auto"),
        ("nvidia-device-plugin", json!([]), "true - auto"),
        ("nvidia-device-plugin", env(STRATEGY, "volume-mounts"), "false true auto"),
        ("nvidia-device-plugin", env(STRATEGY, "cdi-cri"), "false - cdi"),
        ("amdgpu-device-plugin", json!([]), "false - cdi"),
    ] {
        let mut world = running(&json!({}));
        world.cluster.apply(Input::Outlines(applied(plugin(name, env))));
        assert_eq!(world.toolkit(), expected, "{name}");
        assert_eq!(world.replaced_on().is_empty(), expected == "false - cdi", "{name}");
        let says_why =
            world.status.components[1].message.contains(&format!("because DaemonSet kube-system/{name}"));
        assert_eq!(says_why, expected.starts_with("true"), "{name}");
    }
}

#[test]
fn the_toolkit_stops_honouring_it_on_a_node_once_its_jobs_have_ended() {
    let mut world = running(&json!({}));
    let hami = plugin("hami-device-plugin", json!([]));
    world.cluster.apply(Input::Outlines(applied(hami.clone())));
    world.settle();
    world.run_pod(TOOLKIT, 0, true);
    world.cluster.apply(Input::Pods(applied(job())));

    world.cluster.apply(Input::Outlines(Update::Deleted(from_value(hami).unwrap())));
    assert_eq!(world.toolkit(), "false - cdi");
    assert_eq!(world.replaced_on(), [""; 0]);
    assert!(world.cluster.apply(Input::Pods(Update::Deleted(from_value(job()).unwrap()))));
    assert_eq!(world.replaced_on(), ["gpu-0"]);
}

#[test]
fn a_scheduler_that_shares_gpus_is_remembered_and_no_tenant_can_pass_for_one() {
    let webhook = json!({"args": ["--gpu-sharing-enabled=true"]});
    for (pod, expected) in [
        (pod("kai-scheduler", "admission", webhook.clone()), "true - auto"),
        (pod("kai-resource-reservation", "gpu-reservation", json!({})), "true - auto"),
        (pod("kai-scheduler", "admission", json!({})), "false - cdi"),
        (pod("team", "admission", webhook), "false - cdi"),
    ] {
        let mut world = running(&json!({}));
        world.cluster.apply(Input::Pods(applied(pod.clone())));
        assert_eq!(world.toolkit(), expected, "{pod}");
        world.cluster.apply(Input::Pods(Update::Deleted(from_value(pod.clone()).unwrap())));
        assert_eq!(world.toolkit(), expected, "{pod}");
    }
}

#[test]
fn a_takeover_keeps_the_variable_for_later_pods_too_and_restarts_none() {
    for (spec, expected) in [
        (json!({}), "true - cdi"),
        (json!({"cdi": {"enabled": false}}), "true - -"),
        (json!({"devicePlugin": {"env": env(STRATEGY, "envvar")}}), "true - auto"),
    ] {
        let mut world = running(&spec).rewritten(|daemon_set| {
            with_nvidias_defaults(daemon_set);
            *daemon_set =
                serde_json::from_str(&daemon_set.to_string().replace(r#""auto""#, r#""cdi""#)).unwrap();
            daemon_set["spec"]["template"]["metadata"]["annotations"] = json!({});
        });
        world.set_policy(json!({}), spec.clone(), Value::Null);
        assert_eq!(world.toolkit(), expected, "{spec}");
        assert_eq!(world.replaced_on(), [""; 0], "{spec}");
    }
}

#[test]
fn without_cdi_an_earlier_releases_plugin_keeps_the_variable_until_the_user_refuses_it() {
    let mut spec = json!({"cdi": {"enabled": false}});
    let mut world = running(&spec).rewritten(with_nvidias_defaults);
    world.set_policy(json!({}), spec.clone(), Value::Null);
    assert_eq!((world.toolkit(), world.variable(PLUGIN, STRATEGY)), ("true - -".into(), "envvar".into()));
    assert_eq!(world.replaced_on(), [""; 0]);

    spec["toolkit"]["env"] = env(ACCEPT_VARIABLE, "false");
    world.set_policy(json!({}), spec, Value::Null);
    assert_eq!(
        (world.toolkit(), world.variable(PLUGIN, STRATEGY)),
        ("false true -".into(), "volume-mounts".into())
    );
    assert_eq!(world.replaced_on(), ["gpu-0"], "first the toolkit, then the plugin");
}

#[test]
fn pods_that_count_on_the_variable_are_named_where_it_is_ignored() {
    let all = env(VISIBLE_DEVICES, "all");
    let (mut fraction, mut by_class) =
        (pod("team", "fraction", json!({})), pod("team", "by-class", json!({})));
    fraction["metadata"]["annotations"] = json!({"gpu-fraction": "0.5"});
    by_class["spec"]["runtimeClassName"] = "nvidia".into();
    let pods = [
        fraction,
        by_class,
        job(),
        pod("team", "sets-it", json!({"env": all})),
        pod("team", "void", json!({"env": env(VISIBLE_DEVICES, "void")})),
        pod("team", "privileged", json!({"env": all, "securityContext": {"privileged": true}})),
        pod("team", "plain", json!({})),
    ];
    let (refused, off) = (json!({"env": env(ACCEPT_VARIABLE, "false")}), json!({"enabled": false}));
    for (spec, expected) in [
        (json!({}), "team/by-class team/fraction team/sets-it"),
        (json!({"devicePlugin": off}), "team/fraction team/job team/sets-it"),
        (json!({"devicePlugin": off, "cdi": off}), ""),
        (
            json!({"devicePlugin": off, "toolkit": refused}),
            "team/by-class team/fraction team/job team/sets-it",
        ),
    ] {
        let mut world = running(&spec);
        pods.iter().for_each(|pod| _ = world.cluster.apply(Input::Pods(applied(pod.clone()))));
        assert_eq!(world.in_vain().join(" "), expected, "{spec}");
    }
}

#[test]
fn a_plugin_that_selects_no_gpu_node_grants_nothing() {
    let mut world = running(&json!({}));
    let mut parked = plugin("nvidia-device-plugin", json!([]));
    parked["spec"]["template"]["spec"]["nodeSelector"] = json!({"parked": "true"});
    world.cluster.apply(Input::Outlines(applied(parked)));
    assert_eq!(world.toolkit(), "false - cdi");
    assert_eq!(world.replaced_on(), [""; 0]);
}

#[test]
fn a_deleted_plugin_comes_back_with_the_list_that_the_toolkits_take() {
    let spec = json!({"cdi": {"enabled": false}});
    let mut world = running(&spec).rewritten(with_nvidias_defaults);
    world.set_policy(json!({}), spec, Value::Null);
    world.settle();
    world.cluster.apply(Input::Sets(Update::Deleted(world.daemon_set(PLUGIN).clone().into())));
    assert_eq!((world.toolkit(), world.variable(PLUGIN, STRATEGY)), ("true - -".into(), "envvar".into()));
}
