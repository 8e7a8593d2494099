//! The relay that shows the MIG manager the layout that has been granted.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::Result;
use gpu_driver_lab::Lab;
use serde_json::{Value, json};

use crate::cluster::POD;
use crate::node::Node;

const LABEL: &str = "nvidia.com/mig.config";
const GRANT: &str = "nvidia.com/gpu-driver.mig-config";

pub(crate) async fn shows_the_granted_layout(node: &Node, lab: &Lab) -> Result<()> {
    node.add_program("usr/bin/nvidia-mig-manager");
    node.write("stays", "");
    let mut manager = node.start(&format!("{POD} launch mig-manager"));
    manager.says("WITH_SHUTDOWN_HOST_GPU_CLIENTS=false");
    let config: Value = node.read("dev/.mig-kubeconfig").parse()?;
    let server = config["clusters"][0]["cluster"]["server"].as_str().unwrap();
    let (address, secret) = server.strip_prefix("http://").unwrap().split_once('/').unwrap();
    let list = |prefix: &str| {
        let (mut connection, mut answer) = (TcpStream::connect(address)?, String::new());
        write!(
            connection,
            "GET /{prefix}/api/v1/nodes?fieldSelector=metadata.name%3Dgpu-0 HTTP/1.0\r\n\r\n"
        )?;
        connection.read_to_string(&mut answer)?;
        anyhow::Ok(answer)
    };
    let shows = async |layout: &str| {
        let check = || async {
            list(secret).and_then(|it| {
                it.contains(&format!("\"{LABEL}\":\"{layout}\"")).then_some(()).ok_or(anyhow::anyhow!(it))
            })
        };
        lab.eventually("the relay shows the layout", check).await
    };
    lab.label_node("gpu-0", json!({LABEL: "new"})).await?;
    lab.annotate_node("gpu-0", json!({GRANT: "old"})).await?;
    shows("old").await?;
    assert!(list("guess")?.starts_with("HTTP/1.0 404"));
    lab.annotate_node("gpu-0", json!({GRANT: null})).await?;
    shows("new").await?;
    node.remove("stays");
    assert!(manager.ends_with(1).contains("the MIG manager has stopped"));
    Ok(())
}
