//! `explain`: one node, as the operator's own decision code sees it.

use gpu_driver_api::Remedy;
use gpu_driver_api::{Reason, UpgradeState, keys};
use gpu_driver_decide::{Feedback, Input, Link, NodeReport, Update, Write};
use gpu_driver_model::Node;
use gpu_driver_model::cordon::Holder;
use gpu_driver_upgrade::{LogEntry, Need};
use jiff::Timestamp;
use kube::Client;
use serde::Serialize;
use serde_json::json;

use crate::chain::{ESSENTIAL, GPUS};
use crate::drivers::Driver;
use crate::history::write_maintenance;
use crate::output::{self, Page, Tone, age, count, some_of};
use crate::{Error, Format, Report, Snapshot};

pub(crate) const HOW_TO_GET_A_GPU: &str = "Have them request a GPU from this operator's device plugin, or give them \
    `runtimeClassName: nvidia` and set ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED=true in `toolkit.env`, which lets any pod take any GPU.";

/// A sentence that names these pods, if there are any.
pub(crate) fn count_in_vain(pods: &[impl AsRef<str>]) -> Option<String> {
    let (number, names) = (count(pods.len(), "pod"), some_of(pods));
    (!pods.is_empty())
        .then(|| format!("NVIDIA_VISIBLE_DEVICES is ignored, and gives no GPU to {number} ({names})"))
}

/// The answer of `explain`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Explanation {
    /// The node.
    pub node: String,
    /// The driver that belongs on it.
    pub owner: Option<String>,
    /// Why that one, or why none.
    pub because: String,
    /// The driver under whose policy it is upgraded.
    pub upgraded_by: Option<String>,
    /// The DaemonSet that it is in.
    pub daemon_set: Option<String>,
    /// Its driver pod.
    pub driver_pod: Option<String>,
    /// The image of that pod.
    pub image: Option<String>,
    /// Where that pod got its modules from and why, if the build cache is asked for.
    pub modules: Option<String>,
    /// Its upgrade state.
    pub state: Option<UpgradeState>,
    /// What its driver lacks: `restart`, `reinstall` or `move`.
    pub needs: Option<&'static str>,
    /// Which of its GPUs is sick, why, and the remedy.
    pub unhealthy: Option<String>,
    /// That remedy.
    pub remedy: Option<Remedy>,
    /// The maintenance that is queued or under way.
    pub maintenance: Vec<String>,
    /// Its latest maintenance, the last first.
    pub maintenance_log: Vec<LogEntry>,
    /// Whose its cordon is: `operator`, `driver-manager` or `administrator`.
    pub cordoned_by: Option<&'static str>,
    /// Whether it goes first in the present rollout.
    pub canary: bool,
    /// What it waits for.
    pub waits_for: Option<Wait>,
    /// Since when it has been in its state.
    pub since: Option<Timestamp>,
    /// When the next window opens, while none is open.
    pub next_window: Option<Timestamp>,
    /// What is wrong with its driver as a whole.
    pub driver_problem: Option<Wait>,
    /// Its driver, its components and its GPUs, in the order of starting. Empty if it has no component.
    pub chain: Vec<ChainLink>,
    /// The first link that GPU pods need and that does not work.
    pub breaks_at: Option<String>,
    /// The pods, as `namespace/name`, that count on `NVIDIA_VISIBLE_DEVICES` while the toolkit ignores it.
    pub pods_in_vain: Vec<String>,
    /// What the answer could not take into account.
    pub notes: Vec<String>,
    #[serde(skip)]
    now: Timestamp,
}

/// One step from a node's driver to its allocatable GPUs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ChainLink {
    /// `driver`, a component's name or `gpus`.
    pub name: String,
    /// Whether it works, or is left to someone else.
    pub ready: bool,
    /// Whether its pod has earlier settings than the spec's.
    pub outdated: bool,
    /// What runs it, or what is wrong.
    pub detail: String,
}

/// Something that holds a node or a driver up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Wait {
    /// The kind of cause.
    pub reason: Reason,
    /// What that means.
    pub meaning: &'static str,
    /// The particulars, if there are any.
    pub detail: String,
    /// What an administrator can do.
    pub advice: &'static str,
}

