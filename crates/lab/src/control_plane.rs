//! etcd, the API server, the controller manager and the scheduler, on loopback.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use rustix::process::Signal;
use serde_json::json;
use tokio::sync::OnceCell;

use crate::etcd::Etcd;
use crate::port::Port;
use crate::process::{Process, Sandbox};
use crate::tools::{Tools, cache_folder};
use crate::{NAMESPACE, audit, locked};

const START_TIMEOUT: Duration = Duration::from_secs(180);
const UNUSED_ADMISSION: &str = "TaintNodesByCondition,LimitRanger,DefaultStorageClass,\
    StorageObjectInUseProtection,PersistentVolumeClaimResize,CertificateApproval,\
    CertificateSigning,CertificateSubjectRestriction,DefaultIngressClass";
const UNUSED_GROUPS: &str = "autoscaling/v1=false,autoscaling/v2=false,certificates.k8s.io/v1=false";
/// Without the node lifecycle controller, nodes need no heartbeat.
const CONTROLLERS: &str = "daemonset,garbagecollector,serviceaccount,disruption,replicaset,deployment,podgc";
pub(crate) const CERTIFICATE: &str = "apiserver.crt";
pub(crate) const KEY: &str = "apiserver.key";

pub(crate) struct ControlPlane {
    pub(crate) sandbox: Sandbox,
    pub(crate) tools: Tools,
    pub(crate) etcd: Etcd,
    /// The 34 of Kubernetes 1.34.
    minor_version: u32,
    admin_token: String,
    api_port: Port,
    api_server_args: Vec<String>,
    api_server: Mutex<Option<Arc<Process>>>,
    controllers: Mutex<Vec<Arc<Process>>>,
}

impl ControlPlane {
    /// Starts etcd and the API server, and returns an administrator's client once they are ready. etcd begins
    /// with `data`, if there is any.
    pub(crate) async fn start(
        tools: Tools,
        data: Option<&Path>,
        api_server_args: Vec<String>,
    ) -> Result<(Self, Client)> {
        static MINOR_VERSION: OnceCell<u32> = OnceCell::const_new();
        let (sandbox, etcd) = (Sandbox::new()?, Etcd::new(&tools)?);
        let minor_version = *MINOR_VERSION.get_or_try_init(|| minor_version(&sandbox, &tools)).await?;
        match data {
            Some(data) => etcd.start_from(&sandbox, data).await?,
            None => etcd.start_aged(&sandbox).await?,
        }
        let plane = Self {
            sandbox,
            tools,
            etcd,
            minor_version,
            admin_token: random_token()?,
            api_port: Port::reserve()?,
            api_server_args,
            api_server: Mutex::default(),
            controllers: Mutex::default(),
        };
        fs::write(plane.file("tokens.csv"), format!("{},admin,admin,system:masters\n", plane.admin_token))?;
        fs::write(plane.file("audit-policy.json"), audit::policy().to_string())?;
        plane.write_kubeconfig("admin", &plane.admin_token)?;
        let keys_were_cached = plane.load_cached_keys().is_ok();
        let client = plane.start_api_server().await?;
        if !keys_were_cached && let Err(error) = plane.cache_keys() {
            tracing::debug!("the next lab will make its own keys: {error:#}");
        }
        Ok((plane, client))
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.sandbox.folder().join(name)
    }

    pub(crate) fn admin_kubeconfig(&self) -> PathBuf {
        self.file("admin.kubeconfig")
    }

    pub(crate) fn write_kubeconfig(&self, name: &str, token: &str) -> Result<PathBuf> {
        self.write_kubeconfig_at(&format!("https://{}", self.api_port.address()), name, token)
    }

