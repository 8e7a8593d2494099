//! Names, images, fingerprints and the probe script.

use gpu_driver_api::keys;
use gpu_driver_model::syntax::{is_label_value, is_object_name};
use gpu_driver_placement::Pool;
use gpu_driver_render::{Driver, Live, Record, Site, companions, pool_label, render};
use k8s_openapi::api::apps::v1::DaemonSet;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, from_value, json};

const UID: &str = "11111111-2222-3333-4444-555555555555";

pub(crate) fn describe(name: &str, mut spec: Value) -> Result<Driver, String> {
    spec.as_object_mut().unwrap().entry("version").or_insert("580.65.06".into());
    let resource = from_value(json!({"metadata": {"name": name, "uid": UID}, "spec": spec})).unwrap();
    Driver::of_nvidia_driver(&resource, "/").map_err(|error| error.to_string())
}

pub(crate) fn site() -> Site {
    let mut site = Site::new("gpu-operator", "registry.example/manager:1");
    let modules = json!({"metadata": {"name": "modules"}, "data": {"nvidia.conf": "a=1"}});
    site.config_maps.insert("modules".into(), from_value(modules).unwrap());
    site
}

pub(crate) fn pool(os_tag: &str, kernel: Option<&str>) -> Pool {
    from_value(json!({"osTag": os_tag, "kernel": kernel})).unwrap()
}

pub(crate) fn daemon_set(spec: Value, pool: &Pool, site: &Site) -> Value {
    json!(render(&describe("default", spec).unwrap(), pool, site, None).unwrap().write)
}

/// The digest and the workload fingerprint.
pub(crate) fn fingerprints_at(spec: Value, site: &Site) -> [String; 2] {
    let template = &daemon_set(spec, &pool("ubuntu24.04", None), site)["spec"]["template"];
    let digest = template["spec"]["containers"][0]["env"]
        .as_array()
        .unwrap()
        .iter()
        .find(|var| var["name"] == keys::DIGEST_ENV)
        .unwrap();
    [&digest["value"], &template["metadata"]["annotations"][keys::WORKLOAD_FINGERPRINT]]
        .map(|value| value.as_str().unwrap().into())
}

fn fingerprints(spec: Value) -> [String; 2] {
    fingerprints_at(spec, &site())
}

pub(crate) fn everything() -> Value {
    let sidecar = json!({"enabled": true, "image": "registry.example/sidecar", "version": "1", "env": [{"name": "S"}], "args": ["-v"]});
    json!({
        "kernelModuleType": "open", "args": ["-a"], "env": [{"name": "B", "value": "2"}], "kernelModuleConfig": {"name": "modules"},
        "rdma": {"enabled": true, "useHostMofed": true}, "gds": sidecar, "gdrcopy": sidecar, "hostNetwork": true, "imagePullSecrets": ["pull"],
        "resources": {"limits": {"memory": "8Gi"}}, "livenessProbe": {"periodSeconds": 20}, "podSecurityContext": {"runAsUser": 0},
        "manager": {"image": "registry.example/manager:2", "env": [{"name": "M"}]},
    })
}

/// A release that changes one of these would restart, or drain, every node of every user.
#[test]
fn fingerprints_never_change() {
    assert_eq!(fingerprints(json!({})), ["03d732ac26571393", "a7713d633e6b1f84"]);
    assert_eq!(fingerprints(everything()), ["28ca3557d1decfd6", "f2540731d28a3cd8"]);
    let policy =
        from_value(json!({"metadata": {}, "spec": {"driver": {"image": "registry.example/driver:580"}}}))
            .unwrap();
    let driver = Driver::of_policy_driver(&policy, "/host", &site().fallbacks).unwrap();
    assert_eq!(driver.recipe.revision(&site()).unwrap(), "56092c583ab2910c");
}

