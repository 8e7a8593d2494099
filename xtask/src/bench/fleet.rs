//! A settled cluster to measure on. Each node has a driver pod, a validator and a GPU job, and may have components.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use gpu_driver_api::{State, UpgradeState, keys};
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, Operator, OperatorOptions, Request};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::observer::{Observer, Sight};

/// The NVIDIADriver that the chart creates.
pub(super) const DRIVER: &str = "default";
/// The ClusterPolicy that the chart creates.
pub(super) const POLICY: &str = "cluster-policy";
/// With [`Contents::Drivers`].
const PODS_PER_NODE: usize = 3;
/// A wait fails when no node has moved for this long. NVIDIA's operator has a timer of two minutes.
pub(super) const STALL: Duration = Duration::from_secs(300);
/// Longer than the operator holds back a change of status.
const QUIET: Duration = Duration::from_millis(2500);
const SET_UP_WRITERS: usize = 32;

/// What the operator deploys.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Contents {
    /// The validator is a stand-in of the lab's, and driver-manager does not run.
    Drivers,
    /// The chart's default components, which driver-manager restarts for each new driver. GPUs go with the plugin.
    Stack,
}

pub(super) struct Fleet {
    /// Dropped before the lab, so that it does not report the API server's end.
    pub(super) observer: Observer,
    pub(super) lab: Lab,
    pub(super) nodes: Vec<String>,
    pub(super) contents: Contents,
    /// With its job.
    pub(super) pods_per_node: usize,
    binary: PathBuf,
    job: Value,
    upgrades: usize,
}

/// An operator process that has become ready.
pub(super) struct Running {
    pub(super) process: Operator,
    pub(super) since: Timestamp,
    pub(super) ready_after: Duration,
}

impl Fleet {
    /// The operator and the DaemonSet controller set up one node, and the others are copies of it: that
    /// is several times faster than an installation. No operator runs afterwards.
    pub(super) async fn start(size: usize, binary: PathBuf, contents: Contents) -> Result<Self> {
        let started = Instant::now();
        // Kubernetes' default limits, so that too many requests at once are answered with 429.
        let builder = Lab::builder().api_server_arg("--max-requests-inflight=400");
        let builder = if contents == Contents::Drivers { builder.without_manager() } else { builder };
        let lab = builder.api_server_arg("--max-mutating-requests-inflight=200").start().await?;
        // Waiting for pods to stop would add alike to rollout and floor, and so flatter their ratio.
        lab.set_stop_delay(std::time::Duration::ZERO);
        let spec = NodeSpec::new("gpu-node").realistic();
        let specs = if contents == Contents::Stack { spec.needs_plugin() } else { spec }.times(size);
        let nodes: Vec<_> = specs.iter().map(|spec| spec.name().to_owned()).collect();
        let observer = Observer::start(&lab.client(), &nodes);
        let mut fleet =
            Self { lab, nodes, observer, contents, pods_per_node: 0, binary, job: Value::Null, upgrades: 0 };

        specs.iter().skip(1).for_each(|spec| fleet.lab.start_kubelet(spec));
        fleet.lab.add_nodes(specs.into_iter().take(1)).await?;
        let originals = fleet.install_on_first_node().await?;
        fleet.pods_per_node = originals.len() - 1;
        fleet.lab.stop_controllers().await;
        for original in &originals {
            fleet.create(fleet.nodes[1..].iter().map(|node| fleet.copy(original, node))).await?;
        }
        fleet.until_all("run their pods", |sight| sight.ready_pods() == fleet.pods_per_node).await?;
        fleet.lab.start_controllers()?;
        fleet.until_daemon_sets_agree().await?;

        // The status still counts one node.
        let operator = fleet.start_operator().await?;
        fleet.settle(&operator).await?;
        operator.process.terminate().await;
        eprintln!("  (set up {size} nodes in {:.0} s)", started.elapsed().as_secs_f64());
        Ok(fleet)
    }

    /// Returns the node and its pods, in an order in which no copy has to wait for a later one.
    async fn install_on_first_node(&mut self) -> Result<Vec<Value>> {
        let (lab, first) = (&self.lab, &self.nodes[0]);
        let has_stack = self.contents == Contents::Stack;
        lab.install_chart(json!({"deployComponents": has_stack, "driver": {"version": self.version()}}))
            .await?;
        if !has_stack {
            lab.add_validator().await?;
        }
        let operator = self.start_operator().await?;
        let job = lab.run_job(GpuJob::on(first)).await?;
        let originals = lab.eventually("the first node has its driver", || async {
            let node = lab.get("Node", first).await?;
            let state = &node["metadata"]["labels"][keys::UPGRADE_STATE];
            ensure!(state == UpgradeState::Done.as_str(), "its state is {state}");
            let policy = lab.get("ClusterPolicy", POLICY).await?["status"].take();
            ensure!(!has_stack || policy["state"] == State::Ready.as_str(), "the components are at {policy}");
            let components = policy["components"].as_array().into_iter().flatten();
            let components = components.filter(|it| it["desired"] == 1 && it["name"] != "validator").count();
            let mut pods = lab.list("Pod", "").await?;
            pods.retain(|pod| pod["spec"]["nodeName"] == **first && gpu_driver_lab::is_ready(pod));
            ensure!(pods.len() == PODS_PER_NODE + components, "{} pods are ready", pods.len());
            pods.sort_by_key(|pod| {
                let name = pod["metadata"]["name"].as_str().unwrap_or_default();
                ["gpu-driver", "toolkit", "device-plugin"].map(|needed| !name.contains(needed))
            });
            Ok([vec![node], pods].concat())
        });
        let originals = originals.await?;
        operator.process.terminate().await;
        self.job = lab.get("Pod", &job).await?;
        Ok(originals)
    }

