//! The shipped [`Ledger`], between a world's operator and its API server.
//!
//! A world numbers each object's versions by itself, but the ledger needs them in the order of a watch. So it
//! is given a count of events instead: those delivered, and for the storage also those still to come.

use std::collections::BTreeMap;
use std::time::Duration;

use gpu_driver_api::keys;
use gpu_driver_decide::{Feedback, Input, Ledger, Read, Update, Uptime, Write, WriteError};
use gpu_driver_model::{Node, Pod};

use crate::store::{Event, Object};
use crate::world::News;
use crate::{Fate, Fault, Orders, Request, Shared, Step, Watch, World};

/// The ledger's pauses up to this length pass within one step.
const MOMENT: Duration = Duration::from_millis(60);
/// Enough for a revision, a moment of quiet, a list, and the write that waited for them.
const MOST_ROUNDS: usize = 8;

/// Lets a world send only what the ledger admits, and tells the ledger what became of it.
#[derive(Clone, Default, PartialEq, Hash)]
pub struct Dispatcher {
    ledger: Ledger,
    /// Apart from the world's clock, so that a short pause changes no timestamp on a node.
    clock: Uptime,
    last_write_failed: bool,
    has_asked_for_fence: bool,
    nodes_delivered: u64,
    pods_delivered: u64,
    /// By node, the token of the last fence that the ledger has reported as passed.
    pub(crate) passed_fences: BTreeMap<String, String>,
    /// Failed node patches, with their HTTP status. Each is settled once its node has been read again.
    in_doubt: Vec<(Shared<Request>, Option<u16>)>,
}

/// What came of offering some requests to the ledger.
#[derive(Default)]
struct Admitted {
    requests: Vec<Shared<Request>>,
    lists_again: bool,
    end_of_pause: Option<Uptime>,
}

impl Dispatcher {
    pub(crate) fn feedback(&self) -> Feedback {
        self.ledger.feedback(self.clock)
    }

    /// The world's steps, less the writes that the ledger holds back. Sending a fence stands for its reads.
    pub fn steps(&self, world: &World, orders: &Orders) -> Vec<Step> {
        let mut steps = world.steps(orders);
        steps.retain(|step| {
            let Step::Send(request, _) = step else { return true };
            let mut after = self.clone();
            let admitted = after.admit(world, orders, &with_sharers(request, orders));
            admitted.requests.contains(request)
                || admitted.lists_again
                || (is_fence(request) && after != *self)
        });
        steps
    }

    /// Whether [`Step::Pause`] would let the ledger go on.
    pub fn is_pausing(&self, world: &World, orders: &Orders) -> bool {
        self.clone().admit(world, orders, &orders.requests).end_of_pause.is_some()
    }

    /// Whether the fences of several nodes have passed on a pod watch that is behind.
    pub fn has_fenced_on_a_late_watch(&self, world: &World) -> bool {
        self.passed_fences.len() > 1 && world.backlog(Watch::Pods).next().is_some()
    }

    /// Takes a step in `world`. `orders` must be the operator's decision for that.
    pub fn take(&mut self, world: &mut World, step: &Step, orders: &Orders) {
        let offered = match step {
            Step::Send(request, _) => with_sharers(request, orders),
            Step::SendAll => orders.requests.clone(),
            Step::Pause => {
                // The checks that the waiting writes set going are what finds a silent watch.
                let mut after = self.clone();
                let all = after.admit(world, orders, &orders.requests);
                if all.requests.is_empty() && !all.lists_again {
                    *self = after;
                }
                self.clock = self.clock.max(all.end_of_pause.unwrap_or_default());
                orders.requests.clone()
            }
            _ => return self.let_happen(world, step, orders),
        };
        let admitted = self.admit(world, orders, &offered);
        match step {
            _ if admitted.lists_again => self.let_happen(world, &Step::Fault(Fault::Crash), orders),
            Step::Send(request, _) if admitted.requests.contains(request) => {
                self.let_happen(world, step, orders)
            }
            _ => self.let_happen(world, &Step::SendAll, &orders.only(admitted.requests)),
        }
    }

    /// Starts the ledger anew, unless it has a write in flight, is awaiting a fence, or has just had a failure.
    /// That stands for a long pause, and keeps the states from multiplying with the ledger's memory of times.
    pub fn rest_if_idle(&mut self, world: &World, orders: &Orders) {
        let feedback = self.feedback();
        let is_failing =
            self.last_write_failed && !(feedback.nodes.is_empty() && feedback.objects.is_empty());
        let awaits_fence = self.has_asked_for_fence && orders.requests.iter().any(|it| is_fence(it));
        if world.flights.is_empty() && self.in_doubt.is_empty() && !is_failing && !awaits_fence {
            *self = Self { passed_fences: std::mem::take(&mut self.passed_fences), ..Self::default() };
        }
    }

