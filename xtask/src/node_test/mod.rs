//! `cargo xtask node-test`: the chart and the image on a real kernel, containerd and kubelet.

mod disk;
mod guest;
mod node;
mod steps;

use std::time::Instant;

use anyhow::{Context, Result};
use gpu_driver_lab::{CONTROL_PLANE_NODE, Lab, workspace_root};

use self::guest::Guest;
use self::node::RealNode;

const NODE: &str = "gpu-node";
/// No image is ever pulled from here: all are imported when the guest boots.
const REPOSITORY: &str = "localhost";
const OPERATOR_VERSION: &str = "test";
/// The image of the last has no digest path.
const DRIVER_VERSIONS: [&str; 4] = ["1.0.0", "2.0.0", "3.0.0", "4.0.0"];

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run() -> Result<()> {
    let started = Instant::now();
    let folder = workspace_root().join("target/node-test");
    let image = crate::image::build(&format!("{REPOSITORY}/gpu-driver-operator:{OPERATOR_VERSION}"))?;
    println!("image: {:.1} MB", image.len() as f64 / 1e6);
    disk::build_parts(&folder)?;

    let lab = Lab::start().await?;
    lab.remove_node(CONTROL_PLANE_NODE).await?;
    lab.expect_real_node(NODE);
    let api_server = disk::assemble(&folder, &lab, &image).await?;
    let guest = Guest::boot(&folder, &api_server).await?;

    let node = RealNode { lab, guest };
    let outcome = steps::run(&node).await;
    node.save_logs(&folder).await;
    outcome.with_context(|| format!("the guest's logs are in {}", folder.display()))?;
    println!("passed in {} s", started.elapsed().as_secs());
    Ok(())
}
