//! What a running pod lacks, where files go on each OS, and the images of a ClusterPolicy that names none.

use gpu_driver_api::keys;
use gpu_driver_model::Pod;
use gpu_driver_placement::{Pool, REVISION_LABEL, Revision};
use gpu_driver_render::{Change, Currency, Driver, Kind, Live, Record, Site, render};
use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::{Value, from_value, json};

fn site(files: &Value) -> Site {
    let mut site = Site::new("gpu-operator", "registry.example/manager:1");
    for name in ["files", "others"] {
        let content = json!({"metadata": {"name": name}, "data": files});
        site.config_maps.insert(name.into(), from_value(content.clone()).unwrap());
        site.secrets.insert(name.into(), from_value(content).unwrap());
    }
    site
}

fn pool(os_tag: &str) -> Pool {
    from_value(json!({"osTag": os_tag})).unwrap()
}

fn daemon_set(spec: &Value, files: &Value, os_tag: &str) -> Result<DaemonSet, String> {
    let mut spec = spec.clone();
    spec.as_object_mut().unwrap().entry("version").or_insert("580".into());
    let resource = from_value(json!({"metadata": {"name": "default"}, "spec": spec})).unwrap();
    let driver = Driver::of_nvidia_driver(&resource, "/").unwrap();
    let rendered = render(&driver, &pool(os_tag), &site(files), None).map_err(|error| error.to_string())?;
    Ok(rendered.write.unwrap())
}

#[test]
fn new_contents_are_told_from_every_other_change_with_or_without_the_label() {
    let (old_files, new_value, new_key) = (json!({"a": "1"}), json!({"a": "2"}), json!({"a": "1", "b": "1"}));
    for reads in [json!({"kernelModuleConfig": {"name": "files"}}), json!({"secretEnv": "files"})] {
        for (more, files, is_only_contents) in [
            (json!({}), &new_value, true),
            (json!({}), &new_key, true),
            (json!({"tolerations": [{"operator": "Exists"}]}), &new_value, true),
            (json!({"version": "595"}), &new_value, false),
            (json!({"resources": {"limits": {"cpu": "1"}}}), &new_value, false),
            (json!({"imagePullSecrets": ["pull"]}), &old_files, false),
            (json!({"kernelModuleConfig": {"name": "others"}}), &old_files, false),
            (json!({"certConfig": {"name": "files"}}), &old_files, false),
        ] {
            let mut spec = reads.clone();
            spec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
            let new = daemon_set(&spec, files, "ubuntu24.04").unwrap();
            for has_label in [true, false] {
                let mut template =
                    daemon_set(&reads, &old_files, "ubuntu24.04").unwrap().spec.unwrap().template;
                let labels = template.metadata.as_mut().unwrap().labels.as_mut().unwrap();
                labels.retain(|key, _| has_label || key != keys::SETTINGS_FINGERPRINT);
                labels.insert(REVISION_LABEL.into(), "old".into());
                let pod: Pod = from_value(json!(template)).unwrap();
                let mut revision = Revision::default();
                revision.hash = "old".into();
                revision.template = template;

                let kept = Vec::from_iter(Currency::needs(&revision).then_some(&revision));
                assert_eq!(kept.is_empty(), has_label);
                let currency = Currency::of(Live::new(&new, &Record::of(&new), &kept));
                assert_ne!(currency.change(&pod), Change::None);
                assert_eq!(
                    currency.lacks_only_contents(&pod),
                    is_only_contents,
                    "{spec} {files} {has_label}"
                );
            }
        }
    }
}

