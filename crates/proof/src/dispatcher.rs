//! The shipped [`Ledger`], between a world's operator and its API server.

use std::collections::BTreeMap;

use gpu_driver_api::keys;
use gpu_driver_decide::{Feedback, Input, Ledger, Uptime, Write, WriteError};

use crate::store::{Event, Object};
use crate::world::News;
use crate::{Fate, Orders, Request, Shared, Step, World};

/// Lets a world send only what the ledger admits, and tells the ledger what became of it.
#[derive(Clone, Default, PartialEq, Hash)]
pub struct Dispatcher {
    ledger: Ledger,
    /// Apart from the world's clock, so that a short pause changes no timestamp on a node.
    clock: Uptime,
    /// By node, the token of the last fence that the ledger has reported as passed.
    pub(crate) passed_fences: BTreeMap<String, String>,
    /// Failed node patches, with their HTTP status. Each is settled once its node has been read again.
    in_doubt: Vec<(Shared<Request>, Option<u16>)>,
}

impl Dispatcher {
    pub(crate) fn feedback(&self) -> Feedback {
        self.ledger.feedback(self.clock)
    }

    /// The world's steps, less the writes that the ledger holds back.
    pub fn steps(&self, world: &World, orders: &Orders) -> Vec<Step> {
        let mut steps = world.steps(orders);
        steps.retain(|step| match step {
            Step::Send(request, _) => self.clone().admit(&with_sharers(request, orders)).contains(request),
            _ => true,
        });
        steps
    }

    /// Whether [`Step::Pause`] would let the ledger go on.
    pub fn is_pausing(&self, orders: &Orders) -> bool {
        self.end_of_pause(orders).is_some()
    }

    /// Whether some node has passed its fence on the strength of another node's.
    pub fn has_shared_a_fence(&self, world: &World) -> bool {
        self.passed_fences.iter().any(|(node, token)| {
            let mut pods = world.truth.drivers_on(node).filter(|pod| !pod.terminating);
            pods.any(|pod| pod.ready && pod.driver.as_ref().is_some_and(|it| it.fence != *token))
                && world.truth.jobs_on(node).next().is_some()
        })
    }

    /// Takes a step in `world`. `orders` must be the operator's decision for that.
    pub fn take(&mut self, world: &mut World, step: &Step, orders: &Orders) {
        match step {
            Step::Send(request, fate) => {
                let mut others = self.admit(&with_sharers(request, orders));
                others.retain(|other| other != request);
                world.take(&Step::SendAll, &orders.only(others));
                self.land(world, request, *fate, Step::Send, orders);
            }
            Step::SendAll => world.take(step, &orders.only(self.admit(&orders.requests))),
            Step::Land(request, fate) => self.land(world, request, *fate, Step::Land, orders),
            Step::Reread(node) => {
                world.take(step, orders);
                let of_node = self.in_doubt.extract_if(.., |(request, _)| request.write.node() == Some(node));
                for (request, code) in of_node {
                    self.ledger.settle(&request.write, Some(&WriteError::new(code, "failed")), self.clock);
                }
            }
            Step::Pause => {
                world.take(step, orders);
                self.clock = self.end_of_pause(orders).unwrap_or(self.clock);
                self.admit(&[]);
            }
            _ => world.take(step, orders),
        }
        self.watch(world);
    }

    /// A ledger with nothing in flight, failing or being fenced only remembers when it last wrote. Starting
    /// anew stands for a pause in which that runs out, and keeps the states from multiplying with the clock.
    pub fn rest_if_idle(&mut self, world: &World, orders: &Orders) {
        let feedback = self.feedback();
        let is_fencing = orders.requests.iter().any(|request| matches!(request.write, Write::Fence(..)));
        let is_failing =
            !(feedback.nodes.is_empty() && feedback.objects.is_empty() && self.in_doubt.is_empty());
        if world.flights.is_empty() && !is_fencing && !is_failing {
            *self = Self { passed_fences: std::mem::take(&mut self.passed_fences), ..Self::default() };
        }
    }

    fn admit(&mut self, requests: &[Shared<Request>]) -> Vec<Shared<Request>> {
        let writes = requests.iter().map(|request| request.write.clone()).collect();
        let admitted = self.ledger.admit(writes, self.clock).send;
        requests.iter().filter(|request| admitted.contains(&request.write)).cloned().collect()
    }

    fn end_of_pause(&self, orders: &Orders) -> Option<Uptime> {
        let writes = orders.requests.iter().map(|request| request.write.clone()).collect();
        self.ledger.clone().admit(writes, self.clock).decide_again_at
    }

    fn land(
        &mut self,
        world: &mut World,
        request: &Shared<Request>,
        fate: Fate,
        step: fn(Shared<Request>, Fate) -> Step,
        orders: &Orders,
    ) {
        // A shared fence is sound only because its patch names the pod's version.
        let conflicts = matches!(&request.write, Write::Fence(pod, _)
            if world.truth.pods.get(&pod.name).is_none_or(|it| it.resource_version != pod.resource_version));
        world.take(&step(request.clone(), if conflicts { Fate::Refused } else { fate }), orders);

        let error = match fate {
            Fate::Answered if world.news.contains(&News::Accepted) => None,
            Fate::Answered if matches!(request.write, Write::Evict(_)) => Some(Some(404)),
            Fate::Answered => Some(Some(409)),
            Fate::Refused | Fate::ReplyLost => Some(None),
        };
        match error {
            Some(code) if request.patches_node() => self.in_doubt.push((request.clone(), code)),
            _ => {
                let error = error.map(|code| WriteError::new(code, "failed"));
                self.ledger.settle(&request.write, error.as_ref(), self.clock);
            }
        }
    }

    fn watch(&mut self, world: &World) {
        for news in &world.news {
            match news {
                News::Event(Event { object: Object::Pod(pod), exists: true }) => self.ledger.pod_seen(pod),
                News::Restart => *self = Self::default(),
                _ => {}
            }
        }
        for input in self.ledger.take_passed_fences(self.clock) {
            if let Input::Fenced { node, token } = input {
                self.passed_fences.insert(node, token);
            }
        }
        // No token comes twice, so one whose upgrade has ended would only tell equal states apart.
        let is_upgrading =
            |node: &str| world.view.nodes.get(node).is_some_and(|it| it.annotations.contains(keys::PROGRESS));
        self.passed_fences.retain(|node, _| is_upgrading(node));
    }
}

/// A fence is offered to the ledger together with the decision's other fences, which it may stand for.
fn with_sharers(request: &Shared<Request>, orders: &Orders) -> Vec<Shared<Request>> {
    let is_fence = |request: &Request| matches!(request.write, Write::Fence(..));
    let sharers =
        orders.requests.iter().filter(|other| *other != request && is_fence(request) && is_fence(other));
    std::iter::once(request).chain(sharers).cloned().collect()
}
