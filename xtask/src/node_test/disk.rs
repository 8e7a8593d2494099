//! The guest's root disk: cached parts from Debian's packages, plus this run's images and credentials.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{Lab, NAMESPACE, ToolSearch, WORKLOAD_NAMESPACE, workspace_root};
use serde_json::{Value, json};

use super::archives::image_name;
use super::guest::NETWORK;
use super::{DRIVER_VERSIONS, NODE, Product};
use crate::image::shared_libraries;

/// Everything that does not depend on the cluster. The script keeps the packages that it has unpacked, and
/// makes the rest afresh.
pub(super) fn build_parts(folder: &Path, product: &Product) -> Result<()> {
    let script = workspace_root().join("xtask/guest/build.sh");
    succeed(Command::new(script).arg(folder).arg(&product.stand_in).args(DRIVER_VERSIONS))
        .context("the guest needs Debian 12 on x86-64, current package lists, make and gcc")?;
    add_kubelet(&folder.join("root"))
}

/// Writes `root.img`, and returns the address of the API server on this machine.
pub(super) async fn assemble(folder: &Path, lab: &Lab) -> Result<String> {
    let root = folder.join("root");
    let write =
        |path: &str, content: &[u8]| fs::write(root.join(path), content).with_context(|| path.to_owned());
    let write_json = |path: &str, value: Value| write(path, value.to_string().as_bytes());

    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(lab.kubeconfig())?)?;
    let cluster = &mut kubeconfig["clusters"][0]["cluster"];
    let address = cluster["server"].as_str().and_then(|url| url.strip_prefix("https://"));
    let address = address.context("the lab's kubeconfig has no server")?.to_owned();
    let authority = fs::read_to_string(cluster["certificate-authority"].as_str().unwrap_or_default())?;
    *cluster = json!({"server": format!("https://{NETWORK}.1"), "certificate-authority": "/etc/ca.crt"});
    write("etc/ca.crt", authority.as_bytes())?;
    write_json("etc/kubeconfig", kubeconfig)?;
    // The lab does not run the controller that publishes this for ServiceAccount volumes.
    for namespace in [NAMESPACE, WORKLOAD_NAMESPACE] {
        let metadata = json!({"name": "kube-root-ca.crt", "namespace": namespace});
        lab.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"ca.crt": authority}}))
            .await?;
    }

    write("etc/network.env", format!("NODE_NAME={NODE}\nNETWORK={NETWORK}\n").as_bytes())?;
    write("etc/containerd/config.toml", containerd_config().as_bytes())?;
    write_json("etc/kubelet.yaml", kubelet_config())?;
    write_json("etc/cni/net.d/pods.conflist", pod_network())?;

    let disk = folder.join("root.img");
    fs::File::create(&disk)?.set_len(16 << 30)?;
    succeed(Command::new("/sbin/mke2fs").args(["-q", "-F", "-t", "ext4", "-d"]).arg(&root).arg(&disk))?;
    Ok(address)
}

fn add_kubelet(root: &Path) -> Result<()> {
    let kubelet = ToolSearch::from_environment()?.find_kubelet()?;
    fs::copy(&kubelet, root.join("usr/bin/kubelet"))?;
    for library in shared_libraries(&kubelet)? {
        let copy = root.join(library.strip_prefix("/")?);
        fs::create_dir_all(copy.parent().unwrap_or(root))?;
        fs::copy(&library, copy)?;
    }
    Ok(())
}

/// With dotted keys and no tables, so that a step can add a line to it.
fn containerd_config() -> String {
    let settings = [
        ("sandbox_image", &*image_name("pause")),
        ("cni.bin_dir", "/usr/lib/cni"),
        ("containerd.runtimes.runc.runtime_type", "io.containerd.runc.v2"),
    ];
    let lines =
        settings.map(|(key, value)| format!("plugins.\"io.containerd.grpc.v1.cri\".{key} = {value:?}\n"));
    // After a restart it gives up on a sandbox whose shim takes seconds to answer, as one may on an emulated CPU.
    let timeouts =
        ["shim.load", "task.state"].map(|it| format!("timeouts.\"io.containerd.timeout.{it}\" = \"60s\"\n"));
    format!("version = 2\n{}{}", timeouts.concat(), lines.concat())
}

fn kubelet_config() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "cgroupDriver": "cgroupfs",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "enableServer": false,
        "makeIPTablesUtilChains": false,
    })
}

/// Pods share the node's network, in which the `kubernetes` Service's address is forwarded: no kube-proxy.
fn pod_network() -> Value {
    let addresses =
        json!({"type": "host-local", "subnet": format!("{NETWORK}.32/27"), "routes": [{"dst": "0.0.0.0/0"}]});
    json!({"cniVersion": "0.3.1", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]})
}

fn succeed(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("run {program}"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
