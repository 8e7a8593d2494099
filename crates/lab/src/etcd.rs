//! etcd: starting it with a past, and copying its data aside and back.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use kube::{Client, Config};
use rustix::process::Signal;

use crate::control_plane::{go_command, until_up};
use crate::locked;
use crate::port::Port;
use crate::process::{Process, Sandbox};
use crate::tools::{Tools, cache_folder};

/// How many writes a new lab has behind it, so that its resource versions are as large as a real cluster's.
const AGE: usize = 12_000;
const DATA: &str = "etcd";

pub(crate) struct Etcd {
    program: PathBuf,
    clients: Port,
    peers: Port,
    process: Mutex<Option<Arc<Process>>>,
}

impl Etcd {
    /// One that does not run yet.
    pub(crate) fn new(tools: &Tools) -> Result<Self> {
        Ok(Self {
            program: tools.path("etcd"),
            clients: Port::reserve()?,
            peers: Port::reserve()?,
            process: Mutex::default(),
        })
    }

    /// Ageing takes seconds, so the first lab keeps its data in the user's cache, and later ones copy that.
    pub(crate) async fn start_aged(&self, sandbox: &Sandbox) -> Result<()> {
        let cache = cache_folder()?;
        fs::create_dir_all(&cache).with_context(|| format!("creating {}", cache.display()))?;
        let aged = cache.join(format!("etcd-{}-aged-{AGE}", self.version(sandbox).await?));

        // Tests start labs from many threads and processes at once.
        let lock = File::create(cache.join("etcd.lock"))?;
        let lock = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await??;
        if aged.exists() {
            lock.unlock()?;
            return self.start_from(sandbox, &aged).await;
        }
        self.start(sandbox).await?;
        self.age().await?;
        self.keep_data(sandbox, &aged)
    }

    /// Leaves a copy of the data for other labs, which never see a part of it. Of two at once, the first counts.
    pub(crate) fn keep_data(&self, sandbox: &Sandbox, place: &Path) -> Result<()> {
        let parent = place.with_file_name("");
        fs::create_dir_all(&parent).with_context(|| format!("creating {}", parent.display()))?;
        let draft = tempfile::tempdir_in(parent)?;
        self.copy_data_to(sandbox, draft.path())?;
        match fs::rename(&draft, place) {
            Err(error) if !place.exists() => {
                Err(error).with_context(|| format!("making {}", place.display()))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}", self.clients.address())
    }

    pub(crate) fn process(&self) -> Option<Arc<Process>> {
        locked(&self.process).clone()
    }

    /// The copy is what a crash at this moment would have left, from which etcd can always start.
    pub(crate) fn copy_data_to(&self, sandbox: &Sandbox, copy: &Path) -> Result<()> {
        let process = self.process().context("etcd is not running")?;
        process.signal(Signal::STOP);
        let copied = copy_data(&sandbox.folder().join(DATA), copy);
        process.signal(Signal::CONT);
        copied
    }

    /// Ends etcd if it runs, and starts it on a copy of other data.
    pub(crate) async fn start_from(&self, sandbox: &Sandbox, copy: &Path) -> Result<()> {
        let data = sandbox.folder().join(DATA);
        if let Some(process) = self.process() {
            process.signal(Signal::KILL);
            process.exited().await;
            fs::remove_dir_all(&data)?;
        }
        copy_data(copy, &data).with_context(|| format!("copying {}", copy.display()))?;
        self.start(sandbox).await
    }

    async fn version(&self, sandbox: &Sandbox) -> Result<String> {
        let mut command = go_command(&self.program);
        command.env("ETCD_UNSUPPORTED_ARCH", "arm64").arg("--version");
        let output = sandbox.output(command).await?;
        let version = output.lines().find_map(|line| line.strip_prefix("etcd Version: "));
        Ok(version.with_context(|| format!("etcd gives no version in {output:?}"))?.into())
    }

    async fn start(&self, sandbox: &Sandbox) -> Result<()> {
        let (clients, peers) = (self.url(), format!("http://{}", self.peers.address()));
        let mut command = go_command(&self.program);
        command.current_dir(sandbox.folder()).env("ETCD_UNSUPPORTED_ARCH", "arm64").args([
            &format!("--data-dir={DATA}"),
            "--unsafe-no-fsync",
            "--quota-backend-bytes=8000000000",
            // By default the last 100,000 writes stay in memory: gigabytes, with a large fleet.
            "--snapshot-count=10000",
            // A lone member still waits for one election.
            "--heartbeat-interval=20",
            "--election-timeout=100",
            &format!("--listen-client-urls={clients}"),
            &format!("--advertise-client-urls={clients}"),
            &format!("--listen-peer-urls={peers}"),
            &format!("--initial-advertise-peer-urls={peers}"),
            &format!("--initial-cluster=default={peers}"),
        ]);
        let process = sandbox.spawn("etcd", &mut command)?;
        *locked(&self.process) = Some(process.clone());
        let address = self.clients.address();
        until_up(&process, || async { Ok(tokio::net::TcpStream::connect(&address).await.map(drop)?) }).await
    }

    async fn age(&self) -> Result<()> {
        let client = Client::try_from(Config::new(self.url().parse()?))?;
        let put = |_| async {
            // The key is "age", in base64.
            let request = http::Request::post("/v3/kv/put").body(br#"{"key": "YWdl"}"#.to_vec())?;
            client.request_text(request).await.map(drop).context("writing to etcd")
        };
        stream::iter(0..AGE).map(put).buffer_unordered(16).try_collect().await
    }
}

fn copy_data(from: &Path, to: &Path) -> Result<()> {
    for part in ["member/snap", "member/wal"] {
        fs::create_dir_all(to.join(part))?;
        for entry in fs::read_dir(from.join(part))? {
            let entry = entry?;
            // A temporary file is only room set aside for the next log.
            if entry.path().extension().is_none_or(|extension| extension != "tmp") {
                fs::copy(entry.path(), to.join(part).join(entry.file_name()))?;
            }
        }
    }
    Ok(())
}
