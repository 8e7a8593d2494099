//! Upgrades by the operator and by the floor, timed by the same observer.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{CONTROL_PLANE_NODE, Lab, Request};
use jiff::Timestamp;
use serde_json::json;

use super::fleet::{DRIVER, Fleet};
use super::observer::Sight;
use super::plot::Curves;
use super::report::Report;
use super::rest::rss_target;
use super::scenario::{Pace, usual_pace};
use super::statistics::{most_at_once, percentile_ms};
use super::{floor, usage};

const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// Kubernetes' own objective for the 99th percentile of a call on one object.
const API_LATENCY_MS: f64 = 1000.0;
/// A rollout of a few seconds varies too much to be measured once. Times are medians, the rest the worst.
const SHORT_ROUNDS: usize = 5;

/// What the observer saw of one rollout.
struct Rollout {
    /// When each node was open again with its new driver ready, in order.
    finished: Vec<Duration>,
    /// For each node, from the last of its ready driver, its ready validator and its GPUs to its uncordon.
    reactions: Vec<Duration>,
    most_cordoned: usize,
    /// CPU seconds of the control plane's programs and of this one, which show what limits a run.
    cpu: BTreeMap<String, f64>,
}

/// One rollout by the operator, after one by the floor if that is asked for.
struct Round {
    /// Its time over the floor's or, without a floor, in seconds.
    ratio: f64,
    floor: Option<Rollout>,
    rollout: Rollout,
}

/// What a rollout cost the operator.
struct Cost {
    /// All but watches and the lease, from the change of spec until it fell silent.
    requests: Vec<Request>,
    watches: usize,
    cpu_seconds: f64,
    peak_rss_mib: f64,
}

/// An upgrade at a given pace, and the floor if asked for.
pub(super) async fn paced(
    fleet: &mut Fleet,
    pace: Pace,
    with_floor: bool,
    report: &mut Report,
) -> Result<Option<Curves>> {
    let nodes = fleet.nodes.len();
    let is_short = nodes <= 100 && pace.pod_start.is_zero();
    let (mut rounds, mut costs) = (Vec::new(), Vec::new());
    for _ in 0..if is_short { SHORT_ROUNDS } else { 1 } {
        let floor = if with_floor { Some(by_floor(fleet, pace).await?) } else { None };
        let (rollout, cost) = by_operator(fleet, pace, None).await?;
        let ratio = rollout.seconds() / floor.as_ref().map_or(1.0, Rollout::seconds);
        rounds.push(Round { ratio, floor, rollout });
        costs.push(cost);
    }
    rounds.sort_by(|one, other| one.ratio.total_cmp(&other.ratio));
    if with_floor && let [best, .., worst] = &rounds[..] {
        report.note("upgrade time over the floor, best round", best.ratio, "x");
        report.note("upgrade time over the floor, worst round", worst.ratio, "x");
    }
    let Round { ratio, floor, rollout } = rounds.swap_remove(rounds.len() / 2);
    let cost = Cost::of_rounds(costs);
    if let Some(floor) = &floor {
        floor.report("floor", report);
    }
    rollout.report("upgrade", report);
    if with_floor {
        let target = match nodes {
            _ if pace != usual_pace(nodes) => None,
            20 => Some(1.1),
            100 | 1000 => Some(1.15),
            _ => None,
        };
        report.figure("upgrade time over the floor", ratio, "x", target);
    }
    cost.report_requests(nodes, report);
    report.note("watches open", cost.watches as f64, "");
    report.growth("watches open", nodes, cost.watches as f64, 1.0);
    let cpu = cost.cpu_seconds * 1000.0 / nodes as f64;
    report.figure("operator CPU for each node", cpu, "ms", Some(6.0));
    if [100, 1000].contains(&nodes) {
        report.growth("operator CPU for each node", nodes, cpu, 2.0);
    }
    report.figure("peak RSS", cost.peak_rss_mib, "MiB", rss_target(fleet));
    Ok(floor.map(|floor| Curves { operator: rollout.finished, floor: floor.finished }))
}

pub(super) async fn reaction(fleet: &mut Fleet, report: &mut Report) -> Result<()> {
    let (rollout, cost) = by_operator(fleet, Pace::at_once(1), None).await?;
    report.note("upgrade time", rollout.seconds(), "s");
    report.note("ready for service to uncordon, median", percentile_ms(&rollout.reactions, 50), "ms");
    let slowest = percentile_ms(&rollout.reactions, 99);
    report.figure("ready for service to uncordon, 99th percentile", slowest, "ms", Some(25.0));
    cost.report_requests(fleet.nodes.len(), report);
    Ok(())
}

