//! Taking over a fleet from NVIDIA's operator.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use gpu_driver_api::keys::{self, nfd};
use gpu_driver_lab::{Lab, NodeSpec, OperatorOptions, condition, reference_folder, workspace_root};
use serde_json::{Value, json};

use crate::support::*;

pub(crate) fn digest(pod: &Value) -> &Value {
    items(&pod["spec"]["containers"][0]["env"])
        .iter()
        .find(|var| var["name"] == keys::DIGEST_ENV)
        .map_or(&Value::Null, |var| &var["value"])
}

/// Creates the account of a driver's DaemonSet.
pub(crate) async fn grant_node_access(lab: &Lab, set: &Value) -> Result<()> {
    let account = &set["spec"]["template"]["spec"]["serviceAccountName"];
    lab.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": account}})).await?;
    let subjects = json!([{"kind": "ServiceAccount", "name": account, "namespace": "gpu-operator"}]);
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": account});
    let rbac = |kind: &str| json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "metadata": {"name": account}});
    lab.apply(merged(rbac("ClusterRole"), json!({"rules": [{"apiGroups": [""], "resources": ["nodes", "pods"], "verbs": ["get", "list", "watch", "patch"]}]}))).await?;
    lab.apply(merged(rbac("ClusterRoleBinding"), json!({"roleRef": role, "subjects": subjects})))
        .await
        .map(drop)
}

/// Creates what another operator would have, under `resource`, and gives the DaemonSet as stored.
async fn create_daemon_set(lab: &Lab, resource: &Value, set: &Value) -> Result<Value> {
    grant_node_access(lab, set).await?;
    let owner = json!({"apiVersion": resource["apiVersion"], "kind": resource["kind"], "name": resource["metadata"]["name"], "uid": resource["metadata"]["uid"], "controller": true});
    lab.create(merged(set.clone(), json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"uid": null, "ownerReferences": [owner]}}))).await
}

async fn start_operator(lab: &Lab) -> Result<()> {
    lab.install_chart(merged(no_resources(), json!({"operator": {"upgradeCRD": false}}))).await?;
    lab.start_operator(BINARY, OperatorOptions::default()).await.map(drop)
}

/// A running fleet as another operator leaves it: our own pod, less everything that marks it as ours.
pub(crate) async fn foreign_fleet<'a>(lab: &'a Lab, name: &str, nodes: Vec<NodeSpec>) -> Result<Group<'a>> {
    let labelled = |node: NodeSpec| {
        node.label("group", name)
            .label(keys::OWNER, name)
            .label(keys::deploy::DRIVER, "true")
            .annotation(keys::UPGRADE_ENABLED, "true")
    };
    let nodes = lab.add_nodes(nodes.into_iter().map(labelled)).await?;
    let resource = lab
        .create(driver(
            name,
            json!({"nodeSelector": {"group": name}, "upgradePolicy": {"maxUnavailable": "100%"}}),
        ))
        .await?;
    let described =
        gpu_driver_render::Driver::of_nvidia_driver(&serde_json::from_value(resource.clone())?, "/")?;
    let site = gpu_driver_render::Site::new("gpu-operator", "registry.example/their-manager:v1");
    let pool = serde_json::from_value(json!({"osTag": "ubuntu24.04"}))?;
    let mut set =
        serde_json::to_value(described.render_as(&format!("theirs-{name}"), &pool, &site, None)?.write)?;
    let ours = text(digest(&set["spec"]["template"])).to_owned();
    set = serde_json::from_str(&set.to_string().replace(&ours, "2591032175"))?;
    set["metadata"]["annotations"] = json!({"nvidia.com/last-applied-hash": "1"});
    set["spec"]["template"]["metadata"]["annotations"] = json!({});
    set["spec"]["template"]["spec"]["nodeSelector"] = json!({"group": name, keys::OWNER: name, keys::deploy::DRIVER: "true", nfd::OS_ID: "ubuntu", nfd::OS_VERSION: "24.04"});
    create_daemon_set(lab, &resource, &set).await?;
    let group = Group::of(lab, "NVIDIADriver", name, &nodes);
    group.pods_run(OLD).await?;
    Ok(group)
}

