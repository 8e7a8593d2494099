//! A scenario as a model for stateright, and the search of it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use gpu_driver_api::Reason;
use gpu_driver_proof::{Dispatcher, Fate, Fault, Orders, Promise, Replayer, Step, World};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use stateright::{Checker, HasDiscoveries, Model, Property};

/// Windows come round for ever, so time has an end.
const HORIZON: SignedDuration = SignedDuration::from_hours(12);
/// To one object, in a history with so few faults.
const MOST_WRITES: u32 = 40;
/// A stalled DaemonSet watch catches up before a node has had more pods than this.
const MOST_PODS_BEHIND: u32 = 5;
const PROMISES_HOLD: &str = "every promise holds";
const NO_DEAD_END: &str = "a fleet at rest is finished, or waits for a person";

/// Something that must be seen to happen, so that no promise holds only because nothing tried it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Witness {
    /// A step could have broken this.
    Tested(Promise),
    /// A node waits for this.
    Waits(Reason),
    /// Two nodes pass their fences although the pod watch is behind.
    SharedFence,
    /// After the change, the fleet is as its drivers ask.
    Finished,
}

#[derive(Default)]
pub(crate) struct Scenario {
    pub(crate) nodes: usize,
    pub(crate) policy: Value,
    /// The fleet comes to rest after these.
    pub(crate) before: Vec<Fault>,
    /// These start the search.
    pub(crate) change: Vec<Fault>,
    /// Any of these can happen at any point.
    pub(crate) faults: Vec<Fault>,
    /// Node patches can fail or lose their reply, and requests can stay in flight.
    pub(crate) bad_network: bool,
    /// A deadline can pass while other steps are still due.
    pub(crate) slow: bool,
    /// How many of all these one history has, at most.
    pub(crate) depth: u8,
    pub(crate) witnesses: Vec<Witness>,
}

#[derive(Clone, PartialEq, Hash)]
struct State {
    world: World,
    dispatcher: Dispatcher,
    faults_left: u8,
}

struct Search {
    scenario: Scenario,
    start: State,
    end: Timestamp,
    operator: Mutex<Replayer>,
}

impl Search {
    fn orders(&self, state: &State) -> Arc<Orders> {
        self.operator.lock().unwrap().orders(&state.world, &state.dispatcher).unwrap()
    }

    fn dead_end(&self, state: &State) -> Option<String> {
        let (world, orders) = (&state.world, self.orders(state));
        if world.has_churned(MOST_WRITES) {
            return Some("the writes never end".into());
        }
        let may_move = world.has_deadline(&orders)
            || state.dispatcher.is_pausing(world, &orders)
            || !state.dispatcher.steps(world, &orders).is_empty();
        if may_move || world.is_obstructed() { None } else { world.unfinished() }
    }

    fn sees<const INDEX: usize>(&self, state: &State) -> bool {
        match self.scenario.witnesses[INDEX] {
            Witness::Tested(promise) => state.world.has_tested(promise),
            Witness::Waits(reason) => self.orders(state).reasons.contains(&reason),
            Witness::SharedFence => state.dispatcher.has_fenced_on_a_late_watch(&state.world),
            Witness::Finished => self.orders(state).is_empty() && state.world.unfinished().is_none(),
        }
    }
}

impl Model for Search {
    type State = State;
    /// A step, and whether it counts as a fault.
    type Action = (Step, bool);

    fn init_states(&self) -> Vec<State> {
        vec![self.start.clone()]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Self::Action>) {
        if state.world.broken().is_some() {
            return;
        }
        let (world, scenario, orders) = (&state.world, &self.scenario, self.orders(state));
        let (steps, has_faults) = (state.dispatcher.steps(world, &orders), state.faults_left > 0);
        let may_be_slow = scenario.slow && has_faults;
        let is_pausing = state.dispatcher.is_pausing(world, &orders);
        if is_pausing && (steps.is_empty() || may_be_slow) {
            actions.push((Step::Pause, !steps.is_empty()));
        }
        let is_busy = is_pausing || !steps.is_empty();
        if world.has_deadline(&orders) && (!is_busy || may_be_slow) {
            actions.push((Step::Tick, is_busy));
        }
        if has_faults {
            actions.extend(scenario.faults.iter().map(|fault| (Step::Fault(fault.clone()), true)));
        }
        if has_faults && scenario.bad_network {
            actions.extend(
                steps.iter().any(|step| matches!(step, Step::Send(..))).then_some((Step::SendAll, true)),
            );
            for (step, fate) in steps.iter().flat_map(|step| [(step, Fate::Refused), (step, Fate::ReplyLost)])
            {
                match step {
                    Step::Send(it, _) if it.patches_node() => {
                        actions.push((Step::Send(it.clone(), fate), true))
                    }
                    Step::Land(it, _) if it.patches_node() => {
                        actions.push((Step::Land(it.clone(), fate), true))
                    }
                    _ => {}
                }
            }
        }
        actions.extend(steps.into_iter().map(|step| (step, false)));
    }

