//! One long random history of a world, with one operator process that lives through it as a real one would.

use anyhow::{Result, anyhow, bail, ensure};
use fastrand::Rng;
use gpu_driver_api::keys;
use gpu_driver_decide::{Cluster, Input, Write};
use jiff::SignedDuration;
use serde_json::{Value, json};

use crate::operator::{apply, started};
use crate::request::Body;
use crate::world::{News, SECTIONS};
use crate::{
    Admission, CRASHING, DEFAULT, Dispatcher, Fate, Fault, JOB, MISSING, NEW, NEWER, OLD, Orders, RACK, Step,
    Watch, World,
};

const NODES: usize = 6;
const DRIVERS: [&str; 3] = [DEFAULT, "blue", "green"];
/// Far more than any fleet of this size needs to converge.
const MOST_STEPS: usize = 5000;
const STEPS_OF_A_WATCH: usize = 500;
const TURN_OF_A_COMPONENT: SignedDuration = SignedDuration::from_mins(5);
const STEPS_SHOWN: usize = 150;

/// What a simulation that passed went through.
#[derive(Clone, Copy, Debug, Default)]
pub struct Run {
    /// Faults injected, besides requests that failed or were slow.
    pub faults: usize,
    /// Steps taken.
    pub steps: usize,
    /// For each of [`Promise::ALL`](crate::Promise::ALL), by its bit, whether it was put to the test.
    pub tested: u64,
    /// A fingerprint of the writes that were due, at each moment when one was sent.
    pub writes: u64,
}

/// Injects `faults` faults into a fleet with several drivers, the default components and a random policy, and then lets it be.
/// Every promise must hold throughout, the fleet must converge, and then nothing more may be written.
pub fn simulate(seed: u64, faults: usize) -> Result<Run> {
    let mut random = Rng::with_seed(seed);
    let policy = policy(&mut random);
    let mut preparations = vec![Fault::Create("blue"), Fault::Assign("b".into(), "blue")];
    preparations.extend(["a", "b"].map(|node| Fault::MigCapable(node.into())));
    preparations.extend(('a'..).take(NODES).map(|node| Fault::Plugin(node.into())));
    preparations.extend(SECTIONS.map(|section| Fault::Component(section, OLD)));
    let world = World::new(NODES, &policy, &preparations)?;
    let cluster = started(&world.view)?;
    let mut simulation = Simulation {
        world,
        cluster,
        dispatcher: Dispatcher::default(),
        orders: Orders::default(),
        due: 0,
        random,
        history: Vec::new(),
        run: Run::default(),
    };
    simulation.decide();
    match simulation
        .disturb(faults)
        .and_then(|()| simulation.converge())
        .and_then(|()| simulation.stay_silent())
    {
        Ok(()) => Ok(Run { steps: simulation.history.len(), ..simulation.run }),
        Err(error) => {
            let shown = &simulation.history[simulation.history.len().saturating_sub(STEPS_SHOWN)..];
            let steps: Vec<_> = shown.iter().map(|step| format!("  {step:?}")).collect();
            let reports = simulation.cluster.explain(simulation.world.now);
            let waits = reports.iter().flat_map(|node| {
                let unready = node.chain.iter().filter(|link| !link.is_ready).map(|link| format!("{link:?}"));
                node.wait
                    .iter()
                    .map(|wait| format!("{wait:?}"))
                    .chain(unready)
                    .map(|it| format!("  {}: {it}\n", node.name))
            });
            let (waits, steps) = (waits.collect::<String>(), steps.join("\n"));
            Err(anyhow!("seed {seed}: {error}\npolicy {policy}\n{waits}last steps:\n{steps}"))
        }
    }
}