#[tokio::test]
async fn a_running_fleet_is_taken_over_in_silence() -> Result<()> {
    let lab = Lab::start().await?;
    lab.create(cluster_policy(json!({"driver": {"useNvidiaDriverCRD": true}}))).await?;
    let calm = foreign_fleet(&lab, "calm", NodeSpec::new("calm").times(2)).await?;
    let changed = foreign_fleet(&lab, "changed", NodeSpec::new("changed").times(2)).await?;
    let orphaned = foreign_fleet(&lab, "orphaned", NodeSpec::new("orphaned").times(1)).await?;
    let states = [
        "upgrade-required",
        "cordon-required",
        "wait-for-jobs-required",
        "pod-deletion-required",
        "drain-required",
        "pod-restart-required",
        "validation-required",
        "uncordon-required",
        "upgrade-failed",
    ];
    let node = |state: &str, name: &str| NodeSpec::new(name).label(keys::UPGRADE_STATE, state);
    let mut specs: Vec<_> = states
        .iter()
        .enumerate()
        .map(|(index, state)| match index {
            0 | 1 => node(state, state),
            // As `migrate` leaves it, once a person has agreed.
            _ => node(state, state).cordoned().annotation(keys::OPERATOR_CORDON, "false"),
        })
        .collect();
    specs.push(node("pod-deletion-required", "unknown").cordoned());
    specs.push(
        node("pod-deletion-required", "administrators").cordoned().annotation(keys::REFERENCE_CORDON, "true"),
    );
    let midway = foreign_fleet(&lab, "midway", specs).await?;
    for group in [&calm, &changed, &midway, &orphaned] {
        lab.run_jobs_on(&group.nodes).await?;
    }
    // These happen while no operator runs.
    midway.upgrade().await?;
    lab.label_node("changed-1", json!({keys::UPGRADE_SKIP: "true"})).await?;
    changed.upgrade().await?;
    lab.kubectl(&["delete", "daemonset", "theirs-orphaned", "--cascade=orphan"]).await?;
    let (uids, skipped, monitor) =
        (calm.pod_uids().await?, changed.pod_uids().await?["changed-1"].clone(), lab.monitor().await?);
    let orphan = orphaned.pod_uids().await?;
    start_operator(&lab).await?;

    calm.ready().await?;
    midway.runs(NEW).await?;
    for (index, name) in midway.nodes.iter().enumerate() {
        let node = midway.in_state(index, "upgrade-done").await?;
        assert_eq!(
            upgrade_traces(&node),
            Vec::from_iter(["administrators", "unknown"].contains(&name.as_str()).then_some("a cordon")),
            "{name}"
        );
        assert!(node["metadata"]["annotations"][keys::REFERENCE_CORDON].is_null());
    }
    orphaned.runs(OLD).await?;
    assert_ne!(orphaned.pod_uids().await?, orphan);

    // A revert finds the inherited digest again, so the node that never left it is left alone.
    Group { nodes: vec!["changed-0".into()], ..changed.clone() }.pods_run(NEW).await?;
    changed.set(json!({"version": OLD})).await?;
    changed.runs(OLD).await?;
    assert_eq!(
        (digest(&lab.driver_pod("changed-0").await?), &changed.pod_uids().await?["changed-1"]),
        (&json!("2591032175"), &skipped)
    );

    // The inherited placement goes once the labels have been there for a while.
    let record = || async {
        let record: Value = serde_json::from_str(text(
            &lab.get("DaemonSet", "theirs-calm").await?["metadata"]["annotations"][keys::DAEMON_SET_RECORD],
        ))?;
        record["labelledSince"].is_number().then_some(record).context("not all nodes are labelled")
    };
    let backdated =
        merged(lab.eventually("all nodes are labelled", record).await?, json!({"labelledSince": 1}));
    lab.patch(
        "DaemonSet",
        "theirs-calm",
        json!({"metadata": {"annotations": {keys::DAEMON_SET_RECORD: backdated.to_string()}}}),
    )
    .await?;
    let narrowed = || async {
        verify!(
            lab.get("DaemonSet", "theirs-calm").await?["spec"]["template"]["spec"]["nodeSelector"]
                [keys::POOL]
                == "theirs-calm"
        )
    };
    lab.eventually("the DaemonSet follows our labels alone", narrowed).await?;
    calm.stays_untouched(&uids).await?;
    assert!(!monitor.sync().await?.ever_cordoned.iter().any(|node| node.starts_with("calm")));
    calm.upgrade().await?;
    calm.runs(NEW).await?;
    assert_safe(&monitor).await
}

