//! When our programs started and ended in the guest's containers, as its kernel saw it.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde_json::Value;

use super::guest::Guest;
use super::node::container_status;

const TRACING: &str = "/sys/kernel/tracing";
/// With their filters. The first two tell which container a process is in: runc moves itself there and then forks.
/// The launcher runs under the name of its loader.
const EVENTS: [(&str, &str); 5] = [
    ("cgroup/cgroup_attach_task", "pid > 0"),
    ("sched/sched_process_fork", r#"parent_comm ~ "runc:*" || parent_comm == "ld.so""#),
    ("sched/sched_process_exec", r#"filename ~ "*nvidia*""#),
    ("signal/signal_generate", "sig == 15"),
    ("syscalls/sys_enter_exit_group", r#"comm ~ "nvidia*" || comm == "ld.so""#),
];

pub(super) struct Process {
    pub(super) pid: String,
    pub(super) program: String,
    container_id: String,
    pub(super) started: Timestamp,
    /// When it became another program.
    pub(super) replaced: Option<Timestamp>,
    /// When it was first sent SIGTERM.
    pub(super) terminated: Option<Timestamp>,
    /// When it called `exit`, and whether with success.
    pub(super) exit: Option<(Timestamp, bool)>,
}

/// In the order in which they started.
pub(super) struct Trace(Vec<Process>);

impl Trace {
    /// Forgets what came before.
    pub(super) async fn start(guest: &Guest) -> Result<()> {
        // Nothing tells the guest of leap seconds, so this is also the clock of its files.
        guest.shell(&format!("cd {TRACING} && echo tai >trace_clock && echo >trace")).await?;
        for (event, filter) in EVENTS {
            guest
                .shell(&format!("cd {TRACING}/events/{event} && echo '{filter}' >filter && echo 1 >enable"))
                .await?;
        }
        Ok(())
    }

    pub(super) async fn read(guest: &Guest) -> Result<Self> {
        Ok(Self::parse(&guest.shell(&format!("cat {TRACING}/trace")).await?))
    }

    fn parse(text: &str) -> Self {
        let (mut processes, mut containers) = (Vec::<Process>::new(), BTreeMap::new());
        for event in text.lines().filter_map(Event::parse) {
            let pid = event.field("pid").unwrap_or(event.task);
            let known = processes.iter_mut().rfind(|process| process.pid == pid);
            match (event.name, known) {
                ("cgroup_attach_task", _) => {
                    containers.extend(
                        event.field("dst_path").and_then(|path| Some((pid, path.rsplit_once('/')?.1))),
                    );
                }
                ("sched_process_fork", _) => {
                    containers.extend(event.field("child_pid").zip(containers.get(pid).copied()));
                }
                ("sched_process_exec", None) => processes.extend(containers.get(pid).map(|id| Process {
                    pid: pid.into(),
                    program: event.field("filename").unwrap_or_default().into(),
                    container_id: format!("containerd://{id}"),
                    started: event.time,
                    replaced: None,
                    terminated: None,
                    exit: None,
                })),
                ("sched_process_exec", Some(process)) => {
                    process.replaced = process.replaced.or(Some(event.time))
                }
                ("signal_generate", Some(process)) => {
                    process.terminated = process.terminated.or(Some(event.time))
                }
                ("sys_exit_group(error_code", Some(process)) => {
                    process.exit = Some((event.time, event.fields == "0)"))
                }
                _ => {}
            }
        }
        Self(processes)
    }

    /// The processes of a container's latest run: its command, and then its children and probes.
    pub(super) fn processes<'a>(&'a self, pod: &Value, container: &str) -> impl Iterator<Item = &'a Process> {
        let id = container_status(pod, container)["containerID"].clone();
        self.0.iter().filter(move |process| id == process.container_id)
    }

    pub(super) fn main_process(&self, pod: &Value, container: &str) -> Result<&Process> {
        let id = &container_status(pod, container)["containerID"];
        let process = self.0.iter().find(|process| *id == process.container_id);
        process.with_context(|| {
            format!("the trace has no process of {container} in {}", pod["metadata"]["name"])
        })
    }
}

/// A line such as `ld.so-812 [001] ..... 1798285908.209912: sched_process_exec: filename=/bin/x pid=812`.
struct Event<'a> {
    task: &'a str,
    time: Timestamp,
    name: &'a str,
    fields: &'a str,
}

impl<'a> Event<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (task, rest) = line.split_once(" [")?;
        let (context, rest) = rest.split_once(": ")?;
        let (name, fields) = rest.split_once(": ")?;
        let microseconds = context.rsplit(' ').next()?.replace('.', "").parse().ok()?;
        let time = Timestamp::from_microsecond(microseconds).ok()?;
        Some(Self { task: task.trim_end().rsplit_once('-')?.1, time, name, fields })
    }

    fn field(&self, key: &str) -> Option<&'a str> {
        self.fields.split(' ').find_map(|field| field.strip_prefix(key)?.strip_prefix('='))
    }
}
