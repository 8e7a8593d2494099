//! A cluster in memory, and the operator's place in it: its watches and its requests in flight.

mod admission;
mod api_server;
mod components;
mod fault;
mod maintenance;
mod platform;

use std::collections::VecDeque;

use anyhow::{Result, bail};
use gpu_driver_decide::Target;
use gpu_driver_model::Node;
use jiff::Timestamp;
use serde_json::Value;

pub use self::admission::Admission;
pub(crate) use self::components::{IMAGE_VERSION, SECTIONS};
pub use self::fault::Fault;
pub(crate) use self::fault::{STARTUP_TAINT, VERSIONS_PER_DRIVER};
pub(crate) use self::platform::Machine;
use crate::judge::{Findings, Permit};
use crate::request::Body;
use crate::shared::{Shared, Table};
use crate::store::{Event, Object, Store, Watch};
use crate::{DEFAULT, Dispatcher, Orders, Replayer, Request};

/// What becomes of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// The API server handles it and answers.
    Answered,
    /// It fails before it has any effect.
    Refused,
    /// The API server handles it, but the operator sees a failure.
    ReplyLost,
}

/// One thing that happens, with nothing else in between.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// The operator makes a request and gets its result.
    Send(Shared<Request>, Fate),
    /// The operator sends all that is due, and each request stays in flight.
    SendAll,
    /// A request in flight ends.
    Land(Shared<Request>, Fate),
    /// The operator reads a node again after a patch of it has failed.
    Reread(String),
    /// A watch that is behind delivers one event.
    Deliver(Watch),
    /// The DaemonSet controller takes note of a DaemonSet and updates its status.
    Observe(String),
    /// The DaemonSet controller creates or deletes a pod on a node.
    Reconcile(String),
    /// The kubelet, or driver-manager, moves a pod on.
    Kubelet(String),
    /// The clock moves to the operator's next deadline.
    Tick,
    /// Enough time passes for the ledger to send what it holds back. The world's clock stays.
    Pause,
    /// Something is done to the cluster.
    Fault(Fault),
}

/// What the operator's process is told.
#[derive(Clone, PartialEq, Hash)]
pub(crate) enum News {
    Event(Event),
    ReadBack(Shared<Node>),
    /// The API server has carried a request out.
    Accepted,
    Restart,
}

/// The state of a cluster and of the operator in it. Each step is judged as it is taken.
#[derive(Clone, Default, PartialEq, Hash)]
pub struct World {
    pub(crate) now: Timestamp,
    pub(crate) truth: Store,
    /// What the operator has seen.
    pub(crate) view: Store,
    pub(crate) machines: Table<Machine>,
    /// The watches that are behind, with what they have yet to deliver. The others deliver at once.
    backlogs: [Option<VecDeque<Event>>; 4],
    /// Those of them that deliver nothing more, until everything is listed again.
    silent: [bool; 4],
    pub(crate) admission: Option<Admission>,
    pub(crate) flights: Vec<(Shared<Request>, Permit)>,
    /// Nodes to be read again, and whether the failed patch would have taken a slot.
    doubts: Vec<(String, bool)>,
    /// The last UID given to a driver, a DaemonSet or a node.
    serial: u32,
    /// From the last step only.
    pub(crate) news: Vec<News>,
    pub(crate) findings: Findings,
}

impl World {
    /// A fleet at rest on the [`OLD`](crate::OLD) driver, at midnight, after `preparations`. The nodes are
    /// named `a`, `b` and so on, two to a rack. It has a ClusterPolicy if `preparations` name a component.
    pub fn new(nodes: usize, policy: &Value, preparations: &[Fault]) -> Result<Self> {
        let mut world = Self { now: "2026-01-01T00:00:00Z".parse()?, ..Self::default() };
        // Pre-pulling multiplies the states to search, so a policy has it only if it says so. Null leaves it to its default.
        let mut with_base = serde_json::json!({"prePull": false});
        for (field, value) in policy.as_object().into_iter().flatten() {
            with_base[field] = value.clone();
        }
        with_base.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        world.add_driver(DEFAULT, &with_base);
        if preparations.iter().any(|fault| matches!(fault, Fault::Component(..))) {
            world.add_cluster_policy();
        }
        let joins = ('a'..='z').take(nodes).map(|name| Fault::Join(name.into()));
        let mut operator = Replayer::default();
        for faults in [joins.collect(), preparations.to_vec()] {
            faults.iter().for_each(|fault| world.inject(fault));
            for taken in 0.. {
                let orders = operator.orders(&world, &Dispatcher::default())?;
                let Some(step) = world.steps(&orders).into_iter().next() else { break };
                world.take(&step, &orders);
                if taken > 1000 || world.findings.broken.is_some() {
                    bail!("setting the fleet up, at {step:?}: {:?}", world.findings.broken);
                }
            }
        }
        Ok(world)
    }

    /// The time.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// What can happen next without a fault and without time passing.
    pub fn steps(&self, orders: &Orders) -> Vec<Step> {
        let sends = self.sendable(orders).map(|request| Step::Send(request.clone(), Fate::Answered));
        let lands = self.flights.iter().map(|(request, _)| Step::Land(request.clone(), Fate::Answered));
        let rereads = self.doubts.iter().map(|(node, _)| Step::Reread(node.clone()));
        let has_backlog =
            |watch: &Watch| !self.silent[*watch as usize] && self.backlog(*watch).next().is_some();
        let deliveries = Watch::ALL.into_iter().filter(has_backlog).map(Step::Deliver);
        sends.chain(lands).chain(rereads).chain(deliveries).chain(self.platform_steps()).collect()
    }

