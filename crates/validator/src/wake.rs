//! Waiting for the node to change, and saying what for.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::unix::AsyncFd;
use tracing::{info, warn};

use crate::Error;

/// sysfs reports no changes to inotify, so a module that comes or goes is seen by looking again.
const LOOK_AGAIN: Duration = Duration::from_millis(250);
/// The kubelet shows this file in the pod's status, up to this many bytes.
const TERMINATION_LOG: (&str, usize) = ("/dev/termination-log", 4096);

/// Sets what the pod's status says about this container once it has ended. Outside a pod it does nothing.
pub fn write_termination_message(message: &str) {
    let (path, limit) = TERMINATION_LOG;
    if let Ok(mut file) = std::fs::File::options().write(true).truncate(true).open(path) {
        file.write_all(&message.as_bytes()[..message.floor_char_boundary(limit)]).ok();
    }
}

/// Wakes when a file in one directory comes or goes. Make it before the first look, so that nothing is missed.
pub(crate) struct Waiter {
    events: Option<AsyncFd<OwnedFd>>,
    cause: String,
}

impl Waiter {
    pub(crate) fn on(directory: &Path) -> Self {
        let watch = || {
            let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
            let changes = WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::DELETE;
            inotify::add_watch(&events, directory, changes)?;
            // SAFETY: an `OwnedFd` keeps its descriptor open and the same for as long as it lives.
            #[expect(unsafe_code, reason = "tokio has no safe way to wait on a descriptor")]
            unsafe { AsyncFd::register(events) }.map_err(std::io::Error::from)
        };
        // A node can run out of inotify instances, which must not stop its GPUs.
        let events = watch().inspect_err(|error| warn!("cannot watch {}: {error}", directory.display())).ok();
        Self { events, cause: String::new() }
    }

    /// Looks until `look` succeeds.
    pub(crate) async fn until<T>(&mut self, mut look: impl AsyncFnMut() -> Result<T, Error>) -> T {
        loop {
            match look().await {
                Ok(found) => {
                    self.done();
                    return found;
                }
                Err(cause) => self.explain(&cause),
            }
            self.changed(LOOK_AGAIN).await;
        }
    }

    /// Logs each cause once, and leaves it as the last word should the container be stopped.
    pub(crate) fn explain(&mut self, cause: &impl ToString) {
        let cause = cause.to_string();
        if cause != self.cause {
            info!("waiting: {cause}");
            write_termination_message(&cause);
            self.cause = cause;
        }
    }

    pub(crate) fn done(&mut self) {
        if !std::mem::take(&mut self.cause).is_empty() {
            write_termination_message("");
        }
    }

    pub(crate) async fn changed(&self, at_most: Duration) {
        let event = async {
            let Some(events) = &self.events else { return std::future::pending().await };
            let Ok(mut ready) = events.readable().await else { return std::future::pending().await };
            while rustix::io::read(events, &mut [0; 4096]).is_ok() {}
            ready.clear_ready();
        };
        tokio::time::timeout(at_most, event).await.ok();
    }
}