#[test]
fn a_change_is_of_one_of_three_kinds() {
    let [digest, workload] = fingerprints(json!({"env": [{"name": "A"}, {"name": "B"}]}));
    let changes = |mut spec: Value, site: &Site| {
        spec.as_object_mut().unwrap().entry("env").or_insert(json!([{"name": "A"}, {"name": "B"}]));
        let [new_digest, new_workload] = fingerprints_at(spec, site);
        (new_digest != digest, new_workload != workload)
    };
    let install = [
        json!({"version": "595"}),
        json!({"osTag": "ubuntu22.04"}),
        json!({"env": []}),
        json!({"args": ["-a"]}),
        json!({"kernelModuleType": "open"}),
        json!({"rdma": {"enabled": true}}),
        json!({"kernelModuleConfig": {"name": "modules"}}),
    ];
    let pod_only = [
        json!({"resources": {"requests": {"cpu": "1"}}}),
        json!({"startupProbe": {"periodSeconds": 1}}),
        json!({"manager": {"image": "registry.example/manager:2"}}),
        json!({"manager": {"env": [{"name": "A"}]}}),
        json!({"hostNetwork": true}),
    ];
    let neither = [
        json!({"tolerations": [{"operator": "Exists"}], "nodeSelector": {"a": "b"}, "labels": {"a": "b"}, "annotations": {"a": "b"}}),
        json!({"env": [{"name": "B"}, {"name": "A"}], "upgradePolicy": {"paused": true}, "startupTaint": "a"}),
        json!({"osTag": "ubuntu24.04", "imagePullPolicy": "IfNotPresent", "gds": {"enabled": false, "version": "1"}, "licensingConfig": {"nlsEnabled": true}}),
    ];
    for (specs, expected) in
        [(&install[..], (true, true)), (&pod_only, (false, true)), (&neither, (false, false))]
    {
        for spec in specs {
            assert_eq!(changes(spec.clone(), &site()), expected, "{spec}");
        }
    }
    let mut next_release = Site::new("gpu-operator", "registry.example/manager:9");
    next_release.manager_pull_secrets = vec!["pull".into()];
    assert_eq!(changes(json!({}), &next_release), (false, false));
}

#[test]
fn images_are_joined_or_refused_by_field() {
    let digest = format!("sha256:{}", "a".repeat(64));
    let image = |spec| {
        describe("default", spec)
            .map(|driver| render(&driver, &pool("rhel9", None), &site(), None).unwrap().image)
    };
    for (spec, expected) in [
        (json!({}), "nvcr.io/nvidia/driver:580.65.06-rhel9".into()),
        (
            json!({"repository": "localhost:5000/mirror/"}),
            "localhost:5000/mirror/driver:580.65.06-rhel9".into(),
        ),
        (json!({"image": "registry.example/d:1", "version": ""}), "registry.example/d:1-rhel9".into()),
        (json!({"version": digest}), format!("nvcr.io/nvidia/driver@{digest}")),
    ] {
        assert_eq!(image(spec), Ok(expected));
    }
    for (spec, field) in [
        (json!({"version": ""}), "spec.version"),
        (json!({"version": "sha256:abc"}), "spec.version"),
        (json!({"version": "1/2"}), "spec.version"),
        (json!({"version": digest, "usePrecompiled": true}), "spec.version"),
        (json!({"image": "driver"}), "spec.repository"),
        (json!({"repository": "a.example", "image": "Driver"}), "spec.image"),
        (json!({"manager": {"version": "1"}}), "spec.manager.image"),
        (json!({"usePrecompiled": true, "gdrcopy": {"enabled": true}}), "spec.gdrcopy.enabled"),
        (json!({"osTag": "a b"}), "spec.osTag"),
        (json!({"startupTaint": "a=b:NoSchedule"}), "spec.startupTaint"),
        (json!({"env": [{"name": keys::DIGEST_ENV}]}), "spec.env"),
    ] {
        assert!(image(spec.clone()).is_err_and(|error| error.starts_with(&format!("{field}: "))), "{spec}");
    }
}

#[test]
fn names_and_host_mounts_follow_the_os() {
    let plain = daemon_set(json!({}), &pool("rhel9", None), &site());
    assert_eq!(plain["metadata"]["name"], "nvidia-gpu-driver-rhel9-685dcb5bdf");
    assert!(plain.to_string().contains("/run/secrets/rhsm"));
    let mut cri_o = site();
    cri_o.cri_o = true;
    assert!(!daemon_set(json!({}), &pool("rhel9", None), &cri_o).to_string().contains("rhsm"));

    let precompiled =
        |os, kernel| daemon_set(json!({"usePrecompiled": true}), &pool(os, Some(kernel)), &site());
    assert_eq!(
        precompiled("ubuntu24.04", "6.8.0-60-generic")["metadata"]["name"],
        "nvidia-gpu-driver-ubuntu24.04-688cf7c699"
    );
    let suse = precompiled("sl-micro6.1", "5.14.0-427.37.1.el9_4.x86_64");
    assert_eq!(suse["metadata"]["labels"][keys::PRECOMPILED_KERNEL], "5.14.0-427.37.1.el9.4");
    assert!(suse.to_string().contains("/run/host/lib/modules") && !suse.to_string().contains("SUSEConnect"));
}

