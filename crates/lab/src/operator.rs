//! Runs the operator's binary in place of the container of the chart's Deployment.

use std::path::Path;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::container::command_for;
use crate::port::Port;
use crate::process::Process;
use crate::{Lab, OPERATOR, Proxy, locked};

pub(crate) const METRICS_FLAG: &str = "--metrics-bind-address";
pub(crate) const PROBE_FLAG: &str = "--health-probe-bind-address";

/// Changes to the Deployment's command line and environment.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OperatorOptions {
    args: Vec<String>,
    removed_args: Vec<String>,
    env: Vec<(String, String)>,
}

impl OperatorOptions {
    /// Adds an argument.
    pub fn arg(mut self, argument: &str) -> Self {
        self.args.push(argument.into());
        self
    }

    /// Leaves out the Deployment's arguments that start with this, such as `--leader-elect`.
    pub fn without_arg(mut self, prefix: &str) -> Self {
        self.removed_args.push(prefix.into());
        self
    }

    /// Sends its requests through this proxy.
    pub fn through(self, proxy: &Proxy) -> Self {
        self.env("KUBECONFIG", &proxy.kubeconfig().to_string_lossy())
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }
}

/// An operator process. It runs until stopped, until its pod is deleted or until the lab ends;
/// dropping this handle does not stop it.
pub struct Operator {
    process: Arc<Process>,
    pod_name: String,
    metrics_port: Port,
    probe_port: Port,
}

impl Lab {
    /// Starts `binary` as the installed chart's Deployment would, under its ServiceAccount.
    ///
    /// The process belongs to one of the Deployment's pods, and gets SIGTERM when that is deleted.
    /// With more processes than replicas, the extra ones share a pod but have names of their own.
    pub async fn start_operator(
        &self,
        binary: impl AsRef<Path>,
        options: OperatorOptions,
    ) -> Result<Operator> {
        let pods = self.eventually("the operator's pods are scheduled", || self.operator_pods()).await?;
        let text = |pod: &Value, field: &str| pod["metadata"][field].as_str().unwrap_or_default().to_owned();
        let sharers = |pod: &&Value| self.kubelet.running_in(&text(pod, "uid")).len();
        let pod = pods.iter().min_by_key(sharers).context("the Deployment has no replicas")?;
        let serial = locked(&self.operators).len();
        let pod_name = match sharers(&pod) {
            0 => text(pod, "name"),
            _ => format!("{}-{serial}", text(pod, "name")),
        };

        let mut overridden = vec![METRICS_FLAG, PROBE_FLAG];
        overridden.extend(options.removed_args.iter().map(String::as_str));
        let mut command =
            command_for(&self.cluster, binary.as_ref(), &pod_name, &pod["spec"], &overridden).await?;
        let (metrics_port, probe_port) = (Port::reserve()?, Port::reserve()?);
        command.arg(format!("{METRICS_FLAG}={}", metrics_port.address()));
        command.arg(format!("{PROBE_FLAG}={}", probe_port.address()));
        command.args(&options.args).envs(options.env);
        let process = self.cluster.plane.sandbox.spawn(&format!("operator-{serial}"), &mut command)?;
        self.kubelet.attach(text(pod, "uid"), process.clone());
        locked(&self.operators).push(process.clone());
        Ok(Operator { process, pod_name, metrics_port, probe_port })
    }

    /// The Deployment's pods, once it has rolled out.
    async fn operator_pods(&self) -> Result<Vec<Value>> {
        let deployment = self.get("Deployment", OPERATOR).await?;
        let (replicas, status) = (&deployment["spec"]["replicas"], &deployment["status"]);
        let rolled_out = status["observedGeneration"] == deployment["metadata"]["generation"]
            && status["updatedReplicas"] == *replicas
            && status["replicas"] == *replicas;
        ensure!(rolled_out, "the Deployment's status is {status}");
        let labels = deployment["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
        let selector: Vec<_> =
            labels.map(|(key, value)| format!("{key}={}", value.as_str().unwrap_or(""))).collect();
        let mut pods = self.list("Pod", &selector.join(",")).await?;
        pods.retain(|pod| {
            pod["metadata"]["deletionTimestamp"].is_null() && pod["spec"]["nodeName"].is_string()
        });
        ensure!(*replicas == pods.len(), "{} of {replicas} are bound", pods.len());
        Ok(pods)
    }
}

impl Operator {
    /// The process id.
    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    /// Its `POD_NAME`.
    pub fn pod_name(&self) -> &str {
        &self.pod_name
    }

    /// Sends SIGTERM and waits for the end; after 30 s it is killed.
    pub async fn terminate(&self) -> ExitStatus {
        self.process.stop(Duration::from_secs(30)).await
    }

    /// Sends SIGKILL and waits for the end.
    pub async fn kill(&self) {
        self.process.signal(Signal::KILL);
        self.process.exited().await;
    }

    /// Suspends the process, as a long pause of its machine would.
    pub fn freeze(&self) {
        self.process.signal(Signal::STOP);
    }

    /// Lets a frozen process go on.
    pub fn thaw(&self) {
        self.process.signal(Signal::CONT);
    }

    /// How it ended, if it has.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.process.exit_status()
    }

    /// Everything that it has printed.
    pub fn log(&self) -> String {
        self.process.log_text()
    }

    /// The file that holds [`Operator::log`].
    pub fn log_path(&self) -> &Path {
        &self.process.log
    }

    /// The text of `/metrics`.
    pub async fn metrics(&self) -> Result<String> {
        let (code, body) = http_get(&self.metrics_port, "/metrics").await?;
        ensure!(code == 200, "/metrics answered {code}: {body}");
        Ok(body)
    }

    /// The value of one series, written as in `/metrics`: `name` or `name{label="value"}`.
    pub async fn metric(&self, series: &str) -> Result<f64> {
        let metrics = self.metrics().await?;
        let value = metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        Ok(value.with_context(|| format!("there is no {series} in:\n{metrics}"))?.parse()?)
    }

    /// The HTTP status of `/healthz`, `/readyz` or another path on the probe port.
    pub async fn probe(&self, path: &str) -> Result<u16> {
        Ok(http_get(&self.probe_port, path).await?.0)
    }
}

/// HTTP/1.0, whose responses are never chunked.
async fn http_get(port: &Port, path: &str) -> Result<(u16, String)> {
    let exchange = async {
        let mut stream = TcpStream::connect(port.address()).await?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes()).await?;
        let mut response = String::new();
        stream.read_to_string(&mut response).await?;
        anyhow::Ok(response)
    };
    let response = tokio::time::timeout(Duration::from_secs(20), exchange).await??;
    let (head, body) = response.split_once("\r\n\r\n").context("the response is not HTTP")?;
    Ok((head.split(' ').nth(1).context("the response has no status")?.parse()?, body.into()))
}