/// An upgrade with no limit, as another client of the API server feels it.
pub(super) async fn unlimited(fleet: &mut Fleet, report: &mut Report) -> Result<()> {
    let (mut idle, mut busy) = (Prober::default(), Prober::default());
    tokio::time::timeout(Duration::from_secs(2), idle.run(&fleet.lab)).await.ok();
    let (rollout, cost) = by_operator(fleet, Pace::at_once(0), Some(&mut busy)).await?;
    rollout.report("upgrade", report);
    report.note("another client's write before, median", percentile_ms(&idle.latencies, 50), "ms");
    report.note("another client's write, median", percentile_ms(&busy.latencies, 50), "ms");
    let slowest = percentile_ms(&busy.latencies, 99);
    report.figure("another client's write, 99th percentile", slowest, "ms", Some(API_LATENCY_MS));
    report.figure("another client's failed writes", busy.failures as f64, "", Some(0.0));
    let answered =
        |codes: fn(u16) -> bool| cost.requests.iter().filter(|each| codes(each.code)).count() as f64;
    report.figure("operator requests answered 429", answered(|code| code == 429), "", Some(0.0));
    report.figure("operator requests answered 5xx", answered(|code| code >= 500), "", Some(0.0));
    let in_flight = most_at_once(cost.requests.iter().map(|request| (request.time, request.ended)));
    report.note("most operator requests in the API server at once", in_flight as f64, "");
    cost.report_requests(fleet.nodes.len(), report);
    report.figure("peak RSS", cost.peak_rss_mib, "MiB", rss_target(fleet));
    Ok(())
}

async fn by_floor(fleet: &Fleet, pace: Pace) -> Result<Rollout> {
    fleet.put_jobs_back().await?;
    observe(fleet, pace, floor::roll_out(fleet, pace.at_once)).await
}

/// Each upgrade has an operator process of its own, so that its peak RSS holds one first list and one upgrade.
async fn by_operator(fleet: &mut Fleet, pace: Pace, prober: Option<&mut Prober>) -> Result<(Rollout, Cost)> {
    let version = fleet.next_version();
    fleet.put_jobs_back().await?;
    let operator = fleet.start_operator().await?;
    fleet.settle(&operator).await?;

    let pid = operator.process.pid();
    let (since, cpu_before) = (Timestamp::now(), usage::cpu_seconds(pid)?);
    // The floor pulls nothing ahead, and a simulated kubelet needs no time for a pull.
    let policy = json!({"maxParallelUpgrades": pace.at_once, "maxUnavailable": "100%", "prePull": false});
    let change = json!({"spec": {"version": version, "upgradePolicy": policy}});
    let observed =
        observe(fleet, pace, async { fleet.lab.patch("NVIDIADriver", DRIVER, change).await.map(drop) });
    // The Events that have waited for the end are load too.
    let finished = async { anyhow::Ok((observed.await?, fleet.settle(&operator).await?)) };
    let (rollout, mut requests) = match prober {
        None => finished.await?,
        Some(prober) => tokio::select! {
            finished = finished => finished?,
            never = prober.run(&fleet.lab) => match never {},
        },
    };
    let watches = requests.iter().filter(|request| request.verb == "watch");
    let watches = most_at_once(watches.map(|watch| (watch.time, watch.ended)));
    requests.retain(|request| request.time >= since && !request.is_background());
    let cpu_seconds = usage::cpu_seconds(pid)? - cpu_before;
    let cost = Cost { requests, watches, cpu_seconds, peak_rss_mib: usage::peak_rss_mib(pid)? };
    operator.process.terminate().await;
    Ok((rollout, cost))
}

