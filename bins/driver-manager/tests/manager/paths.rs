//! What each path does to pods, modules and devices.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_host::{Change, Holder, Host, HostDriver, PciDevice};
use gpu_driver_lab::{Pods, WORKLOAD_NAMESPACE};
use gpu_driver_manager::Outcome;
use serde_json::{Value, json};

use crate::fixture::{Case, DEVICE_PLUGIN, OLD, scenarios};
use crate::tap::Trouble;

const GPU: &str = "0000:01:00.0";
const A_MOMENT: Duration = Duration::from_secs(1);

scenarios![
    host_driver_is_labelled_and_left,
    failing_host_driver_is_not_unloaded,
    first_install_frees_the_gpus,
    operands_restart_after_the_driver_has_unloaded_itself,
    same_configuration_keeps_modules_and_jobs,
    full_uninstall_goes_in_order,
    only_running_gpu_workloads_are_evicted,
    one_forbidden_pod_stops_all_evictions,
    full_drain_removes_a_hidden_holder,
    full_drain_follows_a_failed_eviction,
    daemon_sets_anywhere_are_awaited,
    dra_plugin_outlives_claim_holders,
    claim_holder_keeps_the_dra_plugin,
    reboot_restarts_only_the_dra_plugin,
    mofed_is_awaited_with_the_node_open,
    failed_first_install_resumes_the_dra_plugin,
    stuck_operand_is_named_and_resumed,
    every_request_may_fail_once,
];

async fn host_driver_is_labelled_and_left(case: Case<'_>) -> Result<()> {
    case.host.set_host_driver(HostDriver::Working("580.1".into()));
    case.succeeds_with(Outcome::HostDriver("580.1".into())).await?;
    ensure!(case.host.changes().is_empty());
    case.took(&["mark"])
}

async fn failing_host_driver_is_not_unloaded(case: Case<'_>) -> Result<()> {
    case.host.reboot();
    case.host.load_module("nvidia", None);
    case.fails_with(&["has no nvidia-smi", "FORCE_REINSTALL"]).await?;
    case.host.set_host_driver(HostDriver::Failing("version mismatch".into()));
    case.fails_with(&["version mismatch", "FORCE_REINSTALL"]).await?;
    ensure!(case.is_loaded()?);
    case.took(&[])
}

async fn first_install_frees_the_gpus(case: Case<'_>) -> Result<()> {
    case.host.reboot();
    case.host.load_module("nouveau", None);
    case.host.add_device(PciDevice::gpu(GPU).bound_to("vfio-pci"));
    case.succeeds_with(Outcome::NoDriver).await?;
    ensure!(case.host.changes() == [Change::Unloaded("nouveau".into()), Change::Unbound(GPU.into())]);
    ensure!(case.host.has_run_driver_container(), "the next run would take the node for rebooted");
    case.took(&[])
}

async fn operands_restart_after_the_driver_has_unloaded_itself(case: Case<'_>) -> Result<()> {
    let plugin = case.running_pod(DEVICE_PLUGIN).await?;
    for module in case.host.modules()?.unload_order() {
        case.host.unload(module).await?;
    }
    case.succeeds_with(Outcome::NoDriver).await?;
    ensure!(case.running_pod(DEVICE_PLUGIN).await?["metadata"]["uid"] != plugin["metadata"]["uid"]);
    ensure!(case.host.loaded_digest()?.as_deref() == Some(""));
    ensure!(case.host.changes().contains(&Change::MarkersRemoved));
    case.took(&["pause", "restore"])
}

async fn same_configuration_keeps_modules_and_jobs(mut case: Case<'_>) -> Result<()> {
    let job = case.lab.run_job(case.job("train")).await?;
    let plugin = case.running_pod(DEVICE_PLUGIN).await?;
    case.set(keys::DIGEST_ENV, OLD);
    case.succeeds_with(Outcome::SameConfiguration).await?;
    ensure!(case.has_pod(&job).await? && case.host.changes() == [Change::MarkersRemoved, Change::Unmounted]);
    ensure!(case.running_pod(DEVICE_PLUGIN).await?["metadata"]["uid"] != plugin["metadata"]["uid"]);
    case.took(&["pause", "restore"])
}

