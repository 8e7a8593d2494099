//! What can be asked for, and the trials that answer it. Scenarios share trials where they can.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use clap::ValueEnum;

use super::Options;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Scenario {
    /// Upgrade time over the floor, at 100 and 1,000 nodes.
    Overhead,
    /// The same at 20 nodes, with pods that take 3 s to start.
    SlowPods,
    /// Requests for each upgraded node, at 20, 100 and 1,000 nodes.
    Requests,
    /// Watches open during an upgrade, at 100 and 1,000 nodes.
    Watches,
    /// CPU time for each upgraded node, at 100 and 1,000 nodes.
    Cpu,
    /// Peak RSS in an upgrade of 100 and of 1,000 nodes, and in a start on 5,000.
    Memory,
    /// What 30,000 other pods add to peak RSS, at 1,000 nodes.
    UnrelatedPods,
    /// Requests while 1,000 nodes only send status updates.
    Settled,
    /// Requests at rest and peak RSS with the components on, at 100 and 1,000 nodes.
    Stack,
    /// From a node that is ready for service to its uncordon, for 100 nodes one at a time.
    Reaction,
    /// A restart on 5,000 settled nodes.
    Restart,
    /// The plugin's forecast of an upgrade, at 1,000 and 5,000 nodes.
    Plan,
    /// One decision over 5,000 nodes, with one driver and with 50, without a cluster.
    Decision,
    /// driver-manager after a reboot, when it has nothing to do.
    Manager,
    /// The control plane while 1,000 nodes upgrade with no limit.
    Unlimited,
    /// Restarts of each training job, for several sizes of job, on 20 nodes whatever --nodes says.
    Jobs,
    /// An upgrade of 5,000 nodes, to the end. Slow.
    FullUpgrade,
    /// From a ready driver to an allocatable GPU, on the guest of node-test. Slow.
    RealNode,
    /// From cordon to back in service on that guest, against the latest release. Needs --start-seconds. Slow.
    Outage,
    /// A driver container's start with and without the build cache, with the real compile. Needs --script. Slow.
    DriverStart,
    /// Compiles in an upgrade of 100 nodes that share their builds.
    Builds,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pace {
    /// 0 is unlimited.
    pub(super) at_once: usize,
    pub(super) pod_start: Duration,
}

impl Pace {
    pub(super) const fn at_once(at_once: usize) -> Self {
        Self { at_once, pod_start: Duration::ZERO }
    }
}

/// In the order in which they run on one cluster: unrelated pods stay, so they come last. `Stack` has its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Experiment {
    Decision,
    DriverStart,
    RealNode,
    Outage,
    Builds,
    Jobs,
    Manager,
    Restart,
    Plan,
    Settled,
    Upgrade { pace: Pace, floor: bool },
    Reaction,
    Unlimited,
    UnrelatedPods,
    Stack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Trial {
    pub(super) nodes: usize,
    pub(super) experiment: Experiment,
}

/// The pace at which a fleet of this size is measured, and for which the targets are set.
pub(super) fn usual_pace(nodes: usize) -> Pace {
    match nodes {
        20 => Pace { at_once: 5, pod_start: Duration::from_secs(3) },
        ..1000 => Pace::at_once(nodes.div_ceil(4).min(100)),
        1000..5000 => Pace::at_once(100),
        _ => Pace::at_once(250),
    }
}

/// The trials that the options ask for, smallest cluster first, and none twice.
pub(super) fn trials(options: &Options) -> Vec<Trial> {
    let scenarios = match (&options.scenarios[..], options.nodes) {
        ([], Some(_)) => vec![Scenario::Overhead],
        ([], None) => {
            use Scenario::{DriverStart, FullUpgrade, Outage, RealNode};
            let is_usual = |each: &Scenario| !matches!(each, DriverStart | FullUpgrade | Outage | RealNode);
            Scenario::value_variants().iter().copied().filter(is_usual).collect()
        }
        (chosen, _) => chosen.to_vec(),
    };
    let all: BTreeSet<_> = scenarios.into_iter().flat_map(|scenario| scenario.trials(options)).collect();
    let is_covered = |trial: &Trial| match trial.experiment {
        Experiment::Upgrade { pace, floor: false } => {
            all.contains(&Trial { experiment: Experiment::Upgrade { pace, floor: true }, ..*trial })
        }
        _ => false,
    };
    all.iter().copied().filter(|trial| !is_covered(trial)).collect()
}

impl Scenario {
    fn trials(self, options: &Options) -> Vec<Trial> {
        let size = |nodes| options.nodes.map_or(nodes, usize::from);
        let trial = |nodes, experiment| Trial { nodes: size(nodes), experiment };
        let upgrade = |nodes, floor| {
            let pace = Pace {
                at_once: options.at_once.map_or(usual_pace(size(nodes)).at_once, usize::from),
                pod_start: options.pod_start.unwrap_or(usual_pace(nodes).pod_start),
            };
            trial(nodes, Experiment::Upgrade { pace, floor })
        };
        match self {
            Self::Overhead => vec![upgrade(100, true), upgrade(1000, true)],
            Self::SlowPods => vec![upgrade(20, true)],
            Self::Requests => vec![upgrade(20, false), upgrade(100, false), upgrade(1000, false)],
            Self::Watches | Self::Cpu => vec![upgrade(100, false), upgrade(1000, false)],
            Self::Memory => vec![upgrade(100, false), upgrade(1000, false), trial(5000, Experiment::Restart)],
            Self::UnrelatedPods => vec![trial(1000, Experiment::UnrelatedPods)],
            Self::Settled => vec![trial(1000, Experiment::Settled)],
            Self::Stack => vec![trial(100, Experiment::Stack), trial(1000, Experiment::Stack)],
            Self::Reaction => vec![trial(100, Experiment::Reaction)],
            Self::Restart => vec![trial(5000, Experiment::Restart)],
            Self::Plan => vec![trial(1000, Experiment::Plan), trial(5000, Experiment::Plan)],
            Self::Decision => vec![trial(5000, Experiment::Decision)],
            Self::Manager => vec![trial(20, Experiment::Manager)],
            Self::Unlimited => vec![trial(1000, Experiment::Unlimited)],
            Self::Jobs => vec![Trial { nodes: super::jobs::NODES, experiment: Experiment::Jobs }],
            Self::FullUpgrade => vec![upgrade(5000, false)],
            Self::RealNode => vec![Trial { nodes: 1, experiment: Experiment::RealNode }],
            Self::Outage => vec![Trial { nodes: 1, experiment: Experiment::Outage }],
            Self::DriverStart => vec![Trial { nodes: 1, experiment: Experiment::DriverStart }],
            Self::Builds => vec![trial(100, Experiment::Builds)],
        }
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}, ", self.nodes, if self.nodes == 1 { "node" } else { "nodes" })?;
        match self.experiment {
            Experiment::Decision => write!(f, "one decision"),
            Experiment::RealNode => write!(f, "real kernel and kubelet in QEMU"),
            Experiment::Outage => write!(f, "an upgrade in QEMU"),
            Experiment::DriverStart => write!(f, "the driver container's start"),
            Experiment::Builds => write!(f, "shared builds"),
            Experiment::Jobs => write!(f, "training jobs, 4 at once"),
            Experiment::Manager => write!(f, "driver-manager after a reboot"),
            Experiment::Restart => write!(f, "restart"),
            Experiment::Plan => write!(f, "plan"),
            Experiment::Settled => write!(f, "settled"),
            Experiment::Upgrade { pace: Pace { at_once, pod_start }, .. } if pod_start.is_zero() => {
                write!(f, "{at_once} at once")
            }
            Experiment::Upgrade { pace: Pace { at_once, pod_start }, .. } => {
                write!(f, "{at_once} at once, pods start in {pod_start:?}")
            }
            Experiment::Reaction => write!(f, "one at a time"),
            Experiment::Unlimited => write!(f, "all at once"),
            Experiment::UnrelatedPods => write!(f, "unrelated pods"),
            Experiment::Stack => write!(f, "with components"),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::Task;

    fn titles(arguments: &str) -> Vec<String> {
        let Task::Bench(options) = Task::parse_from(format!("xtask bench {arguments}").split(' ')) else {
            unreachable!()
        };
        super::trials(&options).iter().map(ToString::to_string).collect()
    }

    #[test]
    fn scenarios_share_their_upgrades() {
        let expected = ["100 nodes, 25 at once", "1000 nodes, 100 at once", "5000 nodes, restart"];
        assert_eq!(titles("memory cpu overhead"), expected);
    }

    #[test]
    fn a_size_alone_asks_for_one_upgrade() {
        assert_eq!(
            titles("--nodes 50 --at-once 7 --pod-start 0.5"),
            ["50 nodes, 7 at once, pods start in 500ms"]
        );
    }
}