fn policy(random: &mut Rng) -> Value {
    let mut policy = json!({"maxParallelUpgrades": random.u8(0..3), "maxUnavailable": random.u8(1..4)});
    let controls = [
        ("windows", json!([{"start": "00:00", "end": "12:00"}])),
        ("canary", json!({"nodes": random.u8(1..3), "soakSeconds": 600, "manual": random.bool()})),
        ("maxFailedNodes", json!(random.u8(0..2))),
        ("onFailure", Value::Null),
        ("prePull", Value::Null),
        ("order", json!("IdleFirst")),
        ("topology", json!({"key": RACK, "maxUnavailable": 1})),
        ("drainOnRestart", json!(false)),
    ];
    for (field, value) in controls.into_iter().filter(|_| random.u8(..3) == 0) {
        policy[field] = value;
    }
    if !policy["order"].is_null() && random.bool() {
        policy["waitForIdleSeconds"] = json!(900);
    }
    policy["jobs"] = json!({"labels": [JOB]});
    // A rack has two nodes, and must fit the budget.
    if policy["maxParallelUpgrades"] != 1 && policy["maxUnavailable"] == 3 && policy["topology"].is_null() {
        policy["together"] = json!({"key": RACK});
    }
    policy
}

/// FNV-1a, which unlike the standard library's hash is the same in every release of Rust.
fn add_to_fingerprint(fingerprint: u64, write: &Write) -> u64 {
    let text = match write {
        Write::PatchNode { patch, .. } => format!("{write} {}", patch.to_json("")),
        _ => write.to_string(),
    };
    text.bytes().fold(fingerprint, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

struct Simulation {
    world: World,
    cluster: Cluster,
    dispatcher: Dispatcher,
    orders: Orders,
    /// The fingerprint of those.
    due: u64,
    random: Rng,
    history: Vec<Step>,
    run: Run,
}

impl Simulation {
    fn decide(&mut self) {
        let decision = self.cluster.decide(self.world.now, &self.dispatcher.feedback());
        self.due = decision.writes.iter().fold(0, add_to_fingerprint);
        self.orders = decision.into();
    }

    /// Decides again only when the operator would, so that a missed wake-up shows as a fleet that is stuck.
    fn take(&mut self, step: Step) -> Result<()> {
        if matches!(step, Step::Send(..) | Step::SendAll) {
            self.run.writes = self.run.writes.rotate_left(1) ^ self.due;
        }
        let fenced_before = self.dispatcher.passed_fences.clone();
        self.dispatcher.take(&mut self.world, &step, &self.orders);
        let mut is_due =
            matches!(step, Step::Send(..) | Step::SendAll | Step::Land(..) | Step::Reread(_) | Step::Pause);
        self.history.push(step);
        self.run.tested |= self.world.findings.tested;
        if let Some((promise, how)) = self.world.broken() {
            bail!("{promise:?} is broken: {how}");
        }
        for news in &self.world.news {
            is_due |= match news {
                News::Event(event) => apply(&mut self.cluster, event)?,
                News::ReadBack(node) => self.cluster.apply(Input::NodeReadBack((**node).clone())),
                News::Accepted => false,
                News::Restart => {
                    self.cluster = started(&self.world.view)?;
                    true
                }
            };
        }
        for (node, token) in &self.dispatcher.passed_fences {
            if fenced_before.get(node) != Some(token) {
                is_due |= self.cluster.apply(Input::Fenced { node: node.clone(), token: token.clone() });
            }
        }
        if is_due || self.orders.wake_at.is_some_and(|at| at <= self.world.now) {
            self.decide();
        }
        self.compare_with_a_full_decision()
    }

    /// What the operator keeps from one decision to the next must not change what it decides.
    fn compare_with_a_full_decision(&self) -> Result<()> {
        let mut anew = self.cluster.clone();
        anew.forget_derived();
        let [kept, full] = [&mut self.cluster.clone(), &mut anew].map(|cluster| {
            let decision = cluster.decide(self.world.now, &self.dispatcher.feedback());
            (decision.writes, decision.wake_at, decision.overview)
        });
        ensure!(kept == full, "it decides {kept:#?}, but with nothing kept {full:#?}");
        Ok(())
    }

    fn disturb(&mut self, faults: usize) -> Result<()> {
        for _ in 0..faults {
            let fault = self.fault();
            self.take(Step::Fault(fault))?;
            self.run.faults += 1;
            // A stalled watch may stay so for the whole of this stretch.
            let delivers = self.random.bool();
            for _ in 0..self.random.usize(..20) {
                let mut steps = self.dispatcher.steps(&self.world, &self.orders);
                steps.retain(|step| delivers || !matches!(step, Step::Deliver(_)));
                let fate = [Fate::Refused, Fate::ReplyLost].get(self.random.usize(..16)).copied();
                let step = match self.random.choice(steps) {
                    None if self.dispatcher.is_pausing(&self.world, &self.orders)
                        && self.random.u8(..4) > 0 =>
                    {
                        Step::Pause
                    }
                    None => Step::Tick,
                    Some(_) if self.random.u8(..20) == 0 => Step::Pause,
                    Some(_) if self.random.u8(..60) == 0 => Step::Tick,
                    Some(Step::Send(..)) if self.random.u8(..4) == 0 => Step::SendAll,
                    Some(Step::Send(request, usual)) => Step::Send(request, fate.unwrap_or(usual)),
                    Some(Step::Land(request, usual)) => Step::Land(request, fate.unwrap_or(usual)),
                    Some(step) => step,
                };
                self.take(step)?;
            }
        }
        Ok(())
    }

    fn fault(&mut self) -> Fault {
        let (random, truth) = (&mut self.random, &self.world.truth);
        let nodes: Vec<_> = truth.nodes.iter().map(|node| node.name.clone()).collect();
        let node = random.choice(&nodes).cloned().unwrap_or_default();
        let driver = DRIVERS[random.usize(..5).saturating_sub(2)];
        let any = DRIVERS[random.usize(..3)];
        // Mostly for the better, or the fleet would spend its time unable to do anything.
        let mends = random.u8(..3) > 0;
        match random.u8(..10) {
            0 if mends => return Fault::Admit(None),
            0 => return Fault::Admit(random.choice(Admission::ALL)),
            1 if mends => return Fault::Reconnect,
            1 => return Fault::Silence(Watch::ALL[random.usize(..4)]),
            _ => {}
        }
        match random.u8(..63) {
            60 => Fault::CrashDriver(node),
            61.. => Fault::Quarantine(node, !mends),
            52.. => {
                Fault::Component(SECTIONS[random.usize(..6)], [OLD, NEW, NEW, CRASHING][random.usize(..4)])
            }
            0..2 => Fault::Crash,
            2..7 => Fault::Stall(Watch::ALL[random.usize(..4)]),
            7..12 => Fault::Version(driver, [OLD, NEW, NEWER, NEW, CRASHING, MISSING][random.usize(..6)]),
            12 => Fault::Tune(driver),
            13 => Fault::Switch(driver, "paused", !mends),
            14 => Fault::Switch(driver, "autoUpgrade", mends),
            15 => Fault::Promote(driver),
            16 => Fault::Retry(driver),
            17..19 => Fault::Create(any),
            19 => Fault::Delete(any),
            20..23 => Fault::Assign(node, any),
            23 => Fault::Cordon(node),
            24..27 => Fault::Uncordon(node),
            27 => Fault::Claim(node),
            28 => Fault::Job(node),
            29..33 => Fault::JobPod(node),
            33 => Fault::BareJob(node),
            34 => Fault::JobsEnd(node),
            35 => Fault::DeleteDriverPod(node),
            36 => Fault::Join(format!("n{}", self.run.faults)),
            37 if nodes.len() > 3 => Fault::Leave(node),
            37..40 => Fault::Ready(node, mends),
            40 => Fault::Reboot(node),
            41 => Fault::Discovered(node, random.bool()),
            42 => Fault::ScaleDown(node, !mends),
            43..45 => Fault::WipeStatus(driver),
            45..47 => Fault::Restore(driver),
            47 => Fault::Ask(driver, keys::ABORT),
            48 => Fault::Ask(driver, keys::EXPEDITE),
            49 => Fault::PauseByAnnotation(driver, !mends),
            50 => Fault::Name(node),
            _ => Fault::Guard(node),
        }
    }

    /// Removes what only a person can remove. The operator's own cordons are left to the operator.
    fn remedies(&self) -> Vec<Fault> {
        let (world, mut faults) = (&self.world, Vec::new());
        for name in DRIVERS {
            let Some(driver) = world.truth.drivers.get(name) else { continue };
            faults.extend([Fault::Switch(name, "paused", false), Fault::Switch(name, "autoUpgrade", true)]);
            faults.push(Fault::PauseByAnnotation(name, false));
            let has_nowhere_to_go = driver.rollout()["aborted"] == true && !driver.is_rolled_back();
            faults.extend(
                (has_nowhere_to_go || world.has_failed_for_good(driver)).then_some(Fault::Retry(name)),
            );
            let is_bad = [CRASHING, MISSING].contains(&driver.version_in_force());
            faults.extend(is_bad.then_some(Fault::Version(name, NEW)));
            faults.extend((driver.rollout()["phase"] == "AwaitingPromotion").then_some(Fault::Promote(name)));
        }
        let bad = SECTIONS.into_iter().filter(|it| world.truth.policy[it]["version"] == CRASHING);
        faults.extend(bad.map(|section| Fault::Component(section, NEW)));
        for node in world.truth.nodes.iter() {
            let name = || node.name.clone();
            faults.extend([
                Fault::Ready(name(), true),
                Fault::ScaleDown(name(), false),
                Fault::Quarantine(name(), false),
            ]);
            let by_hand = world.machines.get(&node.name).is_some_and(|it| it.memory.cordon.is_some());
            faults.extend(by_hand.then(|| Fault::Uncordon(name())));
            let is_stuck = world.truth.jobs_on(&node.name).any(|job| job.controller == Default::default())
                || node.labels.is_true(keys::MIG_CAPABLE);
            faults.extend(is_stuck.then(|| Fault::JobsEnd(name())));
        }
        faults
    }

    fn converge(&mut self) -> Result<()> {
        for taken in 0..MOST_STEPS {
            // A write whose result a silent watch hides is repeated until the watch ends, as each does in time.
            if taken % STEPS_OF_A_WATCH == STEPS_OF_A_WATCH - 1 && self.world.has_silent_watch() {
                self.take(Step::Fault(Fault::Reconnect))?;
            }
            if let Some(step) = self.random.choice(self.dispatcher.steps(&self.world, &self.orders)) {
                self.take(step)?;
                continue;
            }
            let is_pausing = self.dispatcher.is_pausing(&self.world, &self.orders);
            let next = match self.world.admission {
                Some(_) => Some(Step::Fault(Fault::Admit(None))),
                None if is_pausing => Some(Step::Pause),
                None => self.world.has_silent_watch().then_some(Step::Fault(Fault::Reconnect)),
            };
            if let Some(step) = next {
                self.take(step)?;
                continue;
            }
            let Some(flaw) = self.world.unfinished() else {
                // On a node without a driver, components may still be taking turns.
                if self.orders.wake_at.is_none_or(|at| at > self.world.now + TURN_OF_A_COMPONENT) {
                    return Ok(());
                }
                self.take(Step::Tick)?;
                continue;
            };
            if let Some(driver) = self.world.silent_driver() {
                bail!("the status of {driver} hides that its nodes wait for a person");
            }
            if self.world.is_obstructed() {
                self.remedies().into_iter().try_for_each(|fault| self.take(Step::Fault(fault)))?;
            } else {
                ensure!(self.world.has_deadline(&self.orders), "stuck on {:?}: {flaw}", self.orders.reasons);
                self.take(Step::Tick)?;
            }
        }
        bail!("no end, on {:?}: {}", self.orders.reasons, self.world.unfinished().unwrap_or_default())
    }

    /// Neither a day's time nor a new operator may write anything but the progress of windows and soaks.
    fn stay_silent(&mut self) -> Result<()> {
        self.take(Step::Fault(Fault::Crash))?;
        ensure!(self.orders.requests.is_empty(), "a new operator writes {:?}", self.orders.requests);
        let is_timed = self.orders.wake_at.is_some();
        self.world.now += SignedDuration::from_hours(24);
        self.decide();
        self.orders.requests.retain(|request| !(is_timed && matches!(request.body, Body::SetStatus { .. })));
        ensure!(self.orders.requests.is_empty(), "a day later it writes {:?}", self.orders.requests);
        Ok(())
    }
}
