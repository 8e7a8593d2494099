//! What needs the API server, under the permissions that the validator's pod has.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::Result;
use gpu_driver_lab::Lab;
use serde_json::{Value, json};

use crate::node::Node;
use crate::{health, mig_gate};

pub(crate) const POD: &str = "KUBECONFIG=/kubeconfig NODE_NAME=gpu-0";

pub(crate) fn connect(node: &Node, lab: &Lab, kubeconfig: &std::path::Path) -> Result<()> {
    let authority = lab.folder().join("apiserver.crt");
    std::fs::copy(&authority, node.place(authority.strip_prefix("/")?.to_str().unwrap()))?;
    node.write("kubeconfig", &std::fs::read_to_string(kubeconfig)?);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_node_is_followed_and_the_pod_replaced() -> Result<()> {
    let lab = Lab::builder().without_crds().without_manager().start().await?;
    let account = lab
        .create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "validator"}}))
        .await?;
    let namespace = account["metadata"]["namespace"].as_str().unwrap();
    let rbac = "rbac.authorization.k8s.io";
    let rule = |resource, verbs: &[&str]| json!({"apiGroups": [""], "resources": [resource], "verbs": verbs});
    for (kind, rules) in [
        ("ClusterRole", json!([rule("nodes", &["list", "watch"])])),
        ("Role", json!([rule("pods", &["delete"]), rule("pods/status", &["patch"])])),
    ] {
        let (version, metadata) = (format!("{rbac}/v1"), json!({"name": "validator"}));
        lab.create(json!({"apiVersion": version, "kind": kind, "metadata": metadata, "rules": rules}))
            .await?;
        lab.create(json!({
            "apiVersion": version, "kind": format!("{kind}Binding"), "metadata": metadata,
            "roleRef": {"apiGroup": rbac, "kind": kind, "name": "validator"},
            "subjects": [{"kind": "ServiceAccount", "name": "validator", "namespace": namespace}],
        }))
        .await?;
    }
    let node = Node::with_driver();
    node.add_pci_device("0000:01:00.0", "0x030200", Some("nvidia"));
    connect(&node, &lab, &lab.kubeconfig_for("validator").await?)?;

    let toolkit = "nvidia.com/gpu.deploy.container-toolkit";
    lab.create(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "gpu-0", "labels": {toolkit: "true"}}})).await?;
    let mut driver = node.start(&format!("{POD} COMPONENT=driver WAIT_FOR_TOOLKIT=true"));
    driver.says("the toolkit has not started");
    lab.label_node("gpu-0", json!({toolkit: "false"})).await?;
    assert!(driver.ends_with(0).contains("this node gets no toolkit"));
    node.validate();

    let mig =
        async |state: &str| lab.label_node("gpu-0", json!({"nvidia.com/mig.config.state": state})).await;
    let mut holding = node.start(&format!("{POD} COMPONENT=cuda HANG=1"));
    holding.says("NVML sees");
    mig("pending").await?;
    assert!(holding.ends_with(1).contains("the MIG manager has begun"));
    let mut cuda = node.start(&format!("{POD} COMPONENT=cuda"));
    cuda.says("the MIG manager is partitioning");
    let open = std::fs::read_to_string(format!("/proc/{}/maps", cuda.pid()))?;
    assert!(!open.contains("libnvidia-ml") && !open.contains("libcuda"), "{open}");
    // The MIG manager starts only after this step, and may have left `pending` before a reboot.
    node.passes(&format!("{POD} COMPONENT=toolkit"));
    mig("success").await?;
    cuda.ends_with(0);

    let offer = async |allocatable: &str| {
        let status = json!({"capacity": {"nvidia.com/mig-1g.10gb": "1000"}, "allocatable": {"nvidia.com/mig-1g.10gb": allocatable}});
        lab.patch_status("Node", "gpu-0", status).await
    };
    offer("0").await?;
    let mut plugin = node.start(&format!("{POD} COMPONENT=plugin"));
    plugin.says("the node has no allocatable GPU");
    offer("1000").await?;
    assert!(plugin.ends_with(0).contains("1000 allocatable"));

    let mut exporter =
        node.start(&format!("{POD} COMPONENT=metrics METRICS_ADDRESS=127.0.0.1 METRICS_PORT=0"));
    let address = exporter.says("serving metrics on").rsplit(' ').next().unwrap().to_owned();
    let shows = async |values: &[(&str, i32)]| {
        lab.eventually("the metrics", || async {
            let (mut connection, mut page) = (TcpStream::connect(&address)?, String::new());
            connection.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
            connection.read_to_string(&mut page)?;
            let has = |(name, value): &(&str, i32)| {
                page.contains(&format!("\ngpu_operator_{name}{{node=\"gpu-0\"}} {value}\n"))
            };
            anyhow::ensure!(values.iter().all(has), "{page}");
            Ok(())
        })
        .await
    };
    let ready = [
        "node_driver_ready",
        "node_toolkit_ready",
        "node_cuda_ready",
        "node_plugin_ready",
        "node_driver_validation",
    ];
    shows(&ready.map(|name| (name, 1))).await?;
    shows(&[("node_device_plugin_devices_total", 1000), ("nvidia_pci_devices_total", 1)]).await?;

    let spec =
        json!({"serviceAccountName": "validator", "containers": [{"name": "main", "image": "validator"}]});
    lab.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "validator"}, "spec": spec}))
        .await?;
    let main = format!("{POD} COMPONENT=watch POD_NAME=validator OPERATOR_NAMESPACE={namespace}");
    let reported = async || -> Result<Option<Value>> {
        let conditions = lab.get("Pod", "validator").await?["status"]["conditions"].take();
        let mut all = conditions.as_array().into_iter().flatten();
        Ok(all
            .find(|it| it["type"] == "nvidia.com/DriverUsable")
            .map(|it| json!([it["status"], it["message"]])))
    };
    let gpu = "run/nvidia/driver/dev/nvidia0";
    let mut watch = node.start(&main);
    watch.says("watching the driver");
    node.remove(gpu);
    watch.says("put the cause");
    assert_eq!(reported().await?, Some(json!(["False", "the device node /dev/nvidia0 is gone"])));
    shows(&ready.map(|name| (name, 0))).await?;
    assert_eq!(watch.terminated().ends_with(0).matches("this pod's status").count(), 1);

    // A container that starts later knows that there is a cause to take back.
    node.write(gpu, "");
    node.start(&main).says("took the cause out");
    assert_eq!(reported().await?, None);

    let mut watch = health::watch(&node, &main);
    node.write("xid", "79");
    watch.says("put the cause");
    let pod = lab.get("Pod", "validator").await?;
    let fault = gpu_driver_lab::condition(&pod, "nvidia.com/GPUFault");
    assert_eq!([&fault["reason"], &fault["message"]], ["Reboot", "GPU 0 (GPU-1): XID 79"]);
    node.remove(health::SICK);
    watch.says("took the cause out");
    std::fs::rename(node.path("sys/bus/pci/devices/0000:01:00.0"), node.path("fallen"))?;
    watch.says("put the cause");
    assert!(
        lab.get("Pod", "validator")
            .await?
            .to_string()
            .contains("GPU 0000:01:00.0 is missing from the PCI bus")
    );
    std::fs::rename(node.path("fallen"), node.path("sys/bus/pci/devices/0000:01:00.0"))?;
    watch.says("took the cause out");
    watch.terminated().ends_with(0);
    mig_gate::shows_the_granted_layout(&node, &lab).await?;

    offer("0").await?;
    let mut plugin = node.start(&format!("{POD} COMPONENT=plugin"));
    plugin.says("the node has no allocatable GPU");
    node.unload();
    node.load("590.1");
    assert!(plugin.ends_with(0).contains("the driver was replaced"));
    // A step that comes after the change does not vouch for the new driver.
    node.passes("COMPONENT=cuda");
    shows(&ready.map(|name| (name, 0))).await?;
    exporter.terminated().ends_with(0);

    let mut refused = node.start(&main.replace(&format!("NAMESPACE={namespace}"), "NAMESPACE=other"));
    for _attempt in 0..2 {
        assert!(refused.says("it cannot do so itself").contains("forbidden"));
    }
    refused.terminated().ends_with(0);
    let mut watch = node.start(&main);
    watch.says("deleted this pod");
    assert_eq!(lab.find("Pod", "validator").await?, None);
    watch.terminated().ends_with(0);
    Ok(())
}
