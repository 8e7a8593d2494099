//! The guest's root disk: cached parts from Debian's packages, plus this run's images and credentials.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{Lab, NAMESPACE, ToolSearch, WORKLOAD_NAMESPACE, workspace_root};
use serde_json::{Value, json};

use super::guest::NETWORK;
use super::{DRIVER_VERSIONS, NODE, REPOSITORY};
use crate::image::oci::{self, Layer};
use crate::image::shared_libraries;

/// The script keeps the packages that it has unpacked, and makes the rest afresh.
pub(super) fn build_parts(folder: &Path) -> Result<()> {
    let script = workspace_root().join("xtask/guest/build.sh");
    succeed(Command::new(script).arg(folder).args(DRIVER_VERSIONS))
        .context("the guest needs Debian 12 on x86-64, current package lists, make and gcc")
}

/// Writes `root.img`, and returns the address of the API server on this machine.
pub(super) async fn assemble(folder: &Path, lab: &Lab, operator_image: &[u8]) -> Result<String> {
    let root = folder.join("root");
    let write =
        |path: &str, content: &[u8]| fs::write(root.join(path), content).with_context(|| path.to_owned());
    let write_json = |path: &str, value: Value| write(path, value.to_string().as_bytes());
    let image = |name: String, files: String, entrypoint| {
        oci::archive(&name, &Layer::from_directory(&folder.join("images").join(files))?, entrypoint)
    };

    let pause = format!("{REPOSITORY}/pause:1");
    write("images/operator.tar", operator_image)?;
    write("images/pause.tar", &image(pause.clone(), "pause".into(), "/pause")?)?;
    for version in DRIVER_VERSIONS {
        let driver = image(driver_image(version), format!("driver-{version}"), "/bin/sh")?;
        write(&format!("images/driver-{version}.tar"), &driver)?;
    }
    add_kubelet(&root)?;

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
    write("etc/containerd/config.toml", containerd_config(&pause).as_bytes())?;
    write_json("etc/kubelet.yaml", kubelet_config())?;
    write_json("etc/cni/net.d/pods.conflist", pod_network())?;

    let disk = folder.join("root.img");
    fs::File::create(&disk)?.set_len(4 << 30)?;
    succeed(Command::new("/sbin/mke2fs").args(["-q", "-F", "-t", "ext4", "-d"]).arg(&root).arg(&disk))?;
    Ok(address)
}

pub(super) fn driver_image(version: &str) -> String {
    format!("{REPOSITORY}/driver:{version}-debian12")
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

fn containerd_config(pause: &str) -> String {
    let cri = r#"plugins."io.containerd.grpc.v1.cri""#;
    format!("version = 2\n[{cri}]\nsandbox_image = {pause:?}\n[{cri}.cni]\nbin_dir = \"/usr/lib/cni\"\n")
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
