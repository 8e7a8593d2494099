//! Acting on the guest's node, and looking at it from both sides.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_lab::{GpuJob, Lab, OPERATOR, WORKLOAD_NAMESPACE, is_ready};
use serde_json::{Value, json};

use super::archives::driver_image;
use super::guest::Guest;
use super::images::{Image, Images};
use super::{DRIVER_VERSIONS, NODE};

/// An emulated machine on a busy host is slow.
const PATIENCE: Duration = Duration::from_secs(900);
const PLUGIN: &str = "device-plugin";
const BYSTANDER: &str = "feature-discovery";

pub(super) struct RealNode {
    pub(super) lab: Lab,
    pub(super) guest: Guest,
    pub(super) images: Images,
    pub(super) suite: super::Suite,
}

impl RealNode {
    pub(super) async fn until<T>(&self, what: &str, check: impl AsyncFn() -> Result<T>) -> Result<T> {
        self.lab.eventually_within(PATIENCE, what, || check()).await
    }

    pub(super) async fn object(&self) -> Result<Value> {
        self.lab.get("Node", NODE).await
    }

    pub(super) async fn expect(&self, command: &str, expected: &str) -> Result<()> {
        let answer = self.guest.shell(command).await?;
        ensure!(answer == expected, "`{command}` prints {answer:?}, not {expected:?}");
        Ok(())
    }

    pub(super) async fn expect_loaded(&self, version: &str) -> Result<()> {
        let versions = "cat /sys/module/nvidia/version /sys/module/nvidia_*/version";
        // NVIDIA's script does not load nvidia_drm.
        let modules = if self.images.is_real(Image::Driver) { 3 } else { 4 };
        self.expect(versions, &vec![version; modules].join("\n")).await
    }

    /// Checks what the last driver container to stop and the one after it did to the modules.
    pub(super) async fn expect_handover(&self, stop: &str, start: &str) -> Result<()> {
        self.expect("tail -n 2 /run/nvidia/stand-in.journal", &format!("stop: {stop}\nstart: {start}")).await
    }

    pub(super) async fn set_version(&self, version: &str) -> Result<()> {
        self.edit_driver(json!({"version": version})).await
    }

    pub(super) async fn edit_driver(&self, spec: Value) -> Result<()> {
        let driver = self.driver().await?;
        let name = driver["metadata"]["name"].as_str().unwrap_or_default();
        self.lab.patch("NVIDIADriver", name, json!({"spec": spec})).await.map(drop)
    }

    pub(super) async fn driver(&self) -> Result<Value> {
        self.lab.list("NVIDIADriver", "").await?.pop().context("there is no NVIDIADriver")
    }

    /// Waits until this version is in service and nothing of the upgrade is left on the node.
    pub(super) async fn settles_on(&self, version: &str, cordoned: bool) -> Result<()> {
        self.until(&format!("driver {version} is ready"), async || {
            let (pod, driver, node) =
                (self.lab.driver_pod(NODE).await?, self.driver().await?, self.object().await?);
            let image = &pod["spec"]["containers"][0]["image"];
            ensure!(
                *image == driver_image(version) && is_ready(&pod),
                "the pod of {image} has {}",
                pod["status"]
            );
            ensure!(driver["status"]["state"] == "ready", "the NVIDIADriver has {}", driver["status"]);
            let (labels, annotations) = (&node["metadata"]["labels"], &node["metadata"]["annotations"]);
            ensure!(labels[keys::UPGRADE_STATE] == "upgrade-done", "{labels}");
            ensure!(!labels.to_string().contains(deploy::PAUSED) && annotations[keys::SAFE_LOAD].is_null());
            Ok(())
        })
        .await?;
        let node = self.object().await?;
        let records = [keys::MANAGER_CORDON, keys::OPERATOR_CORDON];
        ensure!(
            records.iter().all(|key| node["metadata"]["annotations"][key].is_null()),
            "{}",
            node["metadata"]
        );
        ensure!((node["spec"]["unschedulable"] == true) == cordoned, "the node has {}", node["spec"]);
        self.expect_loaded(version).await?;
        // The driver root is mounted once, and is the new container's.
        self.expect("grep -c ' /run/nvidia/driver ' /proc/mounts", "1").await?;
        self.expect(
            "strings /run/nvidia/driver/modules/nvidia.ko | grep ^version=",
            &format!("version={version}"),
        )
        .await
    }