    /// The first node, or one of its pods, as it would be for another node.
    fn copy(&self, original: &Value, node: &str) -> Result<Value> {
        let mut copy: Value = serde_json::from_str(&original.to_string().replace(&self.nodes[0], node))?;
        let metadata = copy["metadata"].as_object_mut().context("an object has no metadata")?;
        for assigned in ["uid", "resourceVersion", "creationTimestamp", "managedFields"] {
            metadata.remove(assigned);
        }
        if let Some(Value::String(prefix)) = metadata.get("generateName") {
            // Five characters, as the API server appends. A pod is told to be of its DaemonSet by the rest.
            metadata["name"] = format!("{prefix}{:0>5}", node.rsplit('-').next().unwrap_or_default()).into();
        }
        let is_pod = copy["spec"]["containers"].is_array();
        // The items of a list name no kind.
        (copy["apiVersion"], copy["kind"]) = ("v1".into(), if is_pod { "Pod" } else { "Node" }.into());
        if is_pod {
            copy["status"] = Value::Null;
        }
        Ok(copy)
    }

    pub(super) async fn create(&self, objects: impl Iterator<Item = Result<Value>>) -> Result<()> {
        let create = |object| async move { self.lab.create(object).await.map(drop) };
        stream::iter(objects).try_for_each_concurrent(SET_UP_WRITERS, create).await
    }

    /// Starts again the jobs that an upgrade has evicted.
    pub(super) async fn put_jobs_back(&self) -> Result<()> {
        let idle = self.observer.nodes().filter(|(_, sight)| sight.borrow().job().is_none());
        self.create(idle.map(|(node, _)| self.copy(&self.job, node))).await?;
        self.until_all("run their pods", |sight| sight.ready_pods() == self.pods_per_node).await?;
        self.until_daemon_sets_agree().await
    }

    /// Has every node send a status update that changes only its heartbeat.
    pub(super) async fn send_heartbeats(&self) -> Result<()> {
        let nodes = stream::iter(&self.nodes).map(Ok);
        nodes.try_for_each_concurrent(SET_UP_WRITERS, |node| self.lab.heartbeat(node)).await
    }

    pub(super) async fn start_operator(&self) -> Result<Running> {
        let (since, started) = (Timestamp::now(), Instant::now());
        let process = self.lab.start_operator(&self.binary, OperatorOptions::default()).await?;
        while process.probe("/readyz").await.ok() != Some(200) {
            let hopeful = process.exit_status().is_none() && started.elapsed() < STALL;
            ensure!(hopeful, "the operator did not become ready\n{}", self.lab.diagnostics());
            sleep(Duration::from_millis(20)).await;
        }
        Ok(Running { process, since, ready_after: started.elapsed() })
    }

    /// The driver version that the nodes are to run.
    pub(super) fn version(&self) -> String {
        format!("580.{}.08", 100 + self.upgrades)
    }

    pub(super) fn next_version(&mut self) -> String {
        self.upgrades += 1;
        self.version()
    }

    /// Waits until the driver is ready and the operator has fallen silent, and returns all its requests.
    /// One that never falls silent gets ten chances.
    pub(super) async fn settle(&self, operator: &Running) -> Result<Vec<Request>> {
        let is_ready = || async {
            let status = self.lab.get("NVIDIADriver", DRIVER).await?["status"].take();
            ensure!(status["state"] == State::Ready.as_str(), "its status is {status}");
            Ok(())
        };
        self.lab.eventually_within(STALL, "the driver is ready", is_ready).await?;
        for _ in 0..10 {
            let silent_since = Timestamp::now();
            sleep(QUIET).await;
            let requests = self.requests_since(operator.since)?;
            if requests.iter().all(|request| request.is_background() || request.time < silent_since) {
                return Ok(requests);
            }
        }
        self.requests_since(operator.since)
    }

    pub(super) fn requests_since(&self, since: Timestamp) -> Result<Vec<Request>> {
        let mut requests = self.lab.operator_requests()?;
        requests.retain(|request| request.time >= since);
        Ok(requests)
    }

    /// Waits until something holds of every node, for as long as their number keeps growing.
    pub(super) async fn until_all(&self, what: &str, holds: impl Fn(&Sight) -> bool) -> Result<()> {
        let (mut most, mut moved, mut told) = (0, Instant::now(), Instant::now());
        loop {
            let count = self.observer.nodes().filter(|(_, sight)| holds(&sight.borrow())).count();
            let progress = || format!("{count} of {} nodes {what}", self.nodes.len());
            if count == self.nodes.len() {
                return Ok(());
            } else if count > most {
                (most, moved) = (count, Instant::now());
            } else if moved.elapsed() > STALL {
                bail!("only {} after {STALL:?} without progress\n{}", progress(), self.lab.diagnostics());
            }
            if told.elapsed() > Duration::from_secs(30) {
                eprintln!("  ({})", progress());
                told = Instant::now();
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// So that no run pays for what the DaemonSet controller has left to do from before.
    async fn until_daemon_sets_agree(&self) -> Result<()> {
        let agree = || async {
            for set in self.lab.list("DaemonSet", "").await? {
                let (name, status) = (&set["metadata"]["name"], &set["status"]);
                // MPS and the MIG manager are for no node here.
                let is_idle = self.contents == Contents::Stack && status["desiredNumberScheduled"] == 0;
                ensure!(
                    is_idle || status["numberReady"] == self.nodes.len(),
                    "{name} has the status {status}"
                );
            }
            Ok(())
        };
        self.lab.eventually_within(STALL, "the DaemonSets count every node", agree).await
    }
}