async fn full_uninstall_goes_in_order(mut case: Case<'_>) -> Result<()> {
    case.host.load_module("nvidia_drm", Some("nvidia_modeset"));
    case.host.load_module("nouveau", None);
    case.host.add_device(PciDevice::gpu(GPU).bound_to("vfio-pci"));
    case.set(keys::DIGEST_ENV, OLD);
    case.set("FORCE_REINSTALL", "True");
    case.succeeds_with(Outcome::Uninstalled).await?;

    let mut expected = vec![Change::MarkersRemoved];
    expected.extend(
        ["nvidia_drm", "nvidia_modeset", "nvidia_uvm", "nvidia"].map(|name| Change::Unloaded(name.into())),
    );
    expected.extend([Change::Unmounted, Change::Unloaded("nouveau".into()), Change::Unbound(GPU.into())]);
    ensure!(case.host.changes() == expected, "{:?}", case.host.changes());
    Ok(())
}

/// Adds a DaemonSet in the workload namespace, on this node alone, and returns its pod.
async fn daemon_set(case: &Case<'_>, app: &str, mut spec: Value) -> Result<Value> {
    spec["nodeSelector"][keys::HOSTNAME] = json!(case.name);
    spec["containers"] = json!([{"name": "main", "image": "main", "resources": spec["resources"].take()}]);
    spec.as_object_mut().context("the spec is no object")?.remove("resources");
    let labels = json!({"app": app});
    let set = json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": app, "namespace": WORKLOAD_NAMESPACE},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
    });
    case.lab.apply(set).await?;
    case.running_pod(app).await
}

async fn only_running_gpu_workloads_are_evicted(case: Case<'_>) -> Result<()> {
    let evicted = [case.job("train"), case.job("prepare").init_only_gpu()];
    let evicted = futures::future::try_join_all(evicted.map(|job| case.lab.run_job(job))).await?;
    let web = case.lab.run_job(case.job("web").without_gpu()).await?;
    let finished = case.lab.run_job(case.job("finished").bare()).await?;
    case.lab.finish_job(&finished).await?;
    let asks_for_gpu = json!({"resources": {"limits": {"nvidia.com/gpu": 1}}});
    let monitor = daemon_set(&case, "gpu-monitor", asks_for_gpu).await?;
    case.host.close(|holder| json!(holder.pod_uid) == monitor["metadata"]["uid"]);

    case.succeeds_with(Outcome::Uninstalled).await?;
    ensure!(case.has_pod(&web).await? && case.has_pod(&finished).await?);
    ensure!(!case.has_pod(&evicted[0]).await? && !case.has_pod(&evicted[1]).await?);
    case.took(&["record and cordon", "evict", "evict", "pause", "restore", "unrecord and uncordon"])
}

async fn one_forbidden_pod_stops_all_evictions(mut case: Case<'_>) -> Result<()> {
    case.lab.run_job(case.job("a")).await?;
    let bare = case.lab.run_job(case.job("bare").bare().empty_dir()).await?;
    case.fails_with(&[&bare, "DRAIN_USE_FORCE=true"]).await?;
    case.set("DRAIN_USE_FORCE", " True ");
    case.fails_with(&[&bare, "DRAIN_DELETE_EMPTYDIR_DATA=true"]).await?;
    case.took(&[])?;
    case.set("DRAIN_DELETE_EMPTYDIR_DATA", "1");
    case.succeeds_with(Outcome::Uninstalled).await
}

async fn full_drain_removes_a_hidden_holder(mut case: Case<'_>) -> Result<()> {
    let holder = case.lab.run_job(case.job("privileged").without_gpu()).await?;
    let spared = case.lab.run_job(case.job("spared").without_gpu().label("keep", "yes")).await?;
    let uid = case.lab.get("Pod", &holder).await?["metadata"]["uid"].take();
    case.host.open(Holder::new(7, "python3", "/dev/nvidia0").in_pod(uid.as_str().context("no UID")?));
    case.set("ENABLE_GPU_POD_EVICTION", "false");
    case.set("ENABLE_AUTO_DRAIN", "true");
    case.set("DRAIN_POD_SELECTOR_LABEL", "keep notin (yes)");

    case.succeeds_with(Outcome::Uninstalled).await?;
    ensure!(!case.has_pod(&holder).await? && case.has_pod(&spared).await?);
    case.took(&["record and cordon", "evict", "pause", "restore", "unrecord and uncordon"])
}