    /// What a watch has yet to deliver.
    pub(crate) fn backlog(&self, watch: Watch) -> impl Iterator<Item = &Event> {
        self.backlogs[watch as usize].iter().flatten()
    }

    pub(crate) fn has_silent_watch(&self) -> bool {
        self.silent.contains(&true)
    }

    /// Whether [`Step::Tick`] would move the clock.
    pub fn has_deadline(&self, orders: &Orders) -> bool {
        orders.wake_at.is_some_and(|at| at > self.now)
    }

    /// Takes a step. `orders` must be the operator's decision for this world.
    pub fn take(&mut self, step: &Step, orders: &Orders) {
        self.news.clear();
        self.findings.tested = 0;
        match step {
            Step::Send(request, fate) => {
                let permit = self.judge_request(request, orders);
                let (was_current, before) = (self.view == self.truth, self.truth.clone());
                self.land(request, permit, *fate);
                if was_current && *fate == Fate::Answered && self.admission.is_none() {
                    self.judge_effect(request, &before);
                }
            }
            Step::SendAll => {
                for request in &orders.requests {
                    if !self.is_busy(&request.target) {
                        let permit = self.judge_request(request, orders);
                        self.flights.push((request.clone(), permit));
                    }
                }
            }
            Step::Land(request, fate) => {
                if let Some(index) = self.flights.iter().position(|(other, _)| other == request) {
                    let (_, permit) = self.flights.remove(index);
                    self.land(request, permit, *fate);
                }
            }
            Step::Reread(node) => {
                self.doubts.retain(|(other, _)| other != node);
                self.read_back(node);
            }
            Step::Deliver(watch) => {
                let backlog = &mut self.backlogs[*watch as usize];
                let event = backlog.as_mut().and_then(VecDeque::pop_front);
                backlog.take_if(|backlog| backlog.is_empty());
                event.into_iter().for_each(|event| self.deliver(event));
            }
            Step::Observe(set) => self.observe(set),
            Step::Reconcile(node) => self.reconcile(node),
            Step::Kubelet(pod) => self.run_kubelet(pod),
            Step::Tick => self.now = self.now.max(orders.wake_at.unwrap_or_default()),
            Step::Pause => {}
            Step::Fault(fault) => self.inject(fault),
        }
    }

    /// Drops what only a running operator needs, so that equal worlds compare equal.
    pub fn forget_news(&mut self) {
        self.news = Vec::new();
    }

    /// Whether a node has had more than `pods` pods, and the DaemonSet watch is still behind. Until that
    /// catches up, the operator can replace pods for a template that is no longer there.
    pub fn outruns_daemon_set_watch(&self, pods: u32) -> bool {
        self.view.sets != self.truth.sets && self.machines.iter().any(|machine| machine.pods_made > pods)
    }

    /// Whether anything but the judge's findings differs.
    pub fn differs_from(&self, other: &Self) -> bool {
        (self.now, &self.truth, &self.view, &self.machines)
            != (other.now, &other.truth, &other.view, &other.machines)
            || (self.silent, self.admission) != (other.silent, other.admission)
            || (&self.backlogs, &self.flights, &self.doubts)
                != (&other.backlogs, &other.flights, &other.doubts)
    }

    /// Whether a patch that takes a slot has been sent for this node, and its result is not known.
    pub(crate) fn is_admitting(&self, node: &str) -> bool {
        let admits =
            |body: &Body| matches!(body, Body::PatchNode { name, takes_slot: true, .. } if name == node);
        self.flights.iter().any(|(request, _)| admits(&request.body))
            || self.doubts.iter().any(|(name, takes_slot)| *takes_slot && name == node)
    }

    fn is_busy(&self, target: &Target) -> bool {
        self.flights.iter().any(|(request, _)| request.target == *target)
            || matches!(target, Target::Node(name) if self.doubts.iter().any(|(node, _)| node == name))
    }

    fn sendable<'a>(&'a self, orders: &'a Orders) -> impl Iterator<Item = &'a Shared<Request>> {
        orders.requests.iter().filter(|request| !self.is_busy(&request.target))
    }

    fn land(&mut self, request: &Request, permit: Permit, fate: Fate) {
        let accepted =
            fate != Fate::Refused && !self.refuses(&request.write) && self.serve(request, permit).is_some();
        self.news.extend(accepted.then_some(News::Accepted));
        if let Body::PatchNode { name, takes_slot, .. } = &request.body {
            if accepted && fate == Fate::Answered {
                self.read_back(name);
            } else {
                self.doubts.push((name.clone(), *takes_slot));
                self.doubts.sort();
            }
        }
    }

    fn read_back(&mut self, name: &str) {
        if let Some(node) = self.truth.nodes.get(name) {
            self.view.nodes.put(node, self.view.nodes.get(name).is_some());
            self.news.push(News::ReadBack(node.clone()));
        }
    }

    /// Stores a change, and tells the watch.
    fn publish(&mut self, object: Object, exists: bool) {
        let event = Event { object, exists };
        self.truth.apply(&event);
        match &mut self.backlogs[event.object.watch() as usize] {
            Some(backlog) => backlog.push_back(event),
            None => self.deliver(event),
        }
    }

    fn deliver(&mut self, event: Event) {
        self.view.apply(&event);
        self.news.push(News::Event(event));
    }

    fn new_uid(&mut self) -> String {
        self.serial += 1;
        format!("uid-{}", self.serial)
    }
}