#[test]
fn a_daemon_set_is_written_until_its_record_matches_and_no_longer() {
    let (driver, pool) = (describe("default", json!({})).unwrap(), pool("rhel9", None));
    let next = |live: &DaemonSet| {
        render(&driver, &pool, &site(), Some(Live::new(live, &Record::of(live), &[]))).unwrap().write
    };
    let stored = |mut set: DaemonSet, generation| {
        set.metadata.generation = Some(generation);
        set
    };
    let created = stored(render(&driver, &pool, &site(), None).unwrap().write.unwrap(), 1);
    let record = &created.metadata.annotations.as_ref().unwrap()[keys::DAEMON_SET_RECORD];
    let start = r#"{"pool":{"osTag":"rhel9"},"ignoresDeployLabel":true,"contents":"#;
    assert!(record.starts_with(start), "{record}");
    assert_eq!(next(&created), None);

    // Someone edits the spec. Our write then either changes it back, or finds that they have.
    let repair = next(&stored(created, 2)).unwrap();
    assert_eq!(next(&stored(repair.clone(), 3)), None);
    assert_eq!(next(&stored(next(&stored(repair, 2)).unwrap(), 2)), None);
}

fn label_value() -> impl Strategy<Value = String> {
    prop_oneof![
        "[a-zA-Z0-9]([-_.a-zA-Z0-9]{0,61}[a-zA-Z0-9])?",
        "[aA][-_.]{0,2}[aA]",
        "a{55}[a-b]{1,8}",
        "5.1(.x86_64|.aarch64|_64k)?"
    ]
}

fn resource_name() -> impl Strategy<Value = String> {
    prop_oneof!["[a-z0-9]([-a-z0-9]{0,29}[a-z0-9])?(\\.[a-z0-9]{1,30})?", "a(-a){0,2}"]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::with_cases(300) })]

    #[test]
    fn any_kernel_os_and_name_give_valid_and_distinct_objects(cases in prop::array::uniform2((resource_name(), label_value(), prop_oneof![label_value(), "\\PC{1,70}"]))) {
        let names = cases.clone().map(|(name, os, kernel)| {
            let (driver, pool) = (describe(&name, json!({"usePrecompiled": true, "version": "5"})).unwrap(), pool(&os, Some(&kernel)));
            let set = driver.daemon_set_name(&pool);
            let account = companions([(&driver, &pool)], &site()).remove(0).name;
            assert!(is_object_name(&set) && is_label_value(&set) && pool_label(&set) == set && is_object_name(&account), "{set} {account}");
            // A kernel that no image tag can hold is refused; whatever is rendered has valid labels.
            if let Ok(rendered) = render(&driver, &pool, &site(), None) {
                assert!(rendered.write.unwrap().metadata.labels.unwrap().values().all(|value| is_label_value(value)));
            }
            (set, account)
        });
        let [(name, os, kernel), (other_name, other_os, other_kernel)] = cases;
        prop_assert_eq!(names[0].0 == names[1].0, (&os, &kernel) == (&other_os, &other_kernel));
        prop_assert_eq!(names[0].1 == names[1].1, (&name, &os) == (&other_name, &other_os));
    }
}