    /// Starts a pod that asks for the GPU and holds `/dev/nvidia-uvm` open.
    pub(super) async fn start_job(&self, name: &str) -> Result<String> {
        let mut container = container("add-device nvidia-uvm; exec 3</dev/nvidia-uvm; exec sleep 86400");
        container["resources"] = json!({"limits": {"nvidia.com/gpu": 1}});
        let job = GpuJob::on(NODE).named(name).spec_field("terminationGracePeriodSeconds", json!(1));
        let job = self.lab.run_job(job.spec_field("containers", json!([container]))).await?;
        self.until("the job holds the device", async || self.expect_job_holds_device().await).await?;
        Ok(job)
    }

    /// The kernel counts an open character device twice.
    pub(super) async fn expect_job_holds_device(&self) -> Result<()> {
        self.expect("cat /sys/module/nvidia_uvm/refcnt", "2").await
    }

    pub(super) async fn is_untouched(&self, job: &str) -> Result<()> {
        let pod = self.lab.get("Pod", job).await?;
        ensure!(
            is_ready(&pod) && pod["status"]["containerStatuses"][0]["restartCount"] == 0,
            "{}",
            pod["status"]
        );
        self.expect_job_holds_device().await
    }

    pub(super) async fn is_gone(&self, pod: &str) -> Result<()> {
        ensure!(self.lab.find("Pod", pod).await?.is_none(), "{pod} is still there");
        Ok(())
    }

    /// Adds an operand that, like NVIDIA's, waits for the driver's ready marker and then holds the driver open.
    pub(super) async fn add_device_plugin(&self) -> Result<()> {
        let script = "until [ -e /host/run/nvidia/validations/.driver-ctr-ready ]; do sleep 1; done; \
                      add-device nvidiactl; exec 3</dev/nvidiactl; exec sleep 86400";
        self.add_operand(PLUGIN, script).await?;
        // Two references are those of the modules above it.
        self.until("the plugin holds the driver", async || {
            self.expect("cat /sys/module/nvidia/refcnt", "4").await
        })
        .await
    }

    /// Replaces the device plugin with an operand that does not hold the driver open, and returns its pod.
    pub(super) async fn replace_plugin_with_bystander(&self) -> Result<String> {
        self.lab.delete("DaemonSet", &format!("{WORKLOAD_NAMESPACE}/{PLUGIN}")).await?;
        self.add_operand(BYSTANDER, "exec sleep 86400").await?;
        self.until("only the bystander runs", async || {
            let pods = self.lab.list("Pod", &format!("app in ({PLUGIN},{BYSTANDER})")).await?;
            match &pods[..] {
                [pod] if pod["metadata"]["labels"]["app"] == BYSTANDER && is_ready(pod) => Ok(format!(
                    "{WORKLOAD_NAMESPACE}/{}",
                    pod["metadata"]["name"].as_str().unwrap_or_default()
                )),
                _ => bail!("there are {}", json!(pods)),
            }
        })
        .await
    }