impl Wait {
    pub(crate) fn new(reason: Reason, detail: &str) -> Self {
        let detail = if detail == reason.meaning() { "" } else { detail };
        Self { reason, meaning: reason.meaning(), detail: detail.into(), advice: reason.advice() }
    }

    /// What keeps a whole driver from what its spec asks for.
    pub(crate) fn of_driver(driver: &Driver) -> Option<Self> {
        let failure = || {
            let progress = driver.condition("Progressing")?;
            let reason = Reason::parse(&progress.reason)?;
            matches!(reason, Reason::Halted | Reason::RolledBack)
                .then_some((reason, progress.message.as_str()))
        };
        driver.fault().or_else(failure).map(|(reason, detail)| Self::new(reason, detail))
    }
}

/// Explains one node. Without `namespace`, the operator's is looked up.
pub async fn explain(client: &Client, namespace: Option<&str>, node: &str) -> Result<Explanation, Error> {
    Snapshot::load(client, namespace).await?.explain(node, Timestamp::now())
}

impl Snapshot {
    /// That a node's fence has passed is known only to the running operator. Without this, every node that
    /// is being emptied would seem to wait for its fence, and not for its pods.
    fn pass_fences(&mut self, now: Timestamp) {
        for write in self.cluster.decide(now, &Feedback::default()).writes {
            if matches!(write, Write::Fence(..)) {
                self.cluster.write(write);
            }
        }
    }

    /// Explains one node.
    pub fn explain(mut self, name: &str, now: Timestamp) -> Result<Explanation, Error> {
        if self.site_guessed {
            // With guessed operator settings the DaemonSets render a little differently, and nodes would seem
            // to wait for that update. So make it first, in this copy.
            for write in self.cluster.decide(now, &Feedback::default()).writes {
                if matches!(write, Write::PutDaemonSet(_)) {
                    self.cluster.write(write);
                }
            }
        }
        self.stand_in_for_secrets();
        let state = self.objects().nodes.get(name).and_then(|node| node.labels.get(keys::UPGRADE_STATE));
        // Each pass decides for the whole cluster, and only a node that has a slot has a fence.
        if state
            .and_then(UpgradeState::parse)
            .is_some_and(|it| it.in_progress() || it == UpgradeState::Failed)
        {
            self.pass_fences(now);
        }
        let report = self.cluster.explain(now).into_iter().find(|report| report.name == name);
        let (report, node) =
            report.zip(self.objects().nodes.get(name)).ok_or_else(|| Error::no_node(name))?;
        let driver = report.maintained_by.as_ref().or(report.owner.as_ref()).and_then(|id| self.driver(id));
        let rollout = driver.as_ref().and_then(Driver::rollout).cloned().unwrap_or_default();

        let mut notes = self.notes.clone();
        let lacks_secrets =
            self.hides("secrets") && driver.as_ref().is_some_and(|driver| !driver.secrets.is_empty());
        if lacks_secrets {
            notes.push(
                "its driver reads a Secret and you may not list Secrets, so the wait is the one in status"
                    .into(),
            );
        }
        if let Some(driver) = driver.as_ref().filter(|driver| !driver.is_observed()) {
            notes.push(format!(
                "the operator has not seen the latest change of {}; check that it runs",
                driver.id
            ));
        }
        let mut chain: Vec<_> = report.chain.iter().map(|link| self.chain_link(name, link)).collect();
        if self.hides("resourceslices") && chain.iter().any(|link| link.name == "draDriver") {
            chain.retain(|link| link.name != GPUS);
            notes.push("you may not list ResourceSlices, so the node's GPUs are not shown".into());
        }
        let broken = chain.iter().find(|link| !link.ready && ESSENTIAL.contains(&link.name.as_str()));
        Ok(Explanation {
            breaks_at: broken.map(|link| link.name.clone()),
            chain,
            waits_for: wait(&report, driver.as_ref(), lacks_secrets),
            owner: report.owner.map(|id| id.to_string()),
            because: report.because,
            upgraded_by: report.upgraded_by.map(|id| id.to_string()),
            daemon_set: report.daemon_set,
            image: report.driver_pod.as_ref().map(|(_, image)| image.clone()),
            driver_pod: report.driver_pod.map(|(name, _)| name),
            modules: report.modules,
            state: report.state,
            needs: match report.need {
                Need::None => None,
                Need::Restart | Need::Refresh => Some("restart"),
                Need::Move => Some("move"),
                _ => Some("reinstall"),
            },
            unhealthy: node.sickness.as_ref().filter(|it| it.is_certain).map(|it| it.message.clone()),
            remedy: node
                .sickness
                .as_ref()
                .filter(|it| it.is_certain)
                .and_then(|it| Remedy::parse(&it.reason)),
            maintenance: report.tasks.iter().map(ToString::to_string).collect(),
            maintenance_log: LogEntry::all(node),
            cordoned_by: cordoned_by(node),
            canary: rollout.canaries.is_some_and(|canaries| canaries.contains(&report.name)),
            since: report.since,
            next_window: rollout.next_window.map(|time| time.0),
            driver_problem: driver.as_ref().and_then(Wait::of_driver),
            node: report.name,
            pods_in_vain: report.pods_in_vain,
            notes,
            now,
        })
    }

