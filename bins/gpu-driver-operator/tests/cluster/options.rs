//! Optional parts of the driver pod, the objects that they read, and OpenShift.

use anyhow::Result;
use gpu_driver_api::keys::{self, nfd};
use gpu_driver_lab::{Lab, NodeSpec};
use serde_json::{Value, json};

use crate::support::*;

fn object(kind: &str, name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, if kind == "Secret" { "stringData" } else { "data" }: data})
}

fn env<'a>(container: &'a Value, name: &str) -> &'a str {
    items(&container["env"]).iter().find(|var| var["name"] == name).map_or("", |var| text(&var["value"]))
}

#[tokio::test]
async fn missing_objects_are_named_and_their_contents_reach_the_pod() -> Result<()> {
    let cluster = Cluster::start().await?;
    let group = Group::new(&cluster, "refs", 1, json!({"driverType": "vgpu"})).await?;
    let (uids, before) = (group.pod_uids().await?, group.daemon_sets().await?[0]["spec"].clone());
    let sidecar = |image: &str| json!({"enabled": true, "image": image, "version": "1", "imagePullSecrets": ["pull"], "args": ["true", "$(reboot); 1"]});
    let options = json!({
        "repoConfig": {"name": "files.v1"}, "certConfig": {"name": "files.v1"}, "licensingConfig": {"secretName": "licence"}, "secretEnv": "env",
        "gds": sidecar("registry.example/gds"), "gdrcopy": sidecar("registry.example/gdrcopy"), "rdma": {"enabled": true}, "imagePullSecrets": ["pull"],
        "livenessProbe": {"periodSeconds": 20}, "readinessProbe": {"failureThreshold": 2}, "startupProbe": {"periodSeconds": 5},
    });
    group.set(options).await?;
    for (words, fix) in [
        (
            ["spec.repoConfig", "ConfigMap \"files.v1\""],
            object("ConfigMap", "files.v1", json!({"mirror.list": "x"})),
        ),
        (
            ["spec.licensingConfig", "Secret \"licence\" does not"],
            object("Secret", "licence", json!({"gridd.conf": "x"})),
        ),
        (
            ["\"licence\"", "no key client_configuration_token.tok"],
            object("Secret", "licence", json!({"gridd.conf": "x", "client_configuration_token.tok": "x"})),
        ),
        (["spec.secretEnv", "Secret \"env\""], object("Secret", "env", json!({"TOKEN": "hunter2"}))),
    ] {
        group.reports("notReady", "MissingReference", &words).await?;
        assert_eq!((&group.daemon_sets().await?[0]["spec"], &group.pod_uids().await?), (&before, &uids));
        cluster.apply(fix).await?;
    }
    group.ready().await?;
    let pod = cluster.driver_pod("refs-0").await?;
    let [main, peermem, gds, gdrcopy] = items(&pod["spec"]["containers"]) else { panic!("{pod}") };
    assert_eq!(
        [&peermem["name"], &gdrcopy["image"]],
        ["nvidia-peermem-ctr", "registry.example/gdrcopy:1-ubuntu24.04"]
    );
    assert_eq!(
        (&gds["args"], &pod["spec"]["imagePullSecrets"]),
        (&json!(["true", "$(reboot); 1"]), &json!([{"name": "pull"}]))
    );
    assert_eq!(
        [
            &main["livenessProbe"]["periodSeconds"],
            &main["readinessProbe"]["failureThreshold"],
            &main["startupProbe"]["failureThreshold"]
        ],
        [20, 2, 120]
    );

    // New contents need a new pod.
    for edit in [
        object("Secret", "env", json!({"TOKEN": "hunter3"})),
        object("ConfigMap", "files.v1", json!({"mirror.list": "y"})),
    ] {
        let uids = group.pod_uids().await?;
        cluster.apply(edit).await?;
        cluster
            .eventually("the pod is replaced", || async { verify!(group.pod_uids().await? != uids) })
            .await?;
        group.runs(OLD).await?;
    }
    assert!(!cluster.operator.log().contains("hunter"));

    // Another release of the chart brings another manager image, and restarts nothing.
    let uids = group.pod_uids().await?;
    cluster.upgrade_chart(merged(no_default_driver(), json!({"operator": {"version": "9.9.9"}}))).await?;
    cluster
        .eventually("the old operator has stopped", || async {
            verify!(cluster.operator.exit_status().is_some())
        })
        .await?;
    cluster.start_operator(BINARY, Default::default()).await?;
    let updated = || async {
        verify!(
            text(&group.daemon_sets().await?[0]["spec"]["template"]["spec"]["initContainers"][0]["image"])
                .ends_with(":9.9.9")
        )
    };
    cluster.eventually("the template has the new manager", updated).await?;
    group.stays_untouched(&uids).await?;
    group.ready().await.map(drop)
}

fn open_crd(group: &str, kind: &str, plural: &str, scope: &str) -> Value {
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.{group}")},
        "spec": {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]},
    })
}

