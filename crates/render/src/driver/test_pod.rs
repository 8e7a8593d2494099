//! Pods that run once on a cordoned node: for one of `validation.tests`, a GPU reset or a reboot.

use gpu_driver_api::{Remedy, ValidationTest, keys};
use gpu_driver_model::{Labels, Node, pod_spec};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use crate::pod::{Container, Mount, NO_DEVICES, Pod as Builder};
use crate::program::Program;
use crate::{Companion, Site, fingerprint};

const CLAIM: &str = "gpus";

/// How a test gets all the GPUs of its node.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum TestGpus<'a> {
    /// From a device plugin: these amounts of these resources.
    Resources(&'a Labels),
    /// From the DRA plugin: all the devices of this DeviceClass.
    Claim(&'a str),
}

/// The test pods for the nodes of one driver DaemonSet, whose owners, ServiceAccount and pull secrets they share.
#[derive(Clone, Copy, Debug)]
pub struct TestPods<'a>(pub &'a DaemonSet);

impl TestPods<'_> {
    fn template_name(&self, class: &str) -> String {
        format!("nvidia-driver-test-{}", fingerprint(&(&self.0.metadata.uid, class)))
    }

    /// The ResourceClaimTemplate that [`TestGpus::Claim`] needs, in this version of its API. It goes with the DaemonSet.
    pub fn claim_template(&self, class: &str, version: &str) -> Companion {
        let (name, set) = (self.template_name(class), &self.0.metadata);
        let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": set.name, "uid": set.uid});
        let metadata = json!({"name": name, "namespace": set.namespace, "ownerReferences": [owner]});
        Companion::claim_template(
            version,
            metadata,
            CLAIM,
            json!({"deviceClassName": class, "allocationMode": "All"}),
        )
    }

    /// The pod with this `name` for `node`. It goes through the scheduler, since only that allocates a claim.
    /// The kubelet ends it after `seconds`, even if the operator is gone by then.
    pub fn pod(
        &self,
        name: &str,
        node: &str,
        test: &ValidationTest,
        gpus: TestGpus,
        seconds: Option<i64>,
    ) -> Option<Pod> {
        let driver = pod_spec(self.0)?;
        let (resources, claims) = self.resources(test, gpus);
        let only_node =
            json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        let pod = json!({
            "metadata": self.metadata(name, test.name.as_deref()),
            "spec": {
                "affinity": {"nodeAffinity": {
                    "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [only_node]},
                }},
                "tolerations": [{"operator": "Exists"}],
                "containers": [{
                    "name": "test", "image": test.image, "command": test.command, "args": test.args, "env": test.env,
                    "resources": resources,
                    "terminationMessagePolicy": "FallbackToLogsOnError",
                    // NCCL needs more shared memory than a runtime's 64 MiB.
                    "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
                }],
                "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
                "resourceClaims": claims,
                "restartPolicy": "Never",
                "activeDeadlineSeconds": seconds.map(|seconds| seconds.min(i32::MAX.into())),
                "serviceAccountName": driver.service_account_name,
                "automountServiceAccountToken": false,
                "imagePullSecrets": driver.image_pull_secrets,
                "terminationGracePeriodSeconds": 5,
            },
        });
        serde_json::from_value(pod).ok()
    }

    /// The pod that resets the sick GPUs of `node`, or reboots that unless it has done so since this copy was read.
    /// `paths` are the host's root and the driver container's.
    pub fn remedy_pod(
        &self,
        name: &str,
        node: &Node,
        remedy: Remedy,
        site: &Site,
        paths: [&str; 2],
    ) -> Option<Pod> {
        let ([host_root, driver_dir], like) = (paths, pod_spec(self.0)?);
        let component = if remedy == Remedy::Reboot { "reboot" } else { "reset" };
        let mut container = Container::new(component, &site.validator_image, &Program::default())
            .command(&["nvidia-validator"])
            .envs([("COMPONENT", component), ("BOOT_ID", &node.boot_id), NO_DEVICES])
            .mount(Mount::host_root(host_root))
            .mount(Mount::validations());
        if remedy != Remedy::Reboot {
            let driver = Mount::host("driver-install-dir", driver_dir).created().following_host();
            container = container
                .envs([("DRIVER_INSTALL_DIR", driver_dir), ("DRIVER_INSTALL_DIR_CTR_PATH", driver_dir)])
                .mount(driver);
        }
        container.spec.security_context.get_or_insert_default().run_as_user = Some(0);
        container.pull_secrets.clone_from(&site.validator_pull_secrets);
        let mut spec = json!(Builder { containers: vec![container], ..Builder::default() }.into_spec());
        // The host's `reboot` talks to its process 1.
        (spec["nodeName"], spec["hostPID"], spec["restartPolicy"]) =
            (json!(node.name), json!(true), json!("Never"));
        (spec["serviceAccountName"], spec["automountServiceAccountToken"]) =
            (json!(like.service_account_name), json!(false));
        (spec["tolerations"], spec["priorityClassName"]) =
            (json!([{"operator": "Exists"}]), json!(like.priority_class_name));
        serde_json::from_value(json!({"metadata": self.metadata(name, Some(component)), "spec": spec})).ok()
    }

    fn metadata(&self, name: &str, test: Option<&str>) -> Value {
        let mut owners = self.0.metadata.owner_references.clone();
        owners.iter_mut().flatten().for_each(|owner| owner.block_owner_deletion = None);
        json!({"name": name, "namespace": self.0.metadata.namespace, "ownerReferences": owners, "labels": {keys::TEST: test}})
    }

    /// The container's resources and the pod's claims. A test that names GPUs itself gets only those.
    fn resources(&self, test: &ValidationTest, gpus: TestGpus) -> (Value, Value) {
        let given = test.resources.clone().unwrap_or_default();
        let mut names = given.limits.iter().chain(&given.requests).flatten().map(|(name, _)| name);
        let names_gpus =
            names.any(|name| name.starts_with("nvidia.com/gpu") || name.starts_with("nvidia.com/mig-"));
        let mut resources = json!(given);
        match gpus {
            _ if names_gpus => {}
            TestGpus::Resources(all) => {
                all.iter().for_each(|(name, amount)| resources["limits"][name] = amount.into())
            }
            TestGpus::Claim(class) => {
                resources["claims"] = json!([{"name": CLAIM}]);
                return (
                    resources,
                    json!([{"name": CLAIM, "resourceClaimTemplateName": self.template_name(class)}]),
                );
            }
        }
        (resources, Value::Null)
    }
}