    async fn add_operand(&self, name: &str, script: &str) -> Result<()> {
        let mut container = container(script);
        container["volumeMounts"] = json!([{"name": "run", "mountPath": "/host/run/nvidia/validations"}]);
        let pod = json!({
            "nodeSelector": {deploy::DEVICE_PLUGIN: "true"},
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
            "volumes": [{"name": "run", "hostPath": {"path": "/run/nvidia/validations"}}],
        });
        let labels = json!({"app": name});
        let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
        let metadata = json!({"name": name, "namespace": WORKLOAD_NAMESPACE});
        self.lab
            .apply(json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec}))
            .await
            .map(drop)
    }

    /// Deletes the driver pod, and waits for the one that replaces it.
    pub(super) async fn replace_driver_pod(&self) -> Result<()> {
        let old = self.lab.driver_pod(NODE).await?["metadata"].take();
        self.lab.delete("Pod", old["name"].as_str().unwrap_or_default()).await?;
        self.until_driver_pod_is_not(&old["uid"]).await
    }

    pub(super) async fn until_driver_pod_is_not(&self, uid: &Value) -> Result<()> {
        self.until("the driver pod is replaced", async || {
            ensure!(self.lab.driver_pod(NODE).await?["metadata"]["uid"] != *uid, "it is the same");
            Ok(())
        })
        .await
    }

    pub(super) async fn scale_operator(&self, replicas: usize) -> Result<()> {
        let deployment =
            self.lab.patch("Deployment", OPERATOR, json!({"spec": {"replicas": replicas}})).await?;
        let labels = deployment["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
        let selector: Vec<_> =
            labels.map(|(key, value)| format!("{key}={}", value.as_str().unwrap_or_default())).collect();
        self.until(&format!("the operator has {replicas} pods"), async || {
            let pods = self.lab.list("Pod", &selector.join(",")).await?;
            let statuses: Vec<_> = pods.iter().map(|pod| &pod["status"]).collect();
            ensure!(pods.len() == replicas && pods.iter().all(is_ready), "{}", json!(statuses));
            Ok(())
        })
        .await
    }

    /// Waits for a run of the manager to fail with a termination message that contains `part`.
    pub(super) async fn manager_fails_with(&self, part: &str) -> Result<String> {
        self.until(&format!("the manager fails with {part:?}"), async || {
            let pod = self.lab.driver_pod(NODE).await?;
            let status = &pod["status"]["initContainerStatuses"][0];
            let ends = [&status["state"]["terminated"], &status["lastState"]["terminated"]];
            let messages =
                ends.into_iter().filter(|end| end["exitCode"] == 1).filter_map(|end| end["message"].as_str());
            messages
                .map(str::to_owned)
                .find(|message| message.contains(part))
                .with_context(|| status.to_string())
        })
        .await
    }

    /// What the current driver pod's manager has logged, without times.
    pub(super) async fn manager_log(&self) -> Result<String> {
        let log = self.log(&self.lab.driver_pod(NODE).await?, keys::MANAGER_CONTAINER).await?;
        Ok(without_times(&log))
    }

    /// What a container has printed, in all its runs that the kubelet has kept.
    pub(super) async fn log(&self, pod: &Value, container: &str) -> Result<String> {
        let uid = pod["metadata"]["uid"].as_str().unwrap_or_default();
        self.guest.shell(&format!("cut -d ' ' -f 4- /var/log/pods/*_{uid}/{container}/*.log")).await
    }

    /// The one pod of a component, once its predecessor has gone.
    pub(super) async fn pod_of(&self, app: &str) -> Result<Value> {
        match &mut self.lab.list("Pod", &format!("{}={app}", keys::APP)).await?[..] {
            [pod] => Ok(pod.take()),
            pods => bail!("{app} has {} pods", pods.len()),
        }
    }

    pub(super) async fn expect_allocatable(&self, gpus: &str) -> Result<()> {
        let allocatable = self.object().await?["status"]["allocatable"].take();
        ensure!(allocatable["nvidia.com/gpu"] == gpus, "the node has {allocatable}");
        Ok(())
    }

    pub(super) async fn save_logs(&self, folder: &Path) {
        std::fs::create_dir_all(folder).ok();
        // Only the stand-in for the driver keeps a journal.
        let logs = "tail -n 1000 /run/nvidia/stand-in.journal /var/log/*.log /var/log/pods/*/*/*.log || true";
        if let Ok(Ok(logs)) = tokio::time::timeout(Duration::from_secs(60), self.guest.shell(logs)).await {
            std::fs::write(folder.join("guest.log"), logs).ok();
        }
        if let Ok(events) = self.lab.kubectl(&["get", "events,pods,nodes", "--all-namespaces"]).await {
            std::fs::write(folder.join("cluster.log"), events).ok();
        }
    }
}

/// Our programs begin each line with the time.
pub(super) fn without_times(log: &str) -> String {
    let lines: Vec<_> = log.lines().map(|line| line.split_once(' ').map_or(line, |(_, rest)| rest)).collect();
    lines.join("\n")
}

/// The status of a pod's container or init container, or null.
pub(super) fn container_status<'a>(pod: &'a Value, name: &str) -> &'a Value {
    let lists = [&pod["status"]["initContainerStatuses"], &pod["status"]["containerStatuses"]];
    let mut statuses = lists.into_iter().filter_map(Value::as_array).flatten();
    statuses.find(|status| status["name"] == name).unwrap_or(&Value::Null)
}

/// The driver image has a shell, so other pods borrow it. Only a privileged one may open any device.
fn container(script: &str) -> Value {
    json!({
        "name": "main", "image": driver_image(DRIVER_VERSIONS[0]), "command": ["sh", "-c", script],
        "securityContext": {"privileged": true},
    })
}
