//! The time from a ready driver to an allocatable GPU, and our own share of it.
//!
//! Our share is the sum, over our processes on that path, of the time from their `exec` or the event that they wait
//! for, whichever is later, to their `exit` or next `exec`; plus one period of the toolkit's startup probe. The rest
//! is the kubelet, the runtime, the stand-ins and the control plane, with the operator's writes to it.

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
        let runtime_back = node.guest.modified("/run/containerd/containerd.sock").await?;
        let trace = Trace::read(&node.guest).await?;
        let (toolkit, validator, plugin) =
            (node.pod_of(TOOLKIT).await?, node.pod_of(VALIDATOR).await?, node.pod_of(PLUGIN).await?);
        let span =
            |what, pod, container, awaited| Span::of(what, trace.main_process(pod, container)?, awaited);

        let toolkit_check =
            span("validator: check of the toolkit", &validator, WAITS_FOR_TOOLKIT, runtime_back)?;
        let toolkit_ready = toolkit_check.to;
        let ours = vec![
            span("toolkit: check of the driver", &toolkit, WAITS_FOR_DRIVER, driver_ready)?,
            span("toolkit: launcher", &toolkit, TOOLKIT_CONTAINER, driver_ready)?,
            probing(&trace, &toolkit, runtime_back)?,
            span("validator: check of the driver", &validator, WAITS_FOR_DRIVER, runtime_back)?,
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

/// From a whole period before the first probe that could have passed, which is the worst case, until one did.
fn probing(trace: &Trace, toolkit: &Value, runtime_back: Timestamp) -> Result<Span> {
    let period = toolkit["spec"]["containers"][0]["startupProbe"]["periodSeconds"].as_i64();
    let period = SignedDuration::from_secs(period.context("the toolkit has no startup probe")?);
    let probes: Vec<_> =
        trace.processes(toolkit, TOOLKIT_CONTAINER).filter(|each| each.started > runtime_back).collect();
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
