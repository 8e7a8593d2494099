//! Upgrades a network card's driver on three nodes, and prints every request.
//!
//! `operator.rs` is the part to copy. `cluster.rs` stands in for Kubernetes, so no cluster is needed.

mod cluster;
mod operator;

use cluster::Cluster;
use operator::Operator;
use serde_json::json;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut cluster = Cluster::new(&["node-1", "node-2", "node-3"], "nic-driver:1", "nic-driver:2");
    cluster.add_job("node-1", "storage", "example.com/rdma-shared");
    // This job does not use the network card, so it stays.
    cluster.add_job("node-2", "training", "nvidia.com/gpu");

    let operator = Operator::new("nic-driver:2", json!({"maxParallelUpgrades": 1}))?;
    loop {
        // A real operator plans again whenever a watch reports a change, and at `Plan::wake_at`.
        let (requests, _waits) = operator.reconcile(&cluster.nodes, &cluster.pods, jiff::Timestamp::now())?;
        if requests.is_empty() {
            break;
        }
        for request in &requests {
            println!("{request}");
            cluster.serve(request);
        }
    }

    println!("The nodes now run {:?}", cluster.driver_images());
    assert_eq!(cluster.driver_images(), ["nic-driver:2"; 3]);
    Ok(())
}
