//! The time from a ready driver to an allocatable GPU, and our own share of it.
//!
//! Our share is the sum, over our processes on that path, of the time from their `exec` or the event that they wait
//! for, whichever is later, to their `exit` or next `exec`; plus one period of the toolkit's startup probe. The
//! toolkit's launcher counts before and after the toolkit's own work. The rest is the kubelet, the runtime, NVIDIA's
//! programs or their stand-ins, and the control plane, with the operator's writes to it.

use std::fmt;

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::node::RealNode;
use super::trace::{Process, Trace};

/// The `app` labels of the pods. The validator's is also the name of its main container.
pub(super) const TOOLKIT: &str = "nvidia-container-toolkit-daemonset";
pub(super) const PLUGIN: &str = "nvidia-device-plugin-daemonset";
pub(super) const VALIDATOR: &str = "nvidia-operator-validator";
pub(super) const WAITS_FOR_TOOLKIT: &str = "toolkit-validation";
const WAITS_FOR_DRIVER: &str = "driver-validation";
const TOOLKIT_CONTAINER: &str = "nvidia-container-toolkit-ctr";

/// All times are by the guest's clock.
pub(crate) struct Startup {
    driver_ready: Timestamp,
    allocatable: Timestamp,
    ours: Vec<Span>,
}

struct Span {
    what: &'static str,
    from: Timestamp,
    to: Timestamp,
}

impl Span {
    fn of(what: &'static str, process: &Process, awaited: Timestamp) -> Result<Self> {
        let to = process.replaced.or(process.exit.map(|(time, _)| time));
        let to = to.with_context(|| format!("the trace has no end of: {what}"))?;
        // A process may see the event just before the time that stands for it here.
        Ok(Self { what, from: process.started.max(awaited).min(to), to })
    }

    fn seconds(&self) -> f64 {
        self.to.duration_since(self.from).as_secs_f64()
    }
}

impl Startup {
    /// The trace must have been started before the components' pods.
    pub(super) async fn measure(node: &RealNode, allocatable: Timestamp) -> Result<Self> {
        let driver_ready = node.guest.modified("/run/nvidia/validations/.driver-ctr-ready").await?;
        let set_up = node.guest.modified("/run/nvidia/validations/.toolkit-launch.json").await?;
        let trace = Trace::read(&node.guest).await?;
        let (toolkit, validator, plugin) =
            (node.pod_of(TOOLKIT).await?, node.pod_of(VALIDATOR).await?, node.pod_of(PLUGIN).await?);
        let span =
            |what, pod, container, awaited| Span::of(what, trace.main_process(pod, container)?, awaited);

        let toolkit_check = span("validator: check of the toolkit", &validator, WAITS_FOR_TOOLKIT, set_up)?;
        let toolkit_ready = toolkit_check.to;
        let [before_toolkit, after_toolkit] = launching(node, &trace, &toolkit, set_up).await?;
        let ours = vec![
            span("toolkit: check of the driver", &toolkit, WAITS_FOR_DRIVER, driver_ready)?,
            before_toolkit,
            after_toolkit,
            probing(&trace, &toolkit, set_up)?,
            span("validator: check of the driver", &validator, WAITS_FOR_DRIVER, set_up)?,
            toolkit_check,
            span("plugin: wait for the toolkit", &plugin, WAITS_FOR_TOOLKIT, toolkit_ready)?,
            span("plugin: launcher", &plugin, "nvidia-device-plugin", toolkit_ready)?,
        ];
        Ok(Self { driver_ready, allocatable, ours })
    }

    pub(crate) fn seconds(&self) -> f64 {
        self.seconds_until(self.allocatable)
    }

    pub(crate) fn own_seconds(&self) -> f64 {
        self.ours.iter().map(Span::seconds).sum()
    }

    fn seconds_until(&self, time: Timestamp) -> f64 {
        time.duration_since(self.driver_ready).as_secs_f64()
    }
}

/// The launcher stays, as the toolkit's parent. The last thing that the toolkit writes is its draft of the config.
async fn launching(node: &RealNode, trace: &Trace, pod: &Value, set_up: Timestamp) -> Result<[Span; 2]> {
    let launcher = trace.main_process(pod, TOOLKIT_CONTAINER)?;
    let toolkit = trace.processes(pod, TOOLKIT_CONTAINER).find(|it| it.program.ends_with("/nvidia-toolkit"));
    let toolkit = toolkit.context("the trace has no start of the toolkit")?;
    let drafted =
        node.guest.modified(&format!("/proc/{}/root/dev/.nvidia-toolkit/config", toolkit.pid)).await?;
    Ok([
        Span { what: "toolkit: launcher", from: launcher.started, to: toolkit.started },
        Span { what: "toolkit: launcher sets the runtime up", from: drafted, to: set_up },
    ])
}

/// From a whole period before the first probe that could have passed, which is the worst case, until one did.
fn probing(trace: &Trace, toolkit: &Value, set_up: Timestamp) -> Result<Span> {
    let period = toolkit["spec"]["containers"][0]["startupProbe"]["periodSeconds"].as_i64();
    let period = SignedDuration::from_secs(period.context("the toolkit has no startup probe")?);
    let probes: Vec<_> =
        trace.processes(toolkit, TOOLKIT_CONTAINER).filter(|each| each.started > set_up).collect();
    let passed = probes.iter().filter_map(|probe| probe.exit).find(|(_, success)| *success);
    let (first, (to, _)) = probes.first().zip(passed).context("the trace has no probe that passed")?;
    Ok(Span { what: "toolkit: startup probe", from: first.started - period, to })
}

impl fmt::Display for Startup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "ready driver to allocatable GPU: {:.1} s, of which ours: {:.2} s",
            self.seconds(),
            self.own_seconds()
        )?;
        for span in &self.ours {
            write!(
                f,
                "\n- {:.2} s, at {:4.1} s: {}",
                span.seconds(),
                self.seconds_until(span.from),
                span.what
            )?;
        }
        Ok(())
    }
}
