//! What the build cache adds to a driver's pods, and the pod that builds.

use gpu_driver_render::{PrePull, Site, render};
use serde_json::{Value, json};

use crate::driver::{daemon_set, describe, everything, fingerprints_at, pool};

fn site() -> Site {
    let mut site = crate::driver::site();
    site.validator_image = "registry.example/operator:1".into();
    site
}

fn with_cache(mut spec: Value) -> Value {
    spec["buildCache"] = json!({"enabled": true, "share": true});
    spec
}

fn without_sidecar_modules() -> Value {
    let mut spec = everything();
    (spec["gds"], spec["gdrcopy"]) = (Value::Null, Value::Null);
    spec
}

fn has_hook(spec: Value, site: &Site) -> bool {
    let kernel = (spec["usePrecompiled"] == true).then_some("6.8.0-1");
    daemon_set(spec, &pool("ubuntu24.04", kernel), site).to_string().contains("hook.sh")
}

#[test]
fn switching_it_changes_the_pod_and_no_fingerprint() {
    for spec in [json!({}), without_sidecar_modules()] {
        assert_eq!(
            fingerprints_at(with_cache(spec.clone()), &site()),
            fingerprints_at(spec.clone(), &site())
        );
        assert_eq!([has_hook(with_cache(spec.clone()), &site()), has_hook(spec, &site())], [true, false]);
    }
}

#[test]
fn a_driver_that_it_cannot_serve_does_without_and_says_why() {
    for (spec, why) in [
        (with_cache(json!({"usePrecompiled": true, "version": "580"})), "precompiled"),
        (with_cache(json!({"driverType": "vgpu"})), "vGPU"),
        (with_cache(everything()), "GDS"),
        (with_cache(json!({"env": [{"name": "BASH_ENV", "value": "/mine"}]})), "BASH_ENV"),
        (json!({"buildCache": {"share": true}}), "`enabled`"),
    ] {
        let given = describe("default", spec.clone()).unwrap().why_no_build_cache(&site());
        assert!(given.is_some_and(|it| it.contains(why)) && !has_hook(spec, &site()), "{why}: {given:?}");
    }
}

#[test]
fn the_pod_that_builds_has_no_way_to_the_loaded_driver() {
    let driver = describe("default", with_cache(without_sidecar_modules())).unwrap();
    let mut daemon_set = render(&driver, &pool("ubuntu24.04", None), &site(), None).unwrap().write.unwrap();
    daemon_set.metadata.uid = Some("uid".into());
    for pod in [PrePull(&daemon_set).pod("node"), PrePull(&daemon_set).builder("node", "class").unwrap()] {
        let spec = json!(pod.spec);
        let each = |list: &str| spec[list].as_array().unwrap().iter();
        assert_eq!((&spec["hostPID"], &spec["automountServiceAccountToken"]), (&Value::Null, &json!(false)));
        for container in each("initContainers").chain(each("containers")) {
            let (context, resources) = (&container["securityContext"], &container["resources"]);
            assert!(context["privileged"] != true && context["capabilities"]["add"].is_null(), "{container}");
            assert!(resources["limits"]["memory"].is_string() && resources["requests"]["cpu"] == "0");
        }
        let mut paths: Vec<_> = each("volumes").filter_map(|it| it["hostPath"]["path"].as_str()).collect();
        paths.retain(|path| !path.starts_with("/var/lib/nvidia-driver-cache"));
        paths.sort_unstable();
        assert_eq!(paths, ["/etc/os-release", "/run/mellanox/drivers", "/usr/src"]);
    }
}