#[tokio::test]
#[ignore = "needs GPU_DRIVER_REFERENCE"]
async fn nvidias_driver_resources_are_taken_over_in_silence() -> Result<()> {
    let cases = ["plain", "options", "precompiled", "sles", "vgpu", "vgpu-host-manager"]
        .map(|case| format!("nvidiadriver-{case}"));
    take_over(&cases).await
}

#[tokio::test]
#[ignore = "needs GPU_DRIVER_REFERENCE"]
async fn nvidias_plain_cluster_policy_is_taken_over_in_silence() -> Result<()> {
    take_over(&["clusterpolicy-plain".into()]).await
}

#[tokio::test]
#[ignore = "needs GPU_DRIVER_REFERENCE"]
async fn nvidias_cluster_policy_with_options_is_taken_over_in_silence() -> Result<()> {
    take_over(&["clusterpolicy-options".into()]).await
}

/// Recreates what NVIDIA's operator made of one case, and gives its driver and its DaemonSets as stored.
async fn restore<'a>(lab: &'a Lab, file: &Path) -> Result<(Group<'a>, Vec<Value>)> {
    let case: Value = serde_json::from_str(&std::fs::read_to_string(file)?)?;
    for (section, kind, field) in [("configMaps", "ConfigMap", "data"), ("secrets", "Secret", "stringData")] {
        for (name, data) in case[section].as_object().into_iter().flatten() {
            lab.apply(json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, field: data}))
                .await?;
        }
    }
    let mut resource = Value::Null;
    for given in items(&case["resources"]) {
        resource =
            lab.apply(without_components(merged(given.clone(), json!({"metadata": {"uid": null}})))).await?;
    }
    let mut served = Vec::new();
    for node in items(&case["nodes"]) {
        let name = text(&node["name"]);
        lab.add_node(NodeSpec::new(name).undiscovered()).await?;
        lab.patch(
            "Node",
            name,
            json!({"metadata": {"labels": node["labels"], "annotations": node["annotations"]}}),
        )
        .await?;
        // The host manager's node is not labelled for it, so it has no pod.
        served.extend((resource["spec"]["driverType"] != "vgpu-host-manager").then(|| name.to_owned()));
    }
    let mut sets = Vec::new();
    for set in items(&case["daemonSets"]) {
        sets.push(create_daemon_set(lab, &resource, set).await?);
    }
    let group = Group::of(
        lab,
        if resource["kind"] == "ClusterPolicy" { "ClusterPolicy" } else { "NVIDIADriver" },
        text(&resource["metadata"]["name"]),
        &served,
    );
    group.pods_run("580").await?;
    Ok((group, sets))
}

