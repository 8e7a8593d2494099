//! `validation.tests`: running each in turn on the cordoned node.
//!
//! A test is recorded on the node before its pod is created, and its result before that pod is deleted. So a
//! crash loses no result, and a test that has passed on a driver pod never runs on it again.

use gpu_driver_api::{Reason, UpgradeState};
use gpu_driver_model::{Phase, Pod};

use super::state::NodeUpgrade;
use crate::checks::{Test, short_hash};
use crate::next::{Next, name_pods};
use crate::outcome::{Action, TestPod};
use crate::progress::{TestRecord, TestRun, deadline};

impl<'c, 'a> NodeUpgrade<'c, 'a> {
    fn test_pods(&self) -> impl Iterator<Item = &'a Pod> {
        self.member.test_pods.iter().filter(|pod| pod.labels.contains(&self.cx.keys().test))
    }

    /// What has been tested on the driver pod that the node has now.
    fn test_record(&self) -> Option<&TestRecord> {
        let driver = self.driver_uid()?;
        self.progress.tests.as_deref().filter(|record| record.driver == driver)
    }

    /// Empty for the driver of a host.
    fn driver_uid(&self) -> Option<&'a str> {
        self.member.live_pod().map(|pod| &*pod.uid).or(self.member.is_driverless().then_some(""))
    }

    /// The first test that has yet to pass. None runs beside jobs that the upgrade was to spare.
    pub(super) fn next_test(&self) -> Option<&'c Test> {
        let passed = self.test_record().map_or(&[][..], |record| &record.passed);
        let test = self.cx.policy.checks.tests.iter().find(|test| !passed.contains(&test.id))?;
        // After an abort or a revert, a node may still have the driver and the jobs that it started with.
        let may_have_jobs = self.progress.keeps_jobs || self.progress.replace.is_none();
        let has_spared_jobs = may_have_jobs && !self.cx.is_idle(self.member);
        (!has_spared_jobs && !self.cx.hosts_machines(self.member)).then_some(test)
    }

    /// The next step of a test that has been started, if one has.
    pub(super) fn follow_test(&mut self) -> Option<Next<'a>> {
        let run = self.test_record()?.latest.clone()?;
        let is_in_force = self.state == UpgradeState::ValidationRequired || run.failure.is_some();
        let Some(test) = self.next_test().filter(|test| test.id == run.id && is_in_force) else {
            return Some(self.end_test(None));
        };
        if let Some(failure) = run.failure {
            return Some(self.fail(Reason::TestFailed, failure));
        }
        let pod = self.test_pods().find(|pod| pod.name == run.pod);
        let words = pod.and_then(|pod| pod.driver.as_ref()).map_or("", |details| &details.trouble);
        let words = if words.is_empty() { String::new() } else { format!(": {words}") };
        let name = format!("test {} (pod {})", test.name, run.pod);
        // A pod that admission refuses says nothing of the driver, so the time counts from its creation.
        let began = pod
            .map(|pod| pod.created.map_or(self.progress.since, |it| it.timestamp().max(self.progress.since)));
        let due = began.and_then(|began| deadline(began, test.timeout));
        // A pod that someone deletes fails too, which says nothing of the driver. It is made again.
        let failure = match pod.filter(|pod| pod.phase == Phase::Finished && !pod.terminating) {
            Some(pod) if !pod.failed => return Some(self.end_test(Some(test))),
            Some(_) => format!("{name} has failed{words}"),
            None if due.is_some_and(|due| due <= self.cx.now) => {
                let stage = if pod.is_some_and(|pod| pod.phase != Phase::Pending) { "end" } else { "start" };
                format!(
                    "{name} did not {stage} within {} s{words}",
                    test.timeout.unwrap_or_default().as_secs()
                )
            }
            None => {
                let mut next = Next::wait_with(Reason::Testing, format!("running {name}{words}"));
                next.deadline = due;
                next.action = pod.is_none().then(|| Action::Test(Box::new(TestPod::new(run.pod, test))));
                return Some(next);
            }
        };
        self.progress.tests.as_mut()?.latest.as_mut()?.failure = Some(failure.clone());
        Some(self.fail(Reason::TestFailed, failure))
    }

    /// Records that the latest test has `passed`, or else that it is no longer asked for.
    fn end_test(&mut self, passed: Option<&Test>) -> Next<'a> {
        if let Some(record) = &mut self.progress.tests {
            record.latest = None;
            record.passed.extend(passed.map(|test| test.id.clone()));
        }
        self.validate_afresh(Next::wait_with(Reason::Testing, "a test has ended"))
    }

    /// Starts the next test, if there is one.
    pub(super) fn start_test(&mut self) -> Option<Next<'a>> {
        let test = self.next_test()?;
        let jobs: Vec<_> = self.cx.device_pods(self.member).collect();
        if !jobs.is_empty() {
            let detail = format!("test {} needs the GPUs of {}", test.name, name_pods(&jobs));
            return Some(
                self.await_validation(Reason::ValidationFailed, Next::wait_with(Reason::Validating, detail)),
            );
        }
        let node = self.member.node;
        // No two runs share a name, so the pod of an earlier one is never taken for this one's.
        let run = short_hash(&format!("{} {} {}", node.name, node.uid, node.resource_version));
        let pod = format!("gpu-driver-test-{}-{run}", test.name);
        self.progress.tests = Some(Box::new(TestRecord {
            driver: self.driver_uid()?.into(),
            passed: self.test_record().map(|record| record.passed.clone()).unwrap_or_default(),
            latest: Some(TestRun { id: test.id.clone(), pod, failure: None }),
        }));
        Some(self.validate_afresh(Next::wait_with(Reason::Testing, format!("starting test {}", test.name))))
    }

    /// Each test has its own deadline, and the time that it takes does not count against `validation.timeoutSeconds`.
    fn validate_afresh(&mut self, next: Next<'a>) -> Next<'a> {
        self.progress.since = self.cx.now;
        self.enter(UpgradeState::ValidationRequired, next)
    }

    /// The wait for a test pod that the caller is deleting. It may still hold the GPUs.
    pub(super) fn leftover_test_pod(&self, reason: Reason) -> Option<Next<'a>> {
        let pod = self.test_pods().next()?;
        Some(Next::wait_with(reason, format!("removing test pod {}", pod.name)))
    }

    /// A test that a changed spec has cut short must have ended before the driver goes from under it.
    pub(super) fn await_end_of_test(&mut self) -> Option<Next<'a>> {
        let of_task = |pod: &Pod| self.progress.tasks.iter().any(|it| it.pod == pod.name);
        let next = self.leftover_test_pod(Reason::Evicting).filter(|_| !self.test_pods().all(of_task))?;
        let policy = self.cx.policy;
        // The node may have been in its state for as long as the test has run.
        let longest = policy.checks.tests.iter().filter_map(|test| test.timeout).max().unwrap_or_default();
        let timeout = policy.eviction_timeout.map(|timeout| timeout.saturating_add(longest));
        Some(self.fail_after(timeout, self.progress.failure.unwrap_or(Reason::EvictionTimedOut), next))
    }
}
