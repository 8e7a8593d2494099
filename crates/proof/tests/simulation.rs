//! Random histories. `GPU_DRIVER_SEEDS=from..to` chooses others, or more.

use gpu_driver_proof::{Promise, simulate};

const FAULTS: usize = 60;

#[test]
fn promises_hold_and_the_fleet_converges_and_falls_silent() {
    let chosen = std::env::var("GPU_DRIVER_SEEDS").ok();
    let (from, to) = chosen.as_deref().unwrap_or("0..6").split_once("..").expect("a range such as 0..100");
    let (mut steps, mut tested, mut failures) = (0, 0, 0);
    for seed in from.parse().unwrap()..to.parse().unwrap() {
        match simulate(seed, FAULTS) {
            Ok(run) => {
                println!("REC {seed} {} {:x}", run.steps, run.writes);
                (steps, tested) = (steps + run.steps, tested | run.tested)
            }
            Err(error) => {
                println!("{error}\n");
                failures += 1;
            }
        }
    }
    let was_tested = |promise: Promise| tested & (1 << promise as u32) != 0;
    let untested: Vec<_> = Promise::ALL.iter().filter(|promise| !was_tested(**promise)).collect();
    println!("seeds {from}..{to}: {FAULTS} faults each, {steps} steps in all; never tested: {untested:?}");
    assert_eq!(failures, 0);
    let main = [
        Promise::Budget,
        Promise::Jobs,
        Promise::Cordons,
        Promise::OneDriver,
        Promise::ComponentsWait,
        Promise::OneComponent,
    ];
    assert!(chosen.is_some() || main.into_iter().all(was_tested));
}
