//! Random histories. `GPU_DRIVER_SEEDS=from..to` chooses others, or more.

use gpu_driver_proof::{Promise, simulate};

const FAULTS: usize = 60;
/// The fingerprints of all that the operator writes under the first seeds. They hold a refactoring to the same writes.
const WRITES: [u64; 6] = [
    0x3584_e495_0683_3ee8,
    0xac82_0060_b451_a966,
    0x75f1_5c15_136d_27b9,
    0x4c24_265a_a80e_0d35,
    0x5346_59eb_a42a_e565,
    0x4daf_19c8_45f1_680c,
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