#[test]
fn mirrors_and_certificates_go_where_each_family_looks() {
    let spec = json!({"repoConfig": {"name": "files"}, "certConfig": {"name": "files"}});
    let on = |os_tag| daemon_set(&spec, &json!({"a": "1"}), os_tag).map(|set| json!(set).to_string());
    for (os_tags, directories) in [
        (
            &["amzn2", "amzn2023", "almalinux9.4", "fedora41", "azurelinux3.0", "openEuler24.03", "rhel9"][..],
            ["/etc/yum.repos.d/a", "/etc/pki/ca-trust/extracted/pem/a"],
        ),
        (
            &["debian12", "pop22.04", "ubuntu22.04-fips"],
            ["/etc/apt/sources.list.d/a", "/usr/local/share/ca-certificates/a"],
        ),
        (
            &["opensuse-leap15.6", "sle-micro5.5", "sles_sap15.6", "sl-micro6.1"],
            ["/etc/zypp/repos.d/a", "/etc/pki/trust/anchors/a"],
        ),
    ] {
        for os_tag in os_tags {
            let rendered = on(os_tag).unwrap();
            assert!(directories.iter().all(|path| rendered.contains(path)), "{os_tag}");
        }
    }
    assert!(on("olive1").unwrap_err().starts_with("spec.repoConfig"));
}

fn of_policy(driver: Value, site: &Site, running: Option<&DaemonSet>) -> (DaemonSet, Vec<String>) {
    let spec = json!({"driver": driver, "gds": {"enabled": true}});
    let policy = from_value(json!({"metadata": {}, "spec": spec})).unwrap();
    let driver = Driver::of_policy(
        &policy,
        Kind::PolicyDriver,
        "/",
        site,
        gpu_driver_render::Running { daemon_sets: running.as_slice(), last_ready: None },
    )
    .unwrap();
    (render(&driver, &pool("sl-micro6.1"), site, None).unwrap().write.unwrap(), driver.not_acted_on)
}

#[test]
fn default_images_apply_only_to_what_does_not_run_yet() {
    let chart = |version: &str| {
        let mut site = site(&json!({}));
        site.default_images.driver = format!("registry.example:5000/driver:{version}");
        site.default_images.gds = format!("registry.example/gds:{version}");
        site
    };
    let image = |set: &DaemonSet| json!(set)["spec"]["template"]["spec"]["containers"][0]["image"].take();
    let (first, notes) = of_policy(json!({}), &chart("1-grid"), None);
    assert_eq!((image(&first), notes.len()), (json!("registry.example:5000/driver:1-grid-sl-micro6.1"), 0));

    let (later, notes) = of_policy(json!({}), &chart("2"), Some(&first));
    assert_eq!(later, first);
    assert!(notes[0].contains("set spec.driver.version") && notes[1].contains("set spec.gds.version"));

    let (asked, _) = of_policy(json!({"version": "3"}), &chart("2"), Some(&first));
    assert_eq!(image(&asked), "registry.example:5000/driver:3-sl-micro6.1");
    let (tagged, _) = of_policy(json!({"osTag": "sles15-fips"}), &chart("4"), None);
    let (untagged, _) = of_policy(json!({}), &chart("2"), Some(&tagged));
    assert_eq!(image(&untagged), "registry.example:5000/driver:4-sl-micro6.1");

    let mut by_hand = chart("2");
    by_hand.fallbacks.driver = "registry.example/mine:5".into();
    assert_eq!(image(&of_policy(json!({}), &by_hand, Some(&first)).0), "registry.example/mine:5-sl-micro6.1");
}

#[test]
fn taking_a_version_out_again_returns_to_the_image_from_before() {
    let mut site = site(&json!({}));
    site.default_images.gds = "registry.example/gds:1".into();
    for unnamed in [json!({}), json!({"repository": "mirror.example"})] {
        site.default_images.driver = "registry.example/driver:1".into();
        let (first, _) = of_policy(unnamed.clone(), &site, None);
        site.default_images.driver = "registry.example/driver:2".into();
        let mut named = unnamed.clone();
        named["version"] = "3".into();
        let (edited, _) = of_policy(named.clone(), &site, Some(&first));
        let (mut edited, _) = of_policy(named, &site, Some(&edited));
        assert_ne!(edited.spec, first.spec);
        assert_eq!(of_policy(unnamed.clone(), &site, Some(&edited)).0.spec, first.spec);

        // A DaemonSet of the first release, or of NVIDIA's operator, has no such record and keeps its pods.
        let record = edited.metadata.annotations.as_mut().unwrap().get_mut(keys::DAEMON_SET_RECORD).unwrap();
        *record = record.replace("defaultImages", "unknown");
        assert_eq!(of_policy(unnamed, &site, Some(&edited)).0.spec, edited.spec);
    }
}
