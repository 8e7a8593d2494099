//! The running container runtime: finding its process, and having it read its configuration again.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg, sockopt};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{UnixSocket, UnixStream};
use tokio::process::Command;
use tokio::time::timeout;
use tracing::info;

use crate::Error;
use crate::files::HOST;
use crate::rules::toolkit_options::{Places, Restart};

/// A runtime that is away for longer may be refusing our configuration.
pub(super) const LONGEST_ABSENCE: Duration = Duration::from_secs(120);
const PATIENCE: Duration = Duration::from_secs(10);

/// The process that answers on the socket. The one that listens may be systemd, which must get no signal.
pub(super) async fn process(socket: &Path) -> Result<Pid, Error> {
    let answer = timeout(PATIENCE, ask(socket)).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    answer.map_err(|cause| Error::file("reach the runtime at", socket, cause))
}

async fn ask(path: &Path) -> io::Result<Pid> {
    let socket = UnixSocket::new_stream()?;
    // containerd speaks first. The toolkit asks for credentials only after connecting, and so may read process 0.
    sockopt::set_socket_passcred(&socket, true)?;
    let mut stream = socket.connect(path).await?;
    if stream.peer_cred()?.pid().is_none_or(|pid| pid == 0) {
        return Err(io::Error::other("its process is not visible from this container"));
    }
    stream.write_all(b"GET /_ping HTTP/1.0\r\n\r\n").await?;
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        if recvmsg(&stream, &mut [IoSliceMut::new(&mut [0; 512])], &mut control, RecvFlags::empty())?.bytes
            == 0
        {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let sender = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmCredentials(sender) => Some(sender.pid),
            _ => None,
        });
        sender.filter(|pid| !pid.is_init()).ok_or_else(|| io::Error::other("no runtime's process answers"))
    };
    stream.async_io(Interest::READABLE, receive).await
}

pub(super) async fn is_listening(socket: &Path) -> bool {
    // A full backlog is a busy runtime.
    UnixStream::connect(socket).await.err().is_none_or(|error| error.kind() == io::ErrorKind::WouldBlock)
}

/// Fails if the socket's directory was deleted. Only a new container gets the new one mounted.
pub(super) fn check_mount(socket: &Path) -> Result<(), Error> {
    match socket.parent().and_then(|it| it.metadata().ok()) {
        Some(directory) if directory.nlink() == 0 => {
            Err(Error::Runtime("the directory of the runtime's socket was made anew".into()))
        }
        _ => Ok(()),
    }
}

/// What the running program prints for `--version`. The host may have several of them.
pub(super) async fn version_line(socket: &Path) -> Option<String> {
    let pid = process(socket).await.ok()?.as_raw_nonzero();
    let mut command = Command::new("chroot");
    command.args([&format!("/proc/{pid}/root"), &format!("/proc/{pid}/exe"), "--version"]).kill_on_drop(true);
    String::from_utf8(timeout(PATIENCE, command.output()).await.ok()?.ok()?.stdout).ok()
}

/// SIGHUP has Docker reload, and ends containerd, which is then started again. Neither stops a container,
/// whereas `systemctl restart` also restarts the units that depend on this one.
pub(super) async fn restart(places: &Places) -> Result<(), Error> {
    let name = places.family.name();
    match places.restart {
        Restart::Never => Ok(()),
        Restart::Signal => {
            let pid = process(&places.socket).await?;
            info!("sending SIGHUP to {name}");
            kill_process(pid, Signal::HUP)
                .map_err(|cause| Error::Runtime(format!("cannot signal {name}: {cause}")))
        }
        Restart::Systemd => {
            info!("restarting {name} through systemd");
            match Command::new("chroot").args([HOST, "systemctl", "restart", name]).status().await {
                Ok(status) if status.success() => Ok(()),
                Ok(status) => Err(Error::Runtime(format!("`systemctl restart {name}` failed: {status}"))),
                Err(cause) => Err(Error::file("run", "chroot", cause)),
            }
        }
    }
}