    /// Offers requests to the ledger, and answers its reads and dry runs at once.
    fn admit(&mut self, world: &World, orders: &Orders, offered: &[Shared<Request>]) -> Admitted {
        let mut admitted = Admitted::default();
        self.has_asked_for_fence = offered.iter().any(|request| is_fence(request));
        for _ in 0..MOST_ROUNDS {
            let mut decision = orders.decision.clone();
            decision.writes = offered.iter().map(|request| request.write.clone()).collect();
            let dispatch = self.ledger.admit(decision, self.clock);
            admitted.requests.extend(offered.iter().filter(|it| dispatch.send.contains(&it.write)).cloned());
            admitted.lists_again |= dispatch.list_again.is_some();
            admitted.end_of_pause = dispatch.decide_again_at;
            for read in &dispatch.reads {
                self.ledger.settle_read(read, Ok(self.read(world, read)), self.clock);
            }
            for dry_run in &dispatch.dry_runs {
                let (pod, refusal) = (Default::default(), world.refusal_of_new_pods());
                self.ledger.settle_dry_run(dry_run, &pod, refusal.as_ref().map_or(Ok(&pod), Err), self.clock);
            }
            match dispatch.decide_again_at {
                _ if !dispatch.reads.is_empty() || !dispatch.dry_runs.is_empty() => {}
                Some(at) if at <= self.clock + MOMENT => self.clock = at,
                _ => break,
            }
        }
        admitted
    }

    /// Other kinds share the storage, so its revision is beyond the last change to a node or a pod.
    fn read(&self, world: &World, read: &Read) -> u64 {
        let stored_pods = self.pods_delivered + world.backlog(Watch::Pods).count() as u64;
        match read {
            Read::NodeRevision => self.stored_nodes(world) + 1,
            Read::Nodes => self.stored_nodes(world),
            Read::PodRevision => stored_pods + 1,
            Read::PodsOfNode(node) => {
                let is_listed = |event: &Event| matches!(&event.object, Object::Pod(pod) if pod.node == *node && world.truth.pods.get(&pod.name).is_some());
                let versions = (self.pods_delivered + 1..).zip(world.backlog(Watch::Pods));
                versions.filter(|(_, event)| is_listed(event)).last().map_or(0, |(version, _)| version)
            }
        }
    }

    fn stored_nodes(&self, world: &World) -> u64 {
        self.nodes_delivered + world.backlog(Watch::Nodes).count() as u64
    }

    fn let_happen(&mut self, world: &mut World, step: &Step, orders: &Orders) {
        world.take(step, orders);
        self.watch(world);
        match step {
            Step::Send(request, fate) | Step::Land(request, fate) => self.settle(world, request, *fate),
            Step::Reread(node) => {
                let of_node = self.in_doubt.extract_if(.., |(request, _)| request.write.node() == Some(node));
                for (request, code) in of_node {
                    self.ledger.settle(&request.write, Err(&WriteError::new(code, "failed")), self.clock);
                }
            }
            _ => {}
        }
        for input in self.ledger.passed_fences() {
            if let Input::Fenced { node, token } = input {
                self.passed_fences.insert(node, token);
            }
        }
        // No token comes twice, so one whose upgrade has ended would only tell equal states apart.
        let is_upgrading =
            |node: &str| world.view.nodes.get(node).is_some_and(|it| it.annotations.contains(keys::PROGRESS));
        self.passed_fences.retain(|node, _| is_upgrading(node));
    }

    fn settle(&mut self, world: &World, request: &Shared<Request>, fate: Fate) {
        let write = &request.write;
        self.last_write_failed = !(fate == Fate::Answered && world.news.contains(&News::Accepted));
        let code = match fate {
            Fate::Answered if !self.last_write_failed => {
                let stored =
                    write.node().filter(|_| request.patches_node()).and_then(|it| world.truth.nodes.get(it));
                let mut stored = stored.map(|node| Node::clone(node));
                // The zero tells it from the version that the patch named, which is of the other numbering.
                stored
                    .iter_mut()
                    .for_each(|node| node.resource_version = format!("0{}", self.stored_nodes(world)));
                self.ledger.settle(write, Ok(stored.as_ref()), self.clock);
                return;
            }
            Fate::Answered if world.refuses(write) => Some(403),
            Fate::Answered if matches!(write, Write::Evict(_)) => Some(404),
            Fate::Answered => Some(409),
            Fate::Refused | Fate::ReplyLost => None,
        };
        if request.patches_node() {
            self.in_doubt.push((request.clone(), code));
        } else {
            self.ledger.settle(write, Err(&WriteError::new(code, "failed")), self.clock);
        }
    }

    fn watch(&mut self, world: &World) {
        for news in &world.news {
            let input = match news {
                News::Event(Event { object: Object::Node(_), .. }) => {
                    self.nodes_delivered += 1;
                    let mut node = Node::default();
                    node.resource_version = self.nodes_delivered.to_string();
                    Input::Nodes(Update::Applied(node))
                }
                News::Event(Event { object: Object::Pod(_), .. }) => {
                    self.pods_delivered += 1;
                    let mut pod = Pod::default();
                    pod.resource_version = self.pods_delivered.to_string();
                    Input::Pods(Update::Applied(pod))
                }
                News::Event(event @ Event { object: Object::Driver(_), .. }) => {
                    let Ok(input) = crate::operator::input(event) else { continue };
                    input
                }
                News::Restart => {
                    *self = Self::default();
                    continue;
                }
                _ => continue,
            };
            self.ledger.observe(&input, self.clock);
        }
    }
}

fn is_fence(request: &Request) -> bool {
    matches!(request.write, Write::Fence(..))
}

/// A fence is offered to the ledger together with the decision's other fences, which share its reads.
fn with_sharers(request: &Shared<Request>, orders: &Orders) -> Vec<Shared<Request>> {
    if is_fence(request) {
        orders.requests.iter().filter(|other| is_fence(other)).cloned().collect()
    } else {
        vec![request.clone()]
    }
}
