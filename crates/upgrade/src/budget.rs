//! How many more nodes may be taken out of service.

use std::collections::HashMap;

use gpu_driver_api::Reason;

use crate::{Member, Policy};

#[derive(Default)]
struct Domain {
    nodes: usize,
    unavailable: usize,
}

pub(crate) struct Budget<'p, 'a> {
    policy: &'p Policy,
    limit: usize,
    /// Admitted, and not failed.
    active: usize,
    failed: usize,
    unavailable: usize,
    domains: HashMap<Option<&'a str>, Domain>,
}

impl<'p, 'a> Budget<'p, 'a> {
    pub(crate) fn new(members: &[Member<'a>], policy: &'p Policy) -> Self {
        let mut budget =
            Self { policy, limit: 0, active: 0, failed: 0, unavailable: 0, domains: HashMap::new() };
        let mut total = 0;
        for member in members.iter().filter(|member| !member.standing.unknown_state) {
            total += 1;
            let failed = member.standing.is_failed() && !member.admitting;
            budget.failed += usize::from(failed);
            budget.active += usize::from(!failed && (member.admitting || member.standing.is_admitted()));
            budget.unavailable += usize::from(member.is_unavailable());
            if let Some(domain) = budget.domain(member) {
                domain.nodes += 1;
                domain.unavailable += usize::from(member.is_unavailable());
            }
        }
        budget.limit = policy.max_unavailable.of(total);
        budget
    }

    fn domain(&mut self, member: &Member<'a>) -> Option<&mut Domain> {
        let (key, _) = self.policy.topology.as_ref()?;
        Some(self.domains.entry(member.node.labels.get(key)).or_default())
    }

    pub(crate) fn active(&self) -> usize {
        self.active
    }

    /// The most nodes that can ever be upgrading at once.
    pub(crate) fn width(&self) -> usize {
        self.policy.max_parallel.unwrap_or(usize::MAX).min(self.limit)
    }

    fn parallel_slots(&self) -> usize {
        let held = self.active + if self.policy.max_failed.is_some() { 0 } else { self.failed };
        self.policy.max_parallel.unwrap_or(usize::MAX).saturating_sub(held)
    }

    /// How many more schedulable nodes could start.
    pub(crate) fn slots(&self) -> usize {
        self.parallel_slots().min(self.limit.saturating_sub(self.unavailable))
    }

    /// Takes a slot for a queued node. One that is already cordoned makes nothing less available, but
    /// counts as an upgrade like any other.
    pub(crate) fn admit(&mut self, member: &Member<'a>) -> Result<(), Reason> {
        let cost = usize::from(!member.is_unavailable());
        if self.parallel_slots() == 0 {
            return Err(Reason::WaitingForSlot);
        }
        if self.active + self.failed >= self.limit || (cost > 0 && self.unavailable >= self.limit) {
            return Err(Reason::TooManyUnavailable);
        }
        let share = self.policy.topology.as_ref().map(|(_, share)| *share);
        if let Some((domain, share)) = self.domain(member).zip(share) {
            let limit = share.of(domain.nodes);
            if limit == 0 || (cost > 0 && domain.unavailable >= limit) {
                return Err(Reason::TopologyBudget);
            }
            domain.unavailable += cost;
        }
        self.active += 1;
        self.unavailable += cost;
        Ok(())
    }

    /// Takes a failed node back in. It needs a slot only if it gave its own up.
    pub(crate) fn resume(&mut self) -> bool {
        let allowed = self.policy.max_failed.is_none() || self.parallel_slots() > 0;
        if allowed {
            self.active += 1;
            self.failed = self.failed.saturating_sub(1);
        }
        allowed
    }
}
