//! What `status`, `explain` and `plan` say of components, compared with what the operator then does.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{GpuJob, NodeSpec, Pods};
use serde_json::{Value, json};

use crate::fixture::{Fixture, HALTED, Run, items, text};

/// The ClusterPolicy or the GPUCluster.
struct Stack<'a> {
    lab: &'a Fixture,
    kind: &'static str,
    name: &'static str,
}

impl Stack<'_> {
    /// The stored resource with `patch` merged into it, as `kubectl get -o json` and an editor would give it.
    async fn manifest(&self, patch: &Value) -> Result<String> {
        let patch = patch.to_string();
        let dry_run =
            ["patch", self.kind, self.name, "--type=merge", "--dry-run=server", "-ojson", "-p", &patch];
        self.lab.kubectl(&dry_run).await
    }

    /// The UID of each component's pod, by component and node.
    async fn pods(&self) -> Result<BTreeMap<(String, String), Value>> {
        let sets = self.lab.list("DaemonSet", "nvidia.com/gpu-driver.component").await?;
        let entry = |pod: &Value| {
            let owner = &pod["metadata"]["ownerReferences"][0]["uid"];
            let set = sets.iter().find(|set| set["metadata"]["uid"] == *owner)?;
            let component = text(&set["metadata"]["labels"]["nvidia.com/gpu-driver.component"]);
            Some(((component.into(), text(&pod["spec"]["nodeName"]).into()), pod["metadata"]["uid"].clone()))
        };
        Ok(self.lab.list("Pod", "").await?.iter().filter_map(entry).collect())
    }

    /// Plans a change, makes it, and checks that the pods fare as planned. Returns each component's effect, if it
    /// has one, and the plan as text.
    async fn change(&self, patch: Value) -> Result<(Value, Run)> {
        let (manifest, before) = (self.manifest(&patch).await?, self.pods().await?);
        let printed = self.lab.plan(&manifest, &[]).await?;
        printed.says(0, &["would be changed"])?;
        let plan = self.lab.plan(&manifest, &["-o", "json"]).await?.json()?;
        self.lab.patch(self.kind, self.name, patch).await?;
        self.lab.plugin(&["status", "--watch"]).await?.says(0, &[])?;

        let mut planned = BTreeMap::new();
        for component in items(&plan["components"]) {
            for fate in ["startsOn", "restartsOn", "stopsOn"] {
                let key = |node| (text(&component["name"]).to_owned(), text(node).to_owned());
                planned.extend(items(&component[fate]).iter().map(|node| (key(node), fate)));
            }
        }
        let check = || async {
            let after = self.pods().await?;
            let fate = |key: &(String, String)| match (before.get(key), after.get(key)) {
                (None, _) => Some((key.clone(), "startsOn")),
                (_, None) => Some((key.clone(), "stopsOn")),
                (old, new) => (old != new).then(|| (key.clone(), "restartsOn")),
            };
            let seen: BTreeMap<_, _> = before.keys().chain(after.keys()).filter_map(fate).collect();
            ensure!(seen == planned, "{seen:?} against\n{}", printed.out);
            Ok(())
        };
        self.lab.eventually("the pods have fared as planned", check).await?;
        let touched = items(&plan["components"]).iter().filter(|component| component["effect"] != "none");
        let effects = touched.map(|it| (text(&it["name"]).to_owned(), it["effect"].clone()));
        Ok((Value::Object(effects.collect()), printed))
    }

    async fn ask_for_components(&self) -> Result<(Value, Run)> {
        self.change(json!({"metadata": {"annotations": {keys::DEPLOY_COMPONENTS: "true"}}})).await
    }

    async fn status_says(&self, phrases: &[&str]) -> Result<()> {
        let check = || async { self.lab.plugin(&["status"]).await?.says(0, phrases) };
        self.lab.eventually("status has caught up", check).await
    }
}

#[tokio::test]
async fn components_are_shown_explained_and_planned() -> Result<()> {
    let lab = Fixture::with_values(json!({})).await?;
    lab.set_stop_delay(std::time::Duration::ZERO);
    lab.add_nodes(NodeSpec::new("gpu").needs_plugin().times(2)).await?;
    lab.node_becomes("gpu-1", "has its driver", |node| {
        node["metadata"]["labels"][keys::UPGRADE_STATE] == "upgrade-done"
    })
    .await?;
    let policy = Stack { lab: &lab, kind: "ClusterPolicy", name: "cluster-policy" };

    lab.plugin(&["status", "--watch"]).await?.says(0, &["components are not managed", "annotate"])?;
    let (effects, plan) = policy.ask_for_components().await?;
    assert_eq!([&effects["toolkit"], &effects["devicePlugin"], &effects["runtimeClasses"]], ["create"; 3]);
    plan.says(0, &["starts on 2 nodes: gpu-0, gpu-1", "2 nodes left alone"])?;
    policy
        .status_says(&["driver 2/2 > toolkit 2/2 > devicePlugin 2/2 > gpus 2/2 (16 allocatable)\n"])
        .await?;

    let spec = json!({
        "devicePlugin": {"env": [{"name": "PASS_DEVICE_SPECS", "value": "false"}]},
        "gfd": {"enabled": false}, "daemonsets": {"labels": {"team": "ml"}},
    });
    let (effects, plan) = policy.change(json!({"spec": spec})).await?;
    assert_eq!(
        [&effects["devicePlugin"], &effects["gfd"], &effects["toolkit"]],
        ["replace", "remove", "update"]
    );
    plan.says(0, &["restarts on 2 nodes", "stops on 2 nodes", "restarts nothing"])?;

    a_driver_upgrade_is_planned_under_them(&lab).await?;
    a_broken_link_is_named(&policy).await?;
    a_viewer_sees_the_chain(&lab).await?;

    let unusable = json!({"spec": {"devicePlugin": {"config": {"name": "missing"}}}});
    let plan = lab.plan(&policy.manifest(&unusable).await?, &[]).await?;
    plan.says(HALTED, &["Component devicePlugin does not finish", "missing"])?;
    lab.patch(policy.kind, policy.name, unusable).await?;
    lab.plugin(&["status", "--watch", "cluster-policy"]).await?.says(HALTED, &["missing"])?;
    lab.plugin(&["status", "--watch", "default"]).await?.says(0, &["default: ready"])
}