async fn full_drain_follows_a_failed_eviction(mut case: Case<'_>) -> Result<()> {
    let job = case.protected_job().await?;
    let web = case.lab.run_job(case.job("web").without_gpu()).await?;
    let before = case.state().await?;
    case.set("ENABLE_AUTO_DRAIN", "true");
    case.set("DRAIN_TIMEOUT_SECONDS", "2s");
    case.fails_with(&[&job]).await?;
    ensure!(!case.has_pod(&web).await? && case.is_loaded()?);
    case.is_as(&before).await
}

async fn daemon_sets_anywhere_are_awaited(mut case: Case<'_>) -> Result<()> {
    const EXTRA: &str = "example.com/profiler";
    case.lab.label_node(&case.name, json!({deploy::CLIENT: "true", EXTRA: "v2"})).await?;
    case.set("NODE_LABEL_FOR_GPU_POD_EVICTION", EXTRA);
    let terms =
        json!([{"matchExpressions": [{"key": deploy::CLIENT, "operator": "In", "values": ["true"]}]}]);
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    let sets = [
        ("mps", json!({"nodeSelector": {deploy::DEVICE_PLUGIN: "true"}})),
        ("profiler", json!({"nodeSelector": {EXTRA: "v2"}})),
        ("by-affinity", json!({"affinity": affinity})),
    ];
    for (app, spec) in &sets {
        daemon_set(&case, app, spec.clone()).await?;
    }
    let before = case.state().await?;

    for (app, _) in sets {
        case.host.load_driver(OLD);
        case.running_pod(app).await?;
        let stuck = case.lab.hold_terminating(Pods::all().label("app", app));
        let watch = async {
            case.until("labels are paused", |state| state["labels"][EXTRA] == "v2_paused-for-driver-upgrade")
                .await?;
            let is_loaded = || async { case.is_loaded()?.then_some(()).context("it was unloaded") };
            case.lab.consistently(A_MOMENT, &format!("the driver waits for {app}"), is_loaded).await?;
            case.lab.release(stuck);
            Ok(())
        };
        tokio::try_join!(case.succeeds_with(Outcome::Uninstalled), watch)?;
    }
    let lists = case
        .tap
        .exchanges()
        .into_iter()
        .filter(|each| each.uri.contains("/pods?") && !each.uri.contains("watch"));
    ensure!(lists.count() <= 6, "pods are polled: each run needs one list before its cordon and one after");
    case.is_as(&before).await
}

/// Makes it a DRA node, with the plugin in another namespace, and starts a pod that holds a GPU claim.
async fn claim_holder(case: &Case<'_>) -> Result<String> {
    case.lab.label_node(&case.name, json!({deploy::DRA_DRIVER: "true"})).await?;
    daemon_set(case, &case.name, json!({"nodeSelector": {deploy::DRA_DRIVER: "true"}})).await?;
    let claim = json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim",
        "metadata": {"name": case.name, "namespace": WORKLOAD_NAMESPACE},
        "spec": {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}]}},
    });
    case.lab.apply(claim).await?;
    let results = json!([{"request": "gpu", "driver": "gpu.nvidia.com", "pool": "pool", "device": "gpu-0"}]);
    let path = format!("{WORKLOAD_NAMESPACE}/{}", case.name);
    case.lab
        .patch_status("ResourceClaim", &path, json!({"allocation": {"devices": {"results": results}}}))
        .await?;

    let uses = |claim: &str| json!([{"name": "gpu", "resourceClaimName": claim}]);
    case.lab.run_job(case.job("missing").without_gpu().spec_field("resourceClaims", uses("missing"))).await?;
    case.lab.run_job(case.job("claims").without_gpu().spec_field("resourceClaims", uses(&case.name))).await
}

