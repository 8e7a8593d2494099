//! What runs on the nodes that are queued or upgrading, as far as `order: ByJob` must know.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroU64;

use gpu_driver_api::{Order, Reason};
use gpu_driver_model::{Job, Pod};

use crate::context::Context;
use crate::fleet::{Member, MemberIndex};
use crate::verdict::Verdict;

/// Empty under any other order.
#[derive(Default)]
pub(crate) struct Jobs<'a> {
    /// Each job with those of its nodes that are queued or have a slot. The order is the same in every plan.
    all: Vec<(Job<'a>, Vec<MemberIndex>)>,
    positions: HashMap<Job<'a>, usize>,
    /// By member: whether its upgrade would cost any pod its work.
    busy: Vec<bool>,
    has_replicas: bool,
}

/// The pods that would lose their work if the node were upgraded now.
fn pods_at_stake<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> impl Iterator<Item = &'a Pod> {
    let is_emptied = cx.must_be_emptied(member);
    let is_at_stake =
        move |pod: &&Pod| cx.policy.holds_gpu(pod, cx.claims) && !pod.terminating && !pod.is_placeholder();
    member.pods.iter().filter(move |pod| is_emptied && is_at_stake(pod))
}

impl<'a> Jobs<'a> {
    pub(crate) fn new(cx: Context<'a, 'a>, queue: &[MemberIndex]) -> Self {
        let mut jobs = Self::default();
        if cx.policy.order != Order::ByJob {
            return jobs;
        }
        jobs.busy = vec![false; cx.fleet.members.len()];
        let with_slot = cx.fleet.indexes().filter(|index| cx.fleet.member(*index).has_slot());
        for index in with_slot.chain(queue.iter().copied()) {
            for pod in pods_at_stake(cx, cx.fleet.member(index)) {
                jobs.busy[usize::from(index)] = true;
                jobs.has_replicas |= pod.replica_of().is_some();
                if let Some(job) = pod.job(&cx.policy.job_labels) {
                    jobs.add(job, index);
                }
            }
        }
        jobs
    }

    fn add(&mut self, job: Job<'a>, node: MemberIndex) {
        let position = *self.positions.entry(job).or_insert(self.all.len());
        match self.all.get_mut(position) {
            Some((_, nodes)) if nodes.last() == Some(&node) => {}
            Some((_, nodes)) => nodes.push(node),
            None => self.all.push((job, vec![node])),
        }
    }

    pub(super) fn on_several_nodes(&self) -> impl Iterator<Item = &(Job<'a>, Vec<MemberIndex>)> {
        self.all.iter().filter(|(_, nodes)| nodes.len() > 1)
    }

    pub(crate) fn is_busy(&self, node: MemberIndex) -> bool {
        self.busy.get(usize::from(node)) == Some(&true)
    }

    /// The nodes that must evict nothing yet, because another node of one of their jobs is about to be cordoned.
    /// The job would restart on that node, and be evicted again.
    ///
    /// A node that cannot start is not waited for, so this wait always ends.
    pub(crate) fn awaiting_cordons(
        &self,
        cx: Context,
        is_starting: impl Fn(MemberIndex) -> bool,
    ) -> impl Iterator<Item = (MemberIndex, Verdict<'static>)> {
        let is_coming = move |index: &&MemberIndex| {
            let member = cx.fleet.member(**index);
            is_starting(**index) || (member.admitting && !member.standing.is_admitted())
        };
        let incomplete = self.on_several_nodes().filter_map(move |(job, nodes)| {
            Some((job, nodes, &cx.fleet.member(*nodes.iter().find(&is_coming)?).node.name))
        });
        incomplete.flat_map(move |(job, nodes, coming)| {
            let cordoned = nodes.iter().filter(move |index| cx.fleet.member(**index).standing.is_admitted());
            cordoned.map(move |index| {
                let detail = format!("node {coming} of {job} has yet to be cordoned");
                (*index, Verdict::wait_with(Reason::WaitingForGroup, detail))
            })
        })
    }
}

/// Counts the replicas of each Deployment, or the like, that are down or whose nodes are ahead in the queue.
pub(super) struct Replicas(HashMap<NonZeroU64, usize>);

impl Replicas {
    /// `None` if no queued or upgrading node has a replica.
    pub(super) fn new(cx: Context, jobs: &Jobs) -> Option<Self> {
        jobs.has_replicas.then(|| {
            let mut down = HashMap::new();
            for member in cx.fleet.members {
                let pods = cx.device_pods(member).filter(|pod| member.has_slot() || !pod.ready);
                pods.filter_map(Pod::replica_of).for_each(|set| *down.entry(set).or_default() += 1);
            }
            Self(down)
        })
    }

    /// Counts the replicas on nodes that go together. Returns the most that any of them has before it.
    pub(super) fn take_turn(&mut self, cx: Context, nodes: &[MemberIndex]) -> usize {
        let pods = nodes.iter().flat_map(|index| pods_at_stake(cx, cx.fleet.member(*index)));
        let sets: HashSet<_> = pods.filter_map(Pod::replica_of).collect();
        let count = |set| {
            let before = self.0.entry(set).or_default();
            std::mem::replace(before, *before + 1)
        };
        sets.into_iter().map(count).max().unwrap_or(0)
    }
}