    pub(crate) fn write_kubeconfig_at(&self, server: &str, name: &str, token: &str) -> Result<PathBuf> {
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": self.file(CERTIFICATE)}}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": name, "namespace": NAMESPACE}}],
        });
        // Renamed into place, because a process may be reading an earlier one.
        let draft = tempfile::NamedTempFile::new_in(self.sandbox.folder())?;
        fs::write(&draft, kubeconfig.to_string())?;
        let path = self.file(&format!("{name}.kubeconfig"));
        draft.persist(&path)?;
        Ok(path)
    }

    pub(crate) fn command(&self, program: &str) -> Command {
        go_command(&self.tools.path(program))
    }

    pub(crate) fn has_dra(&self) -> bool {
        self.minor_version >= 34
    }

    /// Whether ValidatingAdmissionPolicy is still `v1beta1`, behind a feature gate.
    pub(crate) fn has_beta_policies(&self) -> bool {
        self.minor_version < 30
    }

    pub(crate) async fn start_api_server(&self) -> Result<Client> {
        let mut command = self.command("kube-apiserver");
        command.current_dir(self.sandbox.folder()).args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--profiling=false",
            "--enable-priority-and-fairness=false",
            "--max-requests-inflight=2000",
            "--max-mutating-requests-inflight=2000",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--audit-policy-file=audit-policy.json",
            "--audit-log-maxsize=100000",
            &format!("--audit-log-path={}", audit::LOG),
            // The server writes its self-signed key before it reads these.
            &format!("--service-account-key-file={KEY}"),
            &format!("--service-account-signing-key-file={KEY}"),
            &format!("--disable-admission-plugins={UNUSED_ADMISSION}"),
            &format!("--runtime-config={UNUSED_GROUPS}"),
            &format!("--secure-port={}", self.api_port.number()),
            &format!("--etcd-servers={}", self.etcd.url()),
        ]);
        // Older servers wait for this group even when priority and fairness is off.
        if self.minor_version >= 34 {
            command.arg("--runtime-config=flowcontrol.apiserver.k8s.io/v1=false");
        }
        if self.has_beta_policies() {
            command.arg("--feature-gates=ValidatingAdmissionPolicy=true");
            command.arg("--runtime-config=admissionregistration.k8s.io/v1beta1=true");
        }
        let server = self.sandbox.spawn("kube-apiserver", command.args(&self.api_server_args))?;
        *locked(&self.api_server) = Some(server.clone());
        until_up(&server, || async {
            tokio::net::TcpStream::connect(self.api_port.address()).await?;
            let client = client_from(&self.admin_kubeconfig()).await?;
            client.request_text(http::Request::get("/readyz").body(Vec::new())?).await?;
            Ok(client)
        })
        .await
    }

    /// Call after the CRDs are served: garbage collection is slow to learn of later ones.
    pub(crate) fn start_controllers(&self) -> Result<()> {
        let claims = if self.has_dra() { ",resourceclaim-controller" } else { "" };
        let controllers = format!("--controllers={CONTROLLERS}{claims}");
        for (program, own_flag) in [("kube-controller-manager", &*controllers), ("kube-scheduler", "--v=0")] {
            let mut command = self.command(program);
            command.arg("--kubeconfig").arg(self.admin_kubeconfig()).arg(own_flag);
            command.args(["--secure-port=0", "--leader-elect=false"]);
            command.args(["--kube-api-qps=5000", "--kube-api-burst=5000"]);
            let process = self.sandbox.spawn(program, &mut command)?;
            locked(&self.controllers).push(process);
        }
        Ok(())
    }

    pub(crate) async fn stop_controllers(&self) {
        let stopping = std::mem::take(&mut *locked(&self.controllers));
        for process in stopping {
            process.signal(Signal::KILL);
            process.exited().await;
        }
    }

    pub(crate) fn signal_api_server(&self, signal: Signal) {
        if let Some(server) = &*locked(&self.api_server) {
            server.signal(signal);
        }
    }

    pub(crate) async fn stop_api_server(&self) -> Result<()> {
        let server = locked(&self.api_server).take().context("the API server is already restarting")?;
        server.signal(Signal::KILL);
        server.exited().await;
        Ok(())
    }

    pub(crate) fn processes(&self) -> Vec<Arc<Process>> {
        let mut processes = locked(&self.controllers).clone();
        processes.extend(self.etcd.process());
        processes.extend(locked(&self.api_server).clone());
        processes
    }

    /// Making RSA keys is a good part of the API server's start. Its certificate lasts a year.
    fn load_cached_keys(&self) -> Result<()> {
        let path = cache_folder()?.join("keys.json");
        if fs::metadata(&path)?.modified()?.elapsed()? > Duration::from_secs(30 * 24 * 3600) {
            bail!("the cached keys are old");
        }
        let [certificate, key]: [String; 2] = serde_json::from_slice(&fs::read(path)?)?;
        fs::write(self.file(CERTIFICATE), certificate)?;
        Ok(fs::write(self.file(KEY), key)?)
    }

    fn cache_keys(&self) -> Result<()> {
        let cache = cache_folder()?;
        fs::create_dir_all(&cache)?;
        let keys = [fs::read_to_string(self.file(CERTIFICATE))?, fs::read_to_string(self.file(KEY))?];
        let draft = tempfile::NamedTempFile::new_in(&cache)?;
        fs::write(&draft, serde_json::to_vec(&keys)?)?;
        draft.persist(cache.join("keys.json"))?;
        Ok(())
    }
}

/// One of the Go programs, trading memory for less time spent collecting garbage.
pub(crate) fn go_command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env("GOGC", "400").env("GOMEMLIMIT", "6GiB");
    command
}

async fn minor_version(sandbox: &Sandbox, tools: &Tools) -> Result<u32> {
    let mut command = go_command(&tools.path("kube-apiserver"));
    command.arg("--version");
    let output = sandbox.output(command).await?;
    let minor = output.split('.').nth(1).and_then(|minor| minor.parse().ok());
    minor.with_context(|| format!("kube-apiserver gives no version in {output:?}"))
}

/// A client that reports every refusal at once, instead of retrying 429 and 503 for minutes.
pub(crate) async fn client_from(kubeconfig: &Path) -> Result<Client> {
    Ok(Client::try_from(config_from(kubeconfig).await?)?)
}

pub(crate) async fn config_from(kubeconfig: &Path) -> Result<Config> {
    let kubeconfig = Kubeconfig::read_from(kubeconfig)?;
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    config.default_retry = false;
    config.disable_compression = true;
    config.proxy_url = None;
    Ok(config)
}

fn random_token() -> Result<String> {
    let mut bytes = [0; 16];
    std::io::Read::read_exact(&mut fs::File::open("/dev/urandom")?, &mut bytes)?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

pub(crate) async fn until_up<T, F: Future<Output = Result<T>>>(
    process: &Process,
    probe: impl Fn() -> F,
) -> Result<T> {
    let deadline = Instant::now() + START_TIMEOUT;
    loop {
        let error = match tokio::time::timeout(Duration::from_secs(10), probe()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => error,
            Err(elapsed) => elapsed.into(),
        };
        if process.exit_status().is_some() || Instant::now() > deadline {
            bail!("{} did not come up: {error:#}\n{}", process.name, process.log_tail());
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
