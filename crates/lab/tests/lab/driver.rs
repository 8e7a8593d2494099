//! The simulated driver container, with no driver-manager to smooth its way.

use std::time::Duration;

use anyhow::{Result, ensure};
use gpu_driver_host::{Change, Host};
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, OPENS_GPU, Pods, is_ready};
use serde_json::{Value, json};

#[tokio::test]
async fn it_behaves_as_nvidias_images_do() -> Result<()> {
    let lab = Lab::builder().without_crds().without_manager().start().await?;
    lab.add_nodes(["idle", "busy", "slow"].map(NodeSpec::new)).await?;
    lab.without_digest_path("old-build");
    an_idle_driver_unloads_itself_and_leaves_its_digest(&lab).await?;
    only_the_digest_path_starts_under_a_job(&lab).await?;
    a_pod_without_a_probe_is_ready_before_its_modules(&lab).await?;
    a_job_holds_its_gpu_while_it_stops(&lab).await
}

fn driver(node: &str, image: &str, digest: &str) -> GpuJob {
    let env = json!([{"name": "DRIVER_CONFIG_DIGEST", "value": digest}]);
    GpuJob::on(node)
        .named(&format!("driver-{node}"))
        .spec_field("initContainers", json!([{"name": "k8s-driver-manager", "image": "manager"}]))
        .spec_field("containers", json!([{"name": "driver", "image": image, "env": env}]))
}

async fn remove(lab: &Lab, pod: &str) -> Result<()> {
    lab.delete("Pod", pod).await?;
    lab.eventually(&format!("{pod} is gone"), || async {
        ensure!(lab.find("Pod", pod).await?.is_none());
        Ok(())
    })
    .await
}

async fn crash_message(lab: &Lab, pod: &str) -> Result<String> {
    let status: Value = lab.get("Pod", pod).await?["status"]["containerStatuses"][0].take();
    Ok(status["lastState"]["terminated"]["message"].as_str().unwrap_or_default().into())
}

async fn an_idle_driver_unloads_itself_and_leaves_its_digest(lab: &Lab) -> Result<()> {
    let host = lab.host("idle");
    let pod = lab.run_job(driver("idle", "compiling", "1")).await?;
    let second = lab.run_job(driver("idle", "compiling", "1").named("second")).await?;
    assert!(crash_message(lab, &second).await?.contains("nvidia-driver.pid"));
    remove(lab, &second).await?;
    assert!(host.modules()?.has_driver());
    remove(lab, &pod).await?;
    assert!(!host.modules()?.has_driver() && host.changes().contains(&Change::Unmounted));

    lab.run_job(driver("idle", "old-build", "2")).await?;
    assert!(host.modules()?.has_driver());
    assert_eq!(host.loaded_digest()?.as_deref(), Some("1"));
    Ok(())
}

async fn only_the_digest_path_starts_under_a_job(lab: &Lab) -> Result<()> {
    let pod = lab.run_job(driver("busy", "compiling", "1")).await?;
    let job = lab.run_job(GpuJob::on("busy").without_gpu().label(OPENS_GPU, "job")).await?;
    remove(lab, &pod).await?;
    lab.run_job(driver("busy", "compiling", "1")).await?;
    assert!(is_ready(&lab.get("Pod", &pod).await?));

    let precompiled = driver("busy", "precompiled", "1").label("nvidia.com/precompiled", "true");
    for crashing in [driver("busy", "compiling", "2"), driver("busy", "old-build", "1"), precompiled] {
        remove(lab, &pod).await?;
        lab.run_job(crashing).await?;
        assert!(crash_message(lab, &pod).await?.contains("nvidia_uvm has 1 user"));
    }
    assert_eq!(lab.host("busy").changes(), []);
    remove(lab, &job).await?;
    lab.eventually("the driver starts without the job", || async {
        ensure!(is_ready(&lab.get("Pod", &pod).await?));
        Ok(())
    })
    .await
}

async fn a_pod_without_a_probe_is_ready_before_its_modules(lab: &Lab) -> Result<()> {
    let loading = lab.hold_loading(Pods::all().on("slow"));
    let pod = lab.run_job(driver("slow", "vgpu-manager", "1")).await?;
    assert!(is_ready(&lab.get("Pod", &pod).await?) && !lab.host("slow").modules()?.has_driver());
    lab.release(loading);
    lab.eventually("the modules are loaded", || async {
        ensure!(lab.host("slow").modules()?.has_driver());
        Ok(())
    })
    .await
}

async fn a_job_holds_its_gpu_while_it_stops(lab: &Lab) -> Result<()> {
    lab.set_stop_delay(Duration::from_secs(30));
    let job = lab.run_job(GpuJob::on("slow")).await?;
    lab.delete("Pod", &job).await?;
    lab.consistently(Duration::from_secs(1), "the job is stopping", || async {
        ensure!(lab.find("Pod", &job).await?.is_some() && lab.host("slow").holders().len() == 1);
        Ok(())
    })
    .await
}