    /// Only the running operator knows that a write or a pod has been refused.
    fn chain_link(&self, node: &str, link: &Link) -> ChainLink {
        let refusals = [Reason::WriteFailed, Reason::PodRefused].map(Reason::as_str);
        let refusal = self.stacks().flat_map(|(_, status)| &status.blockers).find(|blocker| {
            (blocker.node.as_str(), blocker.component.as_ref()) == (node, Some(&link.name))
                && refusals.contains(&blocker.reason.as_str())
        });
        ChainLink {
            name: link.name.clone(),
            ready: link.is_ready,
            outdated: link.is_outdated,
            detail: refusal.filter(|_| !link.is_ready).map_or(&link.detail, |it| &it.message).clone(),
        }
    }

    /// Adds stand-ins for the Secrets that the user may not list, so that drivers do not seem to lack them.
    fn stand_in_for_secrets(&mut self) {
        let names = self.drivers().flat_map(|driver| driver.secrets).filter(|_| self.hides("secrets"));
        let data = json!({"gridd.conf": "", "client_configuration_token.tok": ""});
        let stand_in = |name| serde_json::from_value(json!({"metadata": {"name": name}, "data": data})).ok();
        for secret in names.filter_map(stand_in).collect::<Vec<_>>() {
            self.apply(Input::Secrets(Update::Applied(secret)));
        }
    }
}

/// What the node waits for. The answer worked out here is used, except where the operator's own report knows
/// better: for writes that fail, and whenever the driver uses Secrets that the user may not read.
fn wait(report: &NodeReport, driver: Option<&Driver>, lacks_secrets: bool) -> Option<Wait> {
    let mut blockers = driver.iter().flat_map(|driver| &driver.status).flat_map(|status| &status.blockers);
    let reported = blockers
        .find(|blocker| blocker.node == report.name && blocker.component.is_none())
        .and_then(|blocker| Some(Wait::new(Reason::parse(&blocker.reason)?, &blocker.message)));
    let decided = report.wait.as_ref().map(|(reason, detail)| Wait::new(*reason, detail));
    let trusted =
        |wait: &Wait| lacks_secrets || matches!(wait.reason, Reason::WriteFailed | Reason::ReconcileFailed);
    reported.filter(trusted).or(decided)
}

fn cordoned_by(node: &Node) -> Option<&'static str> {
    node.unschedulable.then(|| match node.annotations.get(keys::OPERATOR_CORDON) {
        _ if Holder::Operator.may_uncordon(node) => "operator",
        None if Holder::Manager.may_uncordon(node) => "driver-manager",
        _ => "administrator",
    })
}

impl Report for Explanation {
    fn print(&self, format: Format) -> Result<String, Error> {
        output::print(self, format, |page| self.write(page))
    }
}