#[tokio::test]
async fn openshift_gets_its_constraints_toolkit_and_proxy() -> Result<()> {
    let lab = Lab::builder()
        .extra_crd(open_crd("config.openshift.io", "ClusterVersion", "clusterversions", "Cluster"))
        .extra_crd(open_crd("config.openshift.io", "Proxy", "proxies", "Cluster"))
        .extra_crd(open_crd("image.openshift.io", "ImageStream", "imagestreams", "Namespaced"))
        .extra_crd(open_crd(
            "security.openshift.io",
            "SecurityContextConstraints",
            "securitycontextconstraints",
            "Cluster",
        ))
        .start()
        .await?;
    let config = |kind: &str, name: &str, rest| {
        merged(
            json!({"apiVersion": "config.openshift.io/v1", "kind": kind, "metadata": {"name": name}}),
            rest,
        )
    };
    let history =
        json!([{"state": "Partial", "version": "4.20.0"}, {"state": "Completed", "version": "4.19.3"}]);
    lab.create(config("ClusterVersion", "version", json!({"status": {"history": history}}))).await?;
    lab.create(config(
        "Proxy",
        "cluster",
        json!({"spec": {"httpsProxy": "http://proxy.example:3128", "trustedCA": {"name": "corp"}}}),
    ))
    .await?;
    lab.add_namespace("openshift").await?;
    let tags = ["latest", "9.6.1"]
        .map(|name| json!({"name": name, "from": {"name": format!("registry.example/toolkit:{name}")}}));
    lab.create(json!({"apiVersion": "image.openshift.io/v1", "kind": "ImageStream", "metadata": {"name": "driver-toolkit", "namespace": "openshift"}, "spec": {"tags": tags}})).await?;
    let cluster = Cluster::on(
        lab,
        drivers_only(json!({"platform": {"openshift": true}, "driver": {"hostNetwork": true}})),
    )
    .await?;
    let node = |name, build| {
        NodeSpec::new(name).os("rhcos", "4.19").runtime("cri-o://1.32.0").label(nfd::OSTREE, build)
    };
    let group = Group::of(
        &cluster,
        "NVIDIADriver",
        "default",
        &cluster.add_nodes([node("known", "9.6.1"), node("newer", "9.6.2")]).await?,
    );
    group.runs("-rhcos4.19").await?;

    let pod = cluster.driver_pod("known").await?;
    let [main, toolkit] = items(&pod["spec"]["containers"]) else { panic!("{pod}") };
    assert_eq!(
        [&main["command"][0], &main["args"][0], &toolkit["image"]],
        ["ocp_dtk_entrypoint", "nv-ctr-run-with-dtk", "registry.example/toolkit:9.6.1"]
    );
    assert_eq!(
        [env(main, "OPENSHIFT_VERSION"), env(main, "https_proxy"), env(toolkit, "RHCOS_VERSION")],
        ["4.19", "http://proxy.example:3128", "9.6.1"]
    );
    assert!(
        items(&main["volumeMounts"])
            .iter()
            .any(|mount| mount["mountPath"] == "/etc/pki/ca-trust/extracted/pem")
    );
    let pod = cluster.driver_pod("newer").await?;
    assert_eq!(
        [
            text(&pod["metadata"]["labels"][keys::TOOLKIT_IMAGE_MISSING]),
            env(&pod["spec"]["containers"][0], "RHCOS_IMAGE_MISSING")
        ],
        ["true"; 2]
    );
    for metric in ["enabled", "rhcos_tags_missing"] {
        assert_eq!(
            cluster.operator.metric(&format!("gpu_operator_openshift_driver_toolkit_{metric}")).await?,
            1.0
        );
    }
    let constraints =
        cluster.get("SecurityContextConstraints", "nvidia-gpu-driver-default-rhcos4.19").await?;
    assert_eq!(
        (&constraints["allowHostNetwork"], &constraints["users"][0]),
        (&json!(true), &json!("system:serviceaccount:gpu-operator:nvidia-gpu-driver-default-rhcos4.19"))
    );

    // A new proxy changes the pods, so it is a rollout, and each pool's first node is a canary.
    let spare = cluster.add_nodes([node("spare", "9.6.1")]).await?;
    let spare = Group { nodes: spare, ..group.clone() };
    spare.runs("-rhcos4.19").await?;
    group.set(json!({"upgradePolicy": {"canary": {"manual": true}}})).await?;
    group.status("is complete", |it| it["status"]["rollout"]["canariesPassed"] == true).await?;
    let uids = spare.pod_uids().await?;
    cluster.patch("Proxy", "cluster", json!({"spec": {"httpsProxy": "http://new.example:3128"}})).await?;
    spare.blocked(0, "AwaitingPromotion", "").await?;
    assert_eq!(spare.pod_uids().await?, uids);
    assert_eq!(
        env(&cluster.driver_pod("known").await?["spec"]["containers"][0], "https_proxy"),
        "http://new.example:3128"
    );

    // What OpenShift injects must survive the operator's writes.
    let bundle = json!({"ca-bundle.crt": "injected"});
    cluster.patch("ConfigMap", "gpu-operator-trusted-ca", json!({"data": bundle})).await?;
    let second = Group::create(&cluster, "second", 1, json!({})).await?;
    second.runs(OLD).await?;
    let shared = cluster.get("ConfigMap", "gpu-operator-trusted-ca").await?;
    let drivers =
        items(&shared["metadata"]["ownerReferences"]).iter().filter(|it| it["kind"] == "NVIDIADriver");
    assert_eq!((&shared["data"], drivers.count()), (&bundle, 2));
    Ok(())
}
