//! Random histories. `GPU_DRIVER_SEEDS=from..to` chooses others, or more.

use gpu_driver_proof::{Promise, simulate};

const FAULTS: usize = 60;
/// The fingerprints of all that the operator writes under the first seeds. They hold a refactoring to the same writes.
const WRITES: [u64; 6] = [
    0xf767_dd89_b915_3edf,
    0x465c_08dd_954b_f2a3,
    0x0737_430b_0732_d49f,
    0x475b_2d69_6fb6_331c,
    0x601f_d96a_4e5a_5e85,
    0x442c_8c42_df2a_d987,
];

#[test]
fn promises_hold_and_the_fleet_converges_and_falls_silent() {
    let chosen = std::env::var("GPU_DRIVER_SEEDS").ok();
    let (from, to) = chosen.as_deref().unwrap_or("0..6").split_once("..").expect("a range such as 0..100");
    let (mut steps, mut tested, mut failures) = (0, 0, 0);
    let mut writes = Vec::new();
    for seed in from.parse().unwrap()..to.parse().unwrap() {
        match simulate(seed, FAULTS) {
            Ok(run) => {
                writes.push(run.writes);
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
    if chosen.is_none() {
        assert!(main.into_iter().all(was_tested));
        assert!(writes == WRITES, "the writes have changed; if that is meant, pin {writes:#x?}");
    }
}
