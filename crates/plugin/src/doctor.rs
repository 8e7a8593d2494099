//! `doctor`: what installs trip over, before the install or after it.
//!
//! `survey` reads the cluster, `rehearsal` asks the operator's own decision code about it, and each other
//! file holds checks, which are pure functions of those two.

mod admission;
mod crds;
mod dry_run;
mod nodes;
mod quota;
mod rehearsal;
mod remark;
mod rivals;
mod survey;
#[cfg(test)]
mod tests;
mod visible_devices;

use jiff::Timestamp;
use kube::Client;
use serde::Serialize;

use self::rehearsal::Rehearsal;
pub use self::remark::Verdict;
use self::remark::{Checked, Remark};
use self::survey::Survey;
use crate::output::{self, Page, Tone, count};
use crate::{Error, Format, OperatorState, Report};

/// The answer of `doctor`.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Diagnosis {
    /// The namespace that the operator is in, or would be.
    pub namespace: String,
    /// There is no ClusterPolicy or GPUCluster, so an install with the chart's defaults was checked.
    pub assumes_defaults: bool,
    /// At least one for each check.
    pub findings: Vec<Finding>,
}

/// One thing that a check has found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The check, such as `podSecurity`.
    pub check: &'static str,
    /// How bad it is.
    pub verdict: Verdict,
    /// What was found.
    pub message: String,
    /// What to do about it.
    pub fix: Option<String>,
}

/// Checks the cluster. It writes nothing, and a check that needs rights which the user lacks says so.
pub async fn doctor(client: &Client, namespace: Option<&str>) -> Result<Diagnosis, Error> {
    let mut survey = Survey::take(client, namespace).await?;
    admission::try_driver_pod(client, &mut survey).await;
    Ok(diagnose(&survey, Timestamp::now()))
}

fn diagnose(survey: &Survey, now: Timestamp) -> Diagnosis {
    let rehearsal = Rehearsal::new(survey, now);
    let rehearsed = || rehearsal.as_ref().map_err(String::clone);
    let checks = [
        ("operator", operator(survey)),
        ("crds", crds::check(survey)),
        ("discovery", nodes::discovery(survey)),
        ("os", rehearsed().and_then(|it| nodes::operating_systems(survey, it))),
        ("runtime", rehearsed().and_then(nodes::runtimes)),
        ("podSecurity", admission::pod_security(survey)),
        ("admission", admission::other_policies(survey)),
        ("quota", quota::check(survey, rehearsal.as_ref().ok())),
        ("rivals", rehearsed().and_then(|it| rivals::check(survey, it))),
        ("gpuAccess", rehearsed().and_then(|it| visible_devices::check(survey, it))),
    ];
    let findings = checks.into_iter().flat_map(|(check, checked)| {
        let unchecked = |message| vec![Remark { verdict: Verdict::Unchecked, message, fix: None }];
        let remarks = checked.unwrap_or_else(unchecked).into_iter();
        remarks.map(move |Remark { verdict, message, fix }| Finding { check, verdict, message, fix })
    });
    Diagnosis {
        namespace: survey.namespace.clone(),
        assumes_defaults: survey.resources.as_ref().is_ok_and(|resources| !resources.is_configured()),
        findings: findings.collect(),
    }
}

fn operator(survey: &Survey) -> Checked {
    let (message, namespace) = (&survey.operator.message, &survey.namespace);
    Ok(vec![match survey.operator.state {
        OperatorState::Running => Remark::ok(message),
        OperatorState::Unknown => return Err(message.clone()),
        OperatorState::Nvidia => Remark::new(
            Verdict::Warning,
            message,
            "This operator stands by until that one has stopped. Follow `kubectl gpu-driver migrate`.",
        ),
        OperatorState::Absent if survey.is_installed() => Remark::new(
            Verdict::Problem,
            message,
            format!(
                "Start the operator. See `kubectl -n {namespace} describe deployment gpu-driver-operator`."
            ),
        ),
        OperatorState::Absent if survey.resources.as_ref().is_ok_and(|it| it.is_configured()) => Remark::new(
            Verdict::Warning,
            format!("{message}, so nothing acts on the cluster's resources"),
            "Install the operator, or give its namespace with -n.",
        ),
        OperatorState::Absent => Remark::ok("no operator is at work yet"),
    }])
}

impl Diagnosis {
    /// Whether any finding is a [`Verdict::Problem`].
    pub fn has_problems(&self) -> bool {
        self.count(Verdict::Problem) > 0
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.findings.iter().filter(|finding| finding.verdict == verdict).count()
    }

    fn write(&self, page: &mut Page) {
        let subject =
            if self.assumes_defaults { "an install with the chart's defaults" } else { "the install" };
        page.line(Tone::Heading, format!("Checking {subject} in namespace {}", self.namespace));
        page.gap();
        for Finding { check, verdict, message, fix } in &self.findings {
            let (tone, word) = match verdict {
                Verdict::Ok => (Tone::Good, "ok"),
                Verdict::Unchecked => (Tone::Plain, "unchecked"),
                Verdict::Warning => (Tone::Busy, "warning"),
                Verdict::Problem => (Tone::Bad, "PROBLEM"),
            };
            page.line(tone, format!("{word:9}  {check:11}  {message}"));
            fix.iter().for_each(|fix| page.line(Tone::Plain, format!("{:24}Fix: {fix}", "")));
        }
        page.gap();
        let problems = count(self.count(Verdict::Problem), "problem");
        let warnings = count(self.count(Verdict::Warning), "warning");
        let unchecked = count(self.count(Verdict::Unchecked), "check");
        page.line(Tone::Heading, format!("{problems}, {warnings}, {unchecked} not made."));
    }
}

impl Report for Diagnosis {
    fn print(&self, format: Format) -> Result<String, Error> {
        output::print(self, format, |page| self.write(page))
    }
}
