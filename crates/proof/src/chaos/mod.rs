//! Faults on a real control plane, against the operator's binary.

mod faults;
mod lived_in;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use gpu_driver_lab::{Lab, Monitor, NodeSpec, OPERATOR, Operator, OperatorOptions, Proxy, workspace_binary};
use serde_json::{Value, json};

use self::faults::Remedy;
use crate::{CRASHING, DEFAULT, MISSING, NEW, NEWER, OLD, TEAM};

const BLUE: &str = "blue";
/// How many of [`BLUE`]'s nodes upgrade at once.
const BLUE_SLOTS: usize = 1;
/// The most milliseconds from one fault to the next, unless injecting it takes longer.
const LONGEST_INTERVAL: u64 = 600;

/// What a chaos run that passed went through.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// How often each kind of fault was injected.
    pub faults: BTreeMap<&'static str, usize>,
    /// Driver pods that the operator removed.
    pub replaced: usize,
    /// The most nodes that were upgrading at once, and the most that the policies allow.
    pub peak: (usize, usize),
    /// Cordons by an administrator that were found in place.
    pub cordons_kept: usize,
    /// From the last fault until every node had the last version.
    pub converged_in: Duration,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { faults, replaced, peak: (peak, limit), cordons_kept, converged_in } = self;
        writeln!(f, "{} faults:", faults.values().sum::<usize>())?;
        faults.iter().try_for_each(|(kind, count)| writeln!(f, "{count:5} {kind}"))?;
        writeln!(f, "At most {peak} nodes upgraded at once, of {limit} allowed.")?;
        writeln!(f, "{replaced} driver pods were replaced, none under a GPU pod, and no node had two.")?;
        writeln!(f, "{cordons_kept} cordons by an administrator stayed.")?;
        write!(
            f,
            "The fleet converged {converged_in:.0?} after the last fault, and nothing more was written."
        )
    }
}

struct Chaos<'a> {
    lab: &'a Lab,
    operator: Operator,
    proxy: Proxy,
    monitor: Monitor<'a>,
    random: Rng,
    nodes: BTreeMap<String, NodeSpec>,
    /// Faults to undo, and after how many more.
    remedies: Vec<(usize, Remedy)>,
    /// Nodes, driver pods and jobs that the run itself has taken away or raced with a cordon.
    excused: BTreeSet<String>,
    serial: usize,
    outcome: Outcome,
}

/// Injects `faults` faults into rollouts over `nodes` nodes, and then lets the fleet converge. The seed
/// fixes the dice, but not the timing. `log` hears of each fault.
pub async fn chaos(seed: u64, nodes: usize, faults: usize, log: impl Fn(&str)) -> Result<Outcome> {
    ensure!(nodes >= 4, "a chaos run needs at least 4 nodes");
    let lab = Lab::start().await?;
    let mut chaos = Chaos::start(&lab, seed, nodes).await?;
    chaos.set_version(DEFAULT, NEW).await?;
    for index in 1..=faults {
        let next = tokio::time::Instant::now() + Duration::from_millis(chaos.random.u64(..LONGEST_INTERVAL));
        let (kind, subject) = chaos.inject().await?;
        log(&format!("{index:4} {kind} {subject}"));
        *chaos.outcome.faults.entry(kind).or_default() += 1;
        // Not a wait for anything: faults are to meet the rollout at any stage.
        tokio::time::sleep_until(next).await;
        chaos.mend(1).await?;
        let exit = chaos.operator.exit_status();
        ensure!(exit.is_none(), "the operator ended by itself: {exit:?}\n{}", lab.diagnostics());
    }

    log("Faults stop.");
    let began = Instant::now();
    chaos.mend(usize::MAX).await?;
    for driver in [DEFAULT, BLUE] {
        chaos.set_version(driver, NEWER).await?;
    }
    chaos.converge(NEWER).await?;
    chaos.outcome.converged_in = began.elapsed();
    chaos.expect_silence().await?;
    chaos.judge_history().await?;
    ensure!(chaos.outcome.replaced > 0, "no driver pod was seen to go, so nothing was judged");
    Ok(chaos.outcome)
}

/// One process at a time needs no lease, whose expiry would idle away the time after each kill.
async fn start_operator(lab: &Lab, proxy: &Proxy) -> Result<Operator> {
    let options = OperatorOptions::default().without_arg("--leader-elect").through(proxy);
    lab.start_operator(workspace_binary(OPERATOR)?, options).await
}

fn node_spec(index: usize) -> NodeSpec {
    let node = NodeSpec::new(format!("gpu-{index:03}"));
    let node = if index.is_multiple_of(3) { node.os("rhel", "9.6") } else { node };
    if index % 8 == 1 { node.label(TEAM, BLUE) } else { node }
}

impl<'a> Chaos<'a> {
    async fn start(lab: &'a Lab, seed: u64, count: usize) -> Result<Self> {
        let specs: Vec<_> = (0..count).map(node_spec).collect();
        let names = lab.add_nodes(specs.clone()).await?;
        let slots = count.div_ceil(10).max(2);
        let policy = |slots| json!({"maxParallelUpgrades": slots, "maxUnavailable": "50%"});
        lab.install_chart(json!({"driver": {"version": OLD, "upgradePolicy": policy(slots)}})).await?;
        lab.apply(json!({
            "apiVersion": "nvidia.com/v1alpha1", "kind": "NVIDIADriver", "metadata": {"name": BLUE},
            "spec": {"version": OLD, "nodeSelector": {TEAM: BLUE}, "upgradePolicy": policy(BLUE_SLOTS)},
        }))
        .await?;
        lab.crash_loop(CRASHING, 11);
        lab.fail_pulls(MISSING);
        let proxy = lab.proxy().await?;
        let chaos = Self {
            lab,
            operator: start_operator(lab, &proxy).await?,
            proxy,
            monitor: lab.monitor().await?,
            random: Rng::with_seed(seed),
            nodes: names.iter().cloned().zip(specs).collect(),
            remedies: Vec::new(),
            excused: BTreeSet::new(),
            serial: count,
            outcome: Outcome { peak: (0, slots + BLUE_SLOTS), ..Outcome::default() },
        };
        chaos.converge(OLD).await.context("before any fault")?;
        lab.run_jobs_on(&names).await?;
        lab.set_start_delay(Duration::from_millis(300));
        Ok(chaos)
    }

    async fn edit_driver(&self, driver: &str, spec: Value) -> Result<()> {
        self.lab.patch("NVIDIADriver", driver, json!({"spec": spec})).await.map(drop)
    }

    async fn set_version(&self, driver: &str, version: &str) -> Result<()> {
        self.edit_driver(driver, json!({"version": version})).await
    }
}