impl Explanation {
    fn write(&self, page: &mut Page) {
        let mut field = |tone, label: &str, text: Option<String>| {
            text.into_iter().for_each(|text| page.line(tone, format!("{label:13}{text}")));
        };
        field(
            Tone::Heading,
            "Node:",
            Some(format!("{}{}", self.node, if self.canary { " (canary)" } else { "" })),
        );
        let owner = self.owner.as_deref().unwrap_or("none");
        field(Tone::Plain, "Owner:", Some(format!("{owner}, because {}", self.because)));
        field(Tone::Plain, "Leaving:", self.upgraded_by.clone().filter(|_| self.upgraded_by != self.owner));
        field(Tone::Plain, "DaemonSet:", self.daemon_set.clone());
        field(Tone::Plain, "Driver pod:", Some(self.driver_pod.clone().unwrap_or("none".into())));
        field(Tone::Plain, "Image:", self.image.clone());
        field(Tone::Plain, "Modules:", self.modules.clone());
        let since = self.since.map(|since| format!(", for {}", age(since, self.now))).unwrap_or_default();
        field(
            Tone::Plain,
            "State:",
            Some(format!("{}{since}", self.state.map_or("none", UpgradeState::as_str))),
        );
        field(Tone::Plain, "Needs:", self.needs.map(|need| format!("a {need}")));
        field(Tone::Plain, "Maintenance:", Some(self.maintenance.join(", ")).filter(|it| !it.is_empty()));
        field(Tone::Plain, "Cordoned by:", self.cordoned_by.map(Into::into));
        field(Tone::Bad, "Sick GPU:", self.unhealthy.clone());
        if self.unhealthy.is_some() && self.waits_for.is_none() {
            let advice = match self.remedy {
                Some(Remedy::Inspect) => "Have the hardware inspected. No repair helps.".into(),
                _ => format!("Run `kubectl gpu-driver repair {}`, or set `upgradePolicy.repair`.", self.node),
            };
            field(Tone::Plain, "What to do:", Some(advice));
        }

        let own_tone = if self.state == Some(UpgradeState::Failed) { Tone::Bad } else { Tone::Busy };
        let problem =
            self.driver_problem.as_ref().filter(|problem| Some(*problem) != self.waits_for.as_ref());
        if self.waits_for.is_none() && self.unhealthy.is_none() && self.chain.iter().all(|link| link.ready) {
            field(Tone::Good, "Waits for:", Some("nothing".into()));
        }
        for (tone, label, wait) in
            [(own_tone, "Waits for:", self.waits_for.as_ref()), (Tone::Bad, "Its driver:", problem)]
        {
            let Some(wait) = wait else { continue };
            field(tone, label, Some(format!("{}. {}", wait.reason, wait.meaning)));
            field(Tone::Plain, "", Some(wait.detail.clone()).filter(|detail| !detail.is_empty()));
            field(Tone::Plain, "What to do:", Some(wait.advice.into()));
        }
        field(Tone::Plain, "Next window:", self.next_window.map(|opening| opening.to_string()));
        let broken = self.chain.iter().find(|link| Some(&link.name) == self.breaks_at.as_ref());
        field(Tone::Bad, "Breaks at:", broken.map(|link| format!("{}: {}", link.name, link.detail)));
        if let Some(sentence) = count_in_vain(&self.pods_in_vain) {
            field(Tone::Busy, "Without GPU:", Some(sentence));
            field(Tone::Plain, "What to do:", Some(HOW_TO_GET_A_GPU.into()));
        }
        self.notes.iter().for_each(|note| field(Tone::Plain, "Note:", Some(note.clone())));

        let rows = self.chain.iter().map(|link| {
            let (tone, state) = match (link.ready, link.outdated) {
                (false, _) if Some(link) == broken => (Tone::Bad, "not ready"),
                (false, _) => (Tone::Busy, "not ready"),
                (true, true) => (Tone::Busy, "outdated"),
                (true, false) => (Tone::Plain, "ready"),
            };
            (tone, [link.name.clone(), state.into(), link.detail.clone()])
        });
        if !self.chain.is_empty() {
            page.gap();
            page.table(["CHAIN", "STATE", "DETAIL"], rows.collect());
        }
        write_maintenance(page, self.maintenance_log.iter().map(|entry| (&*self.node, entry)));
    }
}