#[test]
fn the_startup_probe_publishes_its_marker_only_for_a_working_driver() {
    let root = tempfile::tempdir().unwrap();
    let at = |path: &str| root.path().join(path);
    let (driver, pool) = (describe("default", json!({})).unwrap(), pool("rhel9", None));
    let script =
        companions([(&driver, &pool)], &site()).pop().unwrap().body["data"]["startup-probe.sh"].take();
    let script = script.as_str().unwrap().replace("/run/nvidia/", "./").replace("/sys/module/nvidia/", "./");
    let script = script.replace("/proc/", "./").replace("/dev/.", "./.").replace("/dev/", "./dev/");
    std::fs::write(at("uptime"), "100.5 7").unwrap();
    // Only root may make a real one.
    let script = format!("mknod() {{ echo \"$2 $4 $5 $6\" >\"$3\"; }}\n{script}");
    let devices = "Character devices:\n195 nvidia-frontend\n509 nvidia-uvm\n510 nvidia-caps\n";
    std::fs::write(at("devices"), devices).unwrap();
    let passes = |smi: &str| {
        let script = script.replace("nvidia-smi ||", &format!("{smi} ||"));
        let run = std::process::Command::new("sh")
            .args(["-c", &script])
            .current_dir(&root)
            .env("GDS_ENABLED", "true")
            .output()
            .unwrap();
        assert_eq!(run.status.success(), at("validations/.driver-ctr-ready").exists());
        run.status.success()
    };
    assert!(!passes("true"));
    std::fs::write(at("refcnt"), "0").unwrap();
    std::fs::create_dir(at("driver")).unwrap();
    assert!(!passes("touch asked") && !at("asked").exists(), "another container's root is mounted");
    std::fs::remove_dir(at("driver")).unwrap();
    std::os::unix::fs::symlink("/", at("driver")).unwrap();
    assert!(!passes("false"));
    std::fs::write(at("validations/.driver-daemons-status"), "Starting\n").unwrap();
    assert!(!passes("true"));
    std::fs::write(at("validations/.driver-daemons-status"), "Ready\n").unwrap();
    assert!(!passes("true"), "no device node can be made");
    std::fs::create_dir(at("dev")).unwrap();
    std::fs::write(at("dev/nvidiactl"), "the driver's").unwrap();
    assert!(!passes("(exit 15)"));
    assert!(
        !passes("(echo 110.5 >uptime; false)") && !passes("true"),
        "a slow failure is followed by a pause"
    );
    std::fs::write(at("uptime"), "120.5").unwrap();
    assert!(passes("(exit 14)") && passes("true"));
    let nodes = ["nvidiactl", "nvidia-modeset", "nvidia-uvm", "nvidia-uvm-tools"];
    assert_eq!(
        nodes.map(|name| std::fs::read_to_string(at("dev").join(name)).unwrap()),
        ["the driver's", "666 c 195 254\n", "666 c 509 0\n", "666 c 509 1\n"]
    );
    let marker = std::fs::read_to_string(at("validations/.driver-ctr-ready")).unwrap();
    assert_eq!(marker, "GDRCOPY_ENABLED: false\nGDS_ENABLED: true\nGPU_DIRECT_RDMA_ENABLED: false\n");
}

#[test]
fn the_startup_probe_runs_every_second_unless_a_user_has_timed_it() {
    let timing = |given: Value| {
        let daemon_set = daemon_set(json!({"startupProbe": given}), &pool("ubuntu24.04", None), &site());
        let probe = &daemon_set["spec"]["template"]["spec"]["containers"][0]["startupProbe"];
        ["initialDelaySeconds", "periodSeconds", "failureThreshold", "timeoutSeconds"]
            .map(|field| probe[field].as_i64().unwrap_or_default())
    };
    let nvidias = json!({"initialDelaySeconds": 60, "periodSeconds": 10, "failureThreshold": 120});
    assert_eq!([timing(Value::Null), timing(nvidias)], [[0, 1, 1260, 60]; 2]);
    assert_eq!(timing(json!({"timeoutSeconds": 300})), [0, 1, 1260, 300]);
    assert_eq!(timing(json!({"initialDelaySeconds": 90})), [90, 10, 120, 60]);
    assert_eq!(timing(json!({"periodSeconds": 30})), [60, 30, 120, 60]);
    assert_eq!(timing(json!({"failureThreshold": 360})), [60, 10, 360, 60]);
}

#[test]
fn the_other_probes_accept_a_damaged_inforom_and_no_other_failure() {
    let spec = json!({"livenessProbe": {"periodSeconds": 9}, "readinessProbe": {"periodSeconds": 9}});
    let daemon_set = daemon_set(spec, &pool("ubuntu24.04", None), &site());
    for probe in ["livenessProbe", "readinessProbe"] {
        let command = &daemon_set["spec"]["template"]["spec"]["containers"][0][probe]["exec"]["command"];
        let [shell, flag, script]: [String; 3] = from_value(command.clone()).unwrap();
        let passes = |status| {
            let script = script.replace("nvidia-smi -L", &format!("(exit {status})"));
            std::process::Command::new(&shell).args([&flag, &script]).status().unwrap().success()
        };
        assert_eq!([0, 14, 9, 15].map(passes), [true, true, false, false]);
    }
}