    fn next_state(&self, state: &State, (step, is_fault): Self::Action) -> Option<State> {
        let mut next = State { faults_left: state.faults_left - u8::from(is_fault), ..state.clone() };
        next.dispatcher.take(&mut next.world, &step, &self.orders(state));
        next.world.forget_news();
        let orders = self.orders(&next);
        next.dispatcher.rest_if_idle(&next.world, &orders);
        let has_effect = next.world.differs_from(&state.world) || next.dispatcher != state.dispatcher;
        (!is_fault || has_effect).then_some(next)
    }

    fn within_boundary(&self, state: &State) -> bool {
        state.world.now() < self.end && !state.world.outruns_daemon_set_watch(MOST_PODS_BEHIND)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let sights: [fn(&Self, &State) -> bool; 6] = [
            Self::sees::<0>,
            Self::sees::<1>,
            Self::sees::<2>,
            Self::sees::<3>,
            Self::sees::<4>,
            Self::sees::<5>,
        ];
        let witnessed = self.scenario.witnesses.iter().enumerate();
        let mut properties = vec![
            Property::always(PROMISES_HOLD, |_, state: &State| state.world.broken().is_none()),
            Property::always(NO_DEAD_END, |search: &Self, state| search.dead_end(state).is_none()),
        ];
        properties.extend(
            witnessed.map(|(index, it)| Property::sometimes(format!("{it:?}").leak(), sights[index])),
        );
        properties
    }
}

impl Scenario {
    /// Takes every order of steps. `GPU_DRIVER_EXTRA_FAULTS` adds to the depth.
    #[track_caller]
    pub(crate) fn check(self) {
        let extra: u8 = std::env::var("GPU_DRIVER_EXTRA_FAULTS").map_or(0, |text| text.parse().unwrap());
        let mut world = World::new(self.nodes, &self.policy, &self.before).unwrap();
        self.change.iter().for_each(|fault| world.take(&Step::Fault(fault.clone()), &Orders::default()));
        let (end, depth, began) = (world.now() + HORIZON, self.depth + extra, Instant::now());
        let start = State { world, dispatcher: Dispatcher::default(), faults_left: depth };
        let operator = Mutex::new(Replayer::for_faults(&self.faults));
        let search = Search { scenario: self, start, end, operator };
        let checker = search.checker().finish_when(HasDiscoveries::AnyFailures).spawn_bfs().join();

        let mut found = checker.discoveries();
        if let Some(path) = found.remove(PROMISES_HOLD).or_else(|| found.remove(NO_DEAD_END)) {
            let last = path.last_state();
            let broken = last.world.broken().map(|(promise, how)| format!("{promise:?} is broken: {how}"));
            let problem = broken.or_else(|| checker.model().dead_end(last)).unwrap();
            let steps: Vec<_> = path.into_actions().iter().map(|(step, _)| format!("  {step:?}")).collect();
            panic!("{problem}\n{}", steps.join("\n"));
        }
        let wanted = checker.model().scenario.witnesses.iter().map(|witness| format!("{witness:?}"));
        let unseen: BTreeSet<_> = wanted.filter(|name| !found.contains_key(name.as_str())).collect();
        assert!(unseen.is_empty(), "never seen: {unseen:?}");
        println!(
            "{} states with up to {depth} faults, in {:.1?}",
            checker.unique_state_count(),
            began.elapsed()
        );
    }
}
