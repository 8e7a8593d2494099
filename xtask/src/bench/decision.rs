//! How long one decision takes when every driver is in the middle of a rollout.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpu_driver_decide::Overview;

use super::report::Report;
use super::simulation::Simulation;
use super::statistics::percentile_ms;

const NODES_PER_DRIVER: usize = 100;
const NODE_CHANGES: usize = 500;
const SPEC_CHANGES: usize = 50;
const NEW_VERSION: &str = "595.91.07";
const NODE_TARGET_MS: f64 = 0.2;

pub(super) fn measure(nodes: usize, report: &mut Report) -> Result<()> {
    [1, nodes.div_ceil(NODES_PER_DRIVER)]
        .into_iter()
        .try_for_each(|drivers| with_drivers(nodes, drivers, report))
}

fn with_drivers(nodes: usize, drivers: usize, report: &mut Report) -> Result<()> {
    let (mut simulation, overview) = in_mid_rollout(nodes, drivers)?;
    let tallies = || overview.drivers.values().map(|driver| driver.tally);
    ensure!(tallies().all(|tally| tally.failed == 0), "nodes have failed: {overview:?}");
    report.note("drivers", drivers as f64, "");
    report.note("nodes upgrading", tallies().map(|tally| tally.upgrading).sum::<usize>() as f64, "");
    report.note("nodes waiting", tallies().map(|tally| tally.waiting).sum::<usize>() as f64, "");

    let usual = sample(&mut simulation, NODE_CHANGES, |simulation, turn| {
        simulation.relabel(turn * 7 % nodes, &turn.to_string());
        Ok(())
    })?;
    report.figure("after one node changed, median", percentile_ms(&usual, 50), "ms", Some(NODE_TARGET_MS));
    report.note("after one node changed, slowest", percentile_ms(&usual, 100), "ms");
    // It changes the budget, so the queue is gone through.
    let cordoned = sample(&mut simulation, NODE_CHANGES, |simulation, turn| {
        simulation.set_cordon(0, turn % 2 == 0);
        Ok(())
    })?;
    report.note("after one node was cordoned, median", percentile_ms(&cordoned, 50), "ms");
    let edited = sample(&mut simulation, SPEC_CHANGES, |simulation, turn| {
        // The last turn's change is taken back, so that the other drivers stay in mid-rollout.
        simulation.change_spec((turn + drivers - 1) % drivers, "version", NEW_VERSION)?;
        simulation.decide();
        simulation.change_spec(turn % drivers, "version", "600.10.01")
    })?;
    report.note("after one driver's version changed, median", percentile_ms(&edited, 50), "ms");
    let first = sample(&mut simulation, SPEC_CHANGES, |simulation, _| {
        simulation.forget_derived();
        Ok(())
    })?;
    report.note("with nothing kept, as after a start, median", percentile_ms(&first, 50), "ms");
    Ok(())
}

/// Half of the nodes are upgraded, and those under way wait for their kubelets.
fn in_mid_rollout(nodes: usize, drivers: usize) -> Result<(Simulation, Overview)> {
    let mut simulation = Simulation::new(nodes, drivers)?;
    simulation.run_until(|overview| {
        overview.drivers.len() == drivers
            && overview.drivers.values().all(|driver| driver.ready == Some(true))
    })?;
    for driver in 0..drivers {
        simulation.change_spec(driver, "version", NEW_VERSION)?;
    }
    let overview = simulation.run_until(|overview| {
        let waiting: usize = overview.drivers.values().map(|driver| driver.tally.waiting).sum();
        (1..=nodes / 2).contains(&waiting)
    })?;
    simulation.finish_writes()?;
    Ok((simulation, overview))
}

/// Times decisions without carrying them out, so that the rollout stays where it is.
fn sample(
    simulation: &mut Simulation,
    count: usize,
    change: impl Fn(&mut Simulation, usize) -> Result<()>,
) -> Result<Vec<Duration>> {
    let once = |turn| {
        change(simulation, turn)?;
        let started = Instant::now();
        drop(black_box(simulation.decide()));
        Ok(started.elapsed())
    };
    (0..count).map(once).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_simulation_reaches_the_middle_of_a_rollout() -> Result<()> {
        let (_, overview) = in_mid_rollout(40, 2)?;
        ensure!(overview.drivers.values().all(|driver| driver.tally.waiting > 0), "{overview:?}");
        Ok(())
    }
}