/// Times a rollout from the start of `begin`, and fails if it has skipped any of the work.
async fn observe(fleet: &Fleet, pace: Pace, begin: impl Future<Output = Result<()>>) -> Result<Rollout> {
    fleet.lab.set_start_delay(pace.pod_start);
    let (version, cpu_before, started) = (fleet.version(), cpu_by_program(&fleet.lab)?, Instant::now());
    let times = |sight: &Sight| {
        let driver = sight
            .ready_driver()
            .filter(|pod| pod.driver_image.iter().any(|image| image.contains(&version)))?;
        let times = [sight.cordoned_at?, driver.ready_since?, sight.uncordoned_at?];
        (!sight.cordoned && times.iter().all(|time| *time > started)).then_some(times)
    };
    begin.await?;
    fleet.until_all("are upgraded", |sight| times(sight).is_some()).await?;
    let mut cpu = cpu_by_program(&fleet.lab)?;
    cpu.iter_mut().for_each(|(name, seconds)| *seconds -= cpu_before.get(name).unwrap_or(&0.0));
    fleet.lab.set_start_delay(Duration::ZERO);

    let (mut finished, mut reactions, mut cordons) = (Vec::new(), Vec::new(), Vec::new());
    for (node, sight) in fleet.observer.nodes() {
        let sight = sight.borrow();
        let [cordoned, ready, uncordoned] = times(&sight).with_context(|| format!("{node} began again"))?;
        ensure!(sight.job().is_none(), "{node} got its new driver under a running job");
        // The two watches are not in step, so the uncordon can be seen first.
        finished.push(uncordoned.max(ready) - started);
        let validated = sight.ready_validator().and_then(|pod| pod.ready_since);
        let could_serve = [validated, sight.offered_gpus_at].into_iter().flatten().fold(ready, Instant::max);
        reactions.push(uncordoned.saturating_duration_since(could_serve));
        cordons.push((cordoned, Some(uncordoned)));
    }
    finished.sort();
    let most_cordoned = most_at_once(cordons);
    ensure!(
        pace.at_once == 0 || most_cordoned <= pace.at_once,
        "{most_cordoned} nodes were cordoned at once"
    );
    Ok(Rollout { finished, reactions, most_cordoned, cpu })
}

fn cpu_by_program(lab: &Lab) -> Result<BTreeMap<String, f64>> {
    let pids = lab.control_plane_pids().into_iter().chain([std::process::id()]);
    pids.map(|pid| Ok((usage::name(pid)?, usage::cpu_seconds(pid)?))).collect()
}

impl Rollout {
    fn seconds(&self) -> f64 {
        self.finished.last().map_or(f64::NAN, Duration::as_secs_f64)
    }

    fn report(&self, name: &str, report: &mut Report) {
        report.note(&format!("{name} time"), self.seconds(), "s");
        report.note(&format!("  {name}: most nodes cordoned"), self.most_cordoned as f64, "");
        for (program, seconds) in &self.cpu {
            report.note(&format!("  {name}: CPU of {program}"), *seconds, "s");
        }
    }
}

impl Cost {
    /// The median CPU time, and the worst of the rest.
    fn of_rounds(mut costs: Vec<Self>) -> Self {
        costs.sort_by(|one, other| one.cpu_seconds.total_cmp(&other.cpu_seconds));
        Self {
            cpu_seconds: costs[costs.len() / 2].cpu_seconds,
            watches: costs.iter().map(|cost| cost.watches).max().unwrap_or(0),
            peak_rss_mib: costs.iter().map(|cost| cost.peak_rss_mib).fold(0.0, f64::max),
            requests: costs.into_iter().map(|cost| cost.requests).max_by_key(Vec::len).unwrap_or_default(),
        }
    }

    fn report_requests(&self, nodes: usize, report: &mut Report) {
        let target = if nodes >= 1000 { 8.0 } else { 12.0 };
        report.figure("requests for each node", self.requests.len() as f64 / nodes as f64, "", Some(target));
        let times = || self.requests.iter().map(|request| request.time);
        if let Some((first, last)) = times().min().zip(times().max()) {
            report.note("from the first request to the last", last.duration_since(first).as_secs_f64(), "s");
        }
        let mut kinds = BTreeMap::<_, f64>::new();
        for Request { verb, resource, subresource, code, .. } in &self.requests {
            let kind = format!("  {verb} {resource}/{subresource}").trim_end_matches('/').to_owned();
            *kinds.entry(if *code < 400 { kind } else { format!("{kind}, answered {code}") }).or_default() +=
                1.0;
        }
        for (kind, count) in kinds {
            report.note(&kind, count / nodes as f64, "");
        }
    }
}

/// A client that has nothing to do with the upgrade. It writes, so that it waits for etcd too.
#[derive(Default)]
struct Prober {
    latencies: Vec<Duration>,
    failures: usize,
}

impl Prober {
    async fn run(&mut self, lab: &Lab) -> Infallible {
        loop {
            let (mark, sent) = (json!({"bench.example/probe": Timestamp::now()}), Instant::now());
            self.failures += usize::from(lab.annotate_node(CONTROL_PLANE_NODE, mark).await.is_err());
            self.latencies.push(sent.elapsed());
            tokio::time::sleep(PROBE_INTERVAL).await;
        }
    }
}
