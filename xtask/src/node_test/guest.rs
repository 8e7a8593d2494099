//! The QEMU process, and a shell in it.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::Mutex;

/// The first three parts of the lab's Service range, so that `.1` is the API server for node and pods alike.
pub(super) const NETWORK: &str = "10.0.0";
/// The emulated device that poses as a GPU.
pub(super) const GPU: &str = "0000:00:10.0";

const BOOT_TIME: Duration = Duration::from_secs(1200);
const REBOOT_PATIENCE: Duration = Duration::from_secs(300);

/// Dropping it ends the guest.
pub(super) struct Guest {
    folder: PathBuf,
    api_server: String,
    machine: Mutex<Machine>,
}

/// One boot.
struct Machine {
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
    qemu: Child,
}

impl Machine {
    async fn start(folder: &Path, api_server: &str) -> Result<Self> {
        let forward = format!("tcp:{NETWORK}.1:443-cmd:./busybox nc {}", api_server.replace(':', " "));
        // Two emulated CPUs spin waiting for each other unless each has a core to itself.
        let cpus = if std::thread::available_parallelism()?.get() >= 4 { "2" } else { "1" };
        let mut qemu = Command::new(folder.join("packages/usr/bin/qemu-system-x86_64"))
            .current_dir(folder)
            .env("LD_LIBRARY_PATH", "packages/usr/lib/x86_64-linux-gnu:packages/lib/x86_64-linux-gnu")
            .env("QEMU_MODULE_DIR", "packages/usr/lib/x86_64-linux-gnu/qemu")
            .args(["-L", "packages/usr/share/qemu", "-L", "packages/usr/share/seabios"])
            // Emulation works everywhere; nested KVM often exists and then hangs.
            .args(["-machine", "q35", "-accel", "tcg", "-smp", cpus, "-m", "3072"])
            // Emulated AVX is slower than none, and Go's programs would hash and copy with it.
            .args(["-cpu", "max,avx=off,avx2=off"])
            .args(["-nodefaults", "-no-reboot", "-display", "none"])
            .args(["-serial", "file:console.log", "-serial", "stdio"])
            .args(["-kernel", "vmlinuz", "-initrd", "initrd"])
            .args(["-append", "console=ttyS0 quiet panic=-1 intel_iommu=on mitigations=off"])
            .args(["-device", "intel-iommu,intremap=on", "-device", "edu,addr=10.0"])
            .args(["-drive", "file=root.img,format=raw,if=virtio,cache=unsafe"])
            .args(["-device", "virtio-net-pci,netdev=net,romfile=", "-netdev"])
            .arg(format!("user,id=net,net={NETWORK}.0/24,restrict=on,ipv6=off,guestfwd={forward}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .context("start QEMU")?;
        let input = qemu.stdin.take().context("QEMU has no input")?;
        let mut output = BufReader::new(qemu.stdout.take().context("QEMU has no output")?).lines();
        let booted = async { tokio::time::timeout(BOOT_TIME, read_answer(&mut output)).await? };
        booted
            .await
            .with_context(|| format!("the guest did not boot; see {}/console.log", folder.display()))?;
        Ok(Self { input, output, qemu })
    }
}

impl Guest {
    /// Returns once the kubelet has been started. The guest can reach `api_server` and nothing else.
    pub(super) async fn boot(folder: &Path, api_server: &str) -> Result<Self> {
        let machine = Mutex::new(Machine::start(folder, api_server).await?);
        Ok(Self { folder: folder.into(), api_server: api_server.into(), machine })
    }

    /// Cuts the power, so that no pod gets to clean up, and boots from the same disk.
    pub(super) async fn reboot(&self) -> Result<()> {
        self.shell("sync").await?;
        let mut machine = self.machine.lock().await;
        machine.qemu.kill().await?;
        *machine = Machine::start(&self.folder, &self.api_server).await?;
        Ok(())
    }

    /// Waits until the guest has rebooted itself, which ends QEMU, and boots from the same disk.
    pub(super) async fn follow_reboot(&self) -> Result<()> {
        let mut machine = self.machine.lock().await;
        tokio::time::timeout(REBOOT_PATIENCE, machine.qemu.wait())
            .await
            .context("the guest did not reboot")??;
        *machine = Machine::start(&self.folder, &self.api_server).await?;
        Ok(())
    }

    /// Runs one line of shell as root, and returns what it printed.
    pub(super) async fn shell(&self, command: &str) -> Result<String> {
        let Machine { input, output, .. } = &mut *self.machine.lock().await;
        input.write_all(format!("{command}\n").as_bytes()).await?;
        read_answer(output).await.with_context(|| format!("in the guest: {command}"))
    }

    pub(super) async fn modified(&self, path: &str) -> Result<Timestamp> {
        let text = self.shell(&format!("stat -c %y {path}")).await?;
        Ok(Timestamp::strptime("%F %T%.f %z", text)?)
    }

    /// Its `date` knows only seconds.
    pub(super) async fn now(&self) -> Result<Timestamp> {
        self.shell("touch /tmp/now").await?;
        self.modified("/tmp/now").await
    }
}

async fn read_answer(output: &mut Lines<BufReader<ChildStdout>>) -> Result<String> {
    let mut answer = String::new();
    while let Some(line) = output.next_line().await? {
        if let Some(status) = line.strip_prefix("--exit ") {
            ensure!(status == "0", "exit status {status}: {}", answer.trim());
            return Ok(answer.trim().to_owned());
        }
        answer.extend([&line, "\n"]);
    }
    bail!("QEMU has ended")
}