async fn a_driver_upgrade_is_planned_under_them(lab: &Fixture) -> Result<()> {
    let job = lab.run_job(GpuJob::scheduled_on("gpu-0")).await?;
    let driver = Stack { lab, kind: "NVIDIADriver", name: "default" };
    let manifest = driver.manifest(&json!({"spec": {"version": "999.1.1"}})).await?;
    lab.plan(&manifest, &[]).await?.says(0, &[&format!("evicts {job}\n"), "2 nodes drained, 1 pod evicted"])
}

async fn a_broken_link_is_named(policy: &Stack<'_>) -> Result<()> {
    let lab = policy.lab;
    let fault = lab.hold_unready(Pods::device_plugins().on("gpu-1"));
    policy.status_says(&["devicePlugin 1/2 > gpus 1/2 (8 allocatable): breaks at devicePlugin"]).await?;
    let status = lab.plugin(&["status", "-o", "json"]).await?.json()?;
    let blocker = &status["stacks"][0]["blockers"][0];
    assert_eq!([&blocker["node"], &blocker["component"]], ["gpu-1", "devicePlugin"], "{status}");
    assert_eq!([&status["outcome"], &status["drivers"][0]["outcome"]], ["underWay", "done"]);

    lab.plugin(&["explain", "gpu-1"])
        .await?
        .says(0, &["Breaks at:   devicePlugin", "none is allocatable"])?;
    let healthy = lab.explain("gpu-0").await?;
    let names: Vec<_> = items(&healthy["chain"]).iter().map(|link| text(&link["name"])).collect();
    assert!(names.starts_with(&["driver", "toolkit"]) && names.ends_with(&["gpus"]), "{healthy}");
    assert!(healthy["breaksAt"].is_null(), "{healthy}");
    lab.release(fault);
    lab.plugin(&["status", "--watch"]).await?.says(0, &[])
}

/// With only the rights that the manual lists.
async fn a_viewer_sees_the_chain(lab: &Fixture) -> Result<()> {
    let kinds = "nvidiadrivers,clusterpolicies,gpuclusters,nodes,pods,daemonsets,poddisruptionbudgets,\
        controllerrevisions,configmaps";
    lab.kubectl(&["create", "serviceaccount", "viewer"]).await?;
    lab.kubectl(&["create", "clusterrole", "viewer", "--verb=get,list,watch", "--resource", kinds]).await?;
    let subject = "--serviceaccount=gpu-operator:viewer";
    lab.kubectl(&["create", "clusterrolebinding", "viewer", "--clusterrole=viewer", subject]).await?;
    let kubeconfig = lab.kubeconfig_for("viewer").await?;
    let check = || async {
        let answer = Run::of(&kubeconfig, &["explain", "gpu-0", "-o", "json"], b"").await?.json()?;
        ensure!(answer["chain"] == lab.explain("gpu-0").await?["chain"], "{answer}");
        Ok(())
    };
    lab.eventually("a viewer sees what an administrator does", check).await
}

#[tokio::test]
async fn the_components_of_a_gpu_cluster_are_shown_and_planned() -> Result<()> {
    let values = json!({
        "clusterPolicy": {"deployCR": false}, "gpuCluster": {"deployCR": true}, "driver": {"enabled": false},
    });
    let lab = Fixture::with_values(values).await?;
    if !lab.has_dra() {
        return Ok(());
    }
    lab.set_stop_delay(std::time::Duration::ZERO);
    lab.add_node(NodeSpec::new("gpu").needs_plugin().host_driver("580.1")).await?;
    let cluster = Stack { lab: &lab, kind: "GPUCluster", name: "gpu-cluster" };
    lab.node_becomes("gpu", "is labelled", |node| node["metadata"]["labels"][keys::GPU_PRESENT] == "true")
        .await?;

    let (effects, _) = cluster.ask_for_components().await?;
    assert_eq!([&effects["draDriver"], &effects["validator"]], ["create"; 2]);
    cluster.status_says(&["  draDriver 1/1 > gpus 1/1 (8 allocatable)\n"]).await?;
    lab.plugin(&["explain", "gpu"]).await?.says(0, &["8 in its ResourceSlices"])?;

    lab.add_claim_template().await?;
    lab.run_job(GpuJob::scheduled_on("gpu").by_claim()).await?;
    let off = json!({"spec": {"draDriver": {"enabled": false}, "dcgmExporter": {"enabled": false}}});
    let plan = lab.plan(&cluster.manifest(&off).await?, &[]).await?;
    plan.says(HALTED, &["Component draDriver does not finish", "default/job-gpu holds a GPU claim"])
}