async fn take_over(cases: &[String]) -> Result<()> {
    let reference = reference_folder()?;
    let lab = Lab::builder().crd_folder(reference.join("crds")).start().await?;
    let mut fleets = Vec::new();
    for case in cases {
        let (group, sets) = restore(&lab, &reference.join(format!("daemonsets/{case}.json"))).await?;
        lab.run_jobs_on(&group.nodes).await?;
        fleets.push((group.pod_uids().await?, group, sets));
    }
    let monitor = lab.monitor().await?;
    start_operator(&lab).await?;

    let mut found = BTreeSet::new();
    for (_, group, sets) in &fleets {
        let resource = group.ready().await?;
        let message = text(&condition(&resource, "Ready")["message"]);
        assert!(
            message.contains("CRD lacks")
                && message.contains(".osTag")
                && message.contains("status.blockers"),
            "{message}"
        );
        for theirs in sets {
            let ours = lab.get("DaemonSet", text(&theirs["metadata"]["name"])).await?;
            assert_eq!(ours["metadata"]["uid"], theirs["metadata"]["uid"]);
            let compared = |set: &Value| json!({"labels": set["metadata"]["labels"], "annotations": set["metadata"]["annotations"], "spec": set["spec"]});
            differences(&compared(theirs), &compared(&ours), "", &mut found);
        }
    }
    futures::future::try_join_all(fleets.iter().map(|(uids, group, _)| group.stays_untouched(uids))).await?;
    assert_eq!(monitor.sync().await?.ever_cordoned, [""; 0]);
    let list = "bins/gpu-driver-operator/tests/cluster/takeover_differences.txt";
    let listed = std::fs::read_to_string(workspace_root().join(list))?;
    let unlisted: Vec<_> = found.iter().filter(|path| !listed.contains(&format!("`{path}`"))).collect();
    assert!(unlisted.is_empty(), "{list} does not list {unlisted:#?}");

    for (_, group, _) in &fleets {
        let change = json!({"version": "595", "upgradePolicy": {"autoUpgrade": true}});
        group.set(if group.kind == "ClusterPolicy" { json!({"driver": change}) } else { change }).await?;
    }
    for (_, group, _) in &fleets {
        group.runs(":595").await?;
    }

    // Our CRDs go over NVIDIA's without losing anything that is stored.
    let (_, group, _) = &fleets[0];
    let spec = lab.get("ClusterPolicy", "cluster-policy").await?["spec"].clone();
    lab.upgrade_chart(no_resources()).await?;
    group
        .status("has the whole status", |resource| {
            resource["status"]["nodes"]["updated"] == group.nodes.len()
                && !resource["status"].to_string().contains("CRD lacks")
        })
        .await?;
    assert_eq!(lab.get("ClusterPolicy", "cluster-policy").await?["spec"], spec);
    assert_safe(&monitor).await
}

/// The paths at which two objects differ. Lists of named things are compared by name, mounts by their
/// path, and the way down to the pod is left out.
fn differences(theirs: &Value, ours: &Value, path: &str, found: &mut BTreeSet<String>) {
    let keyed = |list: &Value| {
        let key = |item: &Value| item.get("mountPath").or(item.get("name")).map(|key| text(key).to_owned());
        // The last of a repeated variable is the one that counts.
        list.as_array()?
            .iter()
            .map(|item| Some((key(item)?, item.clone())))
            .collect::<Option<serde_json::Map<_, _>>>()
    };
    let members = |value: &Value| value.as_object().cloned().or_else(|| keyed(value));
    match members(theirs).zip(members(ours)) {
        _ if theirs == ours => {}
        Some((theirs, ours)) => {
            for key in theirs.keys().chain(ours.keys()) {
                let below = format!("{path}{}{key}", if path.is_empty() { "" } else { " > " });
                differences(
                    theirs.get(key).unwrap_or_default(),
                    ours.get(key).unwrap_or_default(),
                    &below,
                    found,
                );
            }
        }
        None => {
            let path = path
                .replace("spec > template > spec > ", "")
                .replace("spec > template > metadata > ", "pod ");
            // A mount that is there on both sides under another volume's name is listed with the volumes.
            let renamed = path.contains("volumeMounts") && path.ends_with(" > name");
            found.extend((!renamed).then_some(path));
        }
    }
}