async fn dra_plugin_outlives_claim_holders(case: Case<'_>) -> Result<()> {
    if !case.lab.has_dra() {
        return Ok(());
    }
    claim_holder(&case).await?;
    let holder = case.lab.hold_terminating(Pods::all().on(&case.name).named("claims-"));
    let plugin = case.lab.hold_terminating(Pods::all().label("app", &case.name));
    let watch = async {
        let evicted = || async { case.took(&["record and cordon", "evict"]) };
        case.lab.eventually("the claim holder is evicted", evicted).await?;
        case.lab.consistently(A_MOMENT, "the plugin waits for the claim holder", evicted).await?;
        case.lab.release(holder);

        case.until("the plugin is paused", |state| state["labels"][deploy::DRA_DRIVER] == deploy::PAUSED)
            .await?;
        let is_loaded = || async { case.is_loaded()?.then_some(()).context("it was unloaded") };
        case.lab.consistently(A_MOMENT, "the driver waits for the plugin", is_loaded).await?;
        case.lab.release(plugin);
        Ok(())
    };
    tokio::try_join!(case.succeeds_with(Outcome::Uninstalled), watch)?;
    case.took(&["record and cordon", "evict", "pause", "pause DRA", "restore", "unrecord and uncordon"])
}

async fn claim_holder_keeps_the_dra_plugin(mut case: Case<'_>) -> Result<()> {
    if !case.lab.has_dra() {
        return Ok(());
    }
    let holder = claim_holder(&case).await?;
    case.set("ENABLE_GPU_POD_EVICTION", "false");
    for trouble in [Trouble::None, Trouble::BetaClaims] {
        case.tap.cause(trouble);
        case.fails_with(&[&format!("pod {holder} holds a GPU claim")]).await?;
    }
    case.took(&[])
}

async fn reboot_restarts_only_the_dra_plugin(case: Case<'_>) -> Result<()> {
    if !case.lab.has_dra() {
        return Ok(());
    }
    claim_holder(&case).await?;
    case.host.reboot();
    case.succeeds_with(Outcome::NoDriver).await?;
    case.took(&["pause DRA", "restore"])
}

async fn mofed_is_awaited_with_the_node_open(mut case: Case<'_>) -> Result<()> {
    case.set("GPU_DIRECT_RDMA_ENABLED", "true");
    case.succeeds_with(Outcome::Uninstalled).await.context("without a Mellanox device")?;
    case.host.add_device(PciDevice::mellanox("0000:02:00.0"));

    for on_host in [true, false] {
        case.host.load_driver(OLD);
        case.set("USE_HOST_MOFED", &on_host.to_string());
        let (before, writes) = (case.state().await?, case.steps().len());
        let mut run = std::pin::pin!(case.succeeds_with(Outcome::Uninstalled));
        let reopened = async {
            let released = || async { (case.steps().len() == writes + 4).then_some(()).context("not yet") };
            case.lab.eventually("the node is released", released).await?;
            case.lab.consistently(A_MOMENT, "the node is open", || case.is_as(&before)).await
        };
        tokio::select! {
            result = &mut run => anyhow::bail!("it did not wait: {result:?}"),
            result = reopened => result?,
        }
        if on_host {
            case.host.load_module("mlx5_core", None)
        } else {
            case.host.announce_mofed()
        }
        run.await?;
    }
    Ok(())
}

async fn failed_first_install_resumes_the_dra_plugin(case: Case<'_>) -> Result<()> {
    case.lab.label_node(&case.name, json!({deploy::DRA_DRIVER: "true"})).await?;
    case.host.reboot();
    case.host.load_module("nouveau", None);
    case.host.pin("nouveau", "console");
    case.fails_with(&["blacklist nouveau"]).await?;
    case.took(&["pause DRA", "restore"])
}

async fn stuck_operand_is_named_and_resumed(mut case: Case<'_>) -> Result<()> {
    let _stuck = case.lab.hold_terminating(Pods::all().on(&case.name));
    let before = case.state().await?;
    case.timeouts.operands = A_MOMENT;
    case.fails_with(&["paused pods did not stop", DEVICE_PLUGIN]).await?;
    ensure!(case.host.changes().is_empty());
    case.is_as(&before).await
}

async fn every_request_may_fail_once(case: Case<'_>) -> Result<()> {
    case.lab.run_job(case.job("train")).await?;
    let before = case.state().await?;
    case.tap.cause(Trouble::LoseFirstAnswers);
    case.succeeds_with(Outcome::Uninstalled).await?;
    let mut steps = case.steps();
    steps.retain(|step| *step != "evict");
    ensure!(steps == ["record and cordon", "pause", "restore", "unrecord and uncordon"], "{steps:?}");
    case.is_as(&before).await
}
