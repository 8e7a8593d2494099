//! Noticing that a runtime that was set up no longer is.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::containerd::Route;
use super::daemon;
use super::drafts::Drafts;
use crate::rules::toolkit_options::{Family, Mode};
use crate::{Error, files};

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

pub(super) enum Loss {
    File(String),
    /// A new version of containerd or k0s may refuse a drop-in that was right for the old one.
    Runtime,
}

/// What holds now, and must go on holding.
pub(super) struct Guard {
    marks: Vec<Mark>,
    containerd: Option<PathBuf>,
}

struct Mark {
    path: PathBuf,
    word: String,
    meaning: &'static str,
}

impl Mark {
    fn naming_nvidia(path: &Path) -> Self {
        Self { path: path.into(), word: "nvidia".into(), meaning: "names NVIDIA's runtime" }
    }

    fn holds(&self) -> bool {
        files::text(&self.path).is_some_and(|text| text.contains(&self.word))
    }
}

impl Guard {
    pub(super) async fn new(mode: &Mode, drafts: Option<&Drafts<'_>>) -> Self {
        let (mut marks, mut containerd) = (Vec::new(), None);
        if let Mode::Hook(path) = mode {
            marks.push(Mark::naming_nvidia(path));
        }
        if let Some(drafts @ Drafts { places, route }) = drafts {
            let directory = places.drop_in_on_host.as_deref().and_then(Path::parent);
            marks.extend(drafts.main().zip(directory).map(|(main, directory)| Mark {
                path: main.into(),
                word: format!("{}/", directory.display()),
                meaning: "imports the toolkit's drop-in",
            }));
            marks.extend(drafts.files().map(Mark::naming_nvidia));
            if let Some(Route::Detected(root)) = route {
                marks.push(Mark::naming_nvidia(root));
            }
            if places.family == Family::Containerd && daemon::is_listening(&places.socket).await {
                containerd = Some(places.socket.clone());
            }
        }
        marks.retain(Mark::holds);
        Self { marks, containerd }
    }

    pub(super) async fn until_lost(&self, longest_absence: Duration) -> Result<Loss, Error> {
        let (mut last_heard, mut was_lost) = (Instant::now(), false);
        loop {
            sleep(BETWEEN_LOOKS).await;
            // A file that is being written looks lost for a moment.
            match self.marks.iter().find(|mark| !mark.holds()) {
                Some(Mark { path, meaning, .. }) if was_lost => {
                    return Ok(Loss::File(format!("{} no longer {meaning}", path.display())));
                }
                lost => was_lost = lost.is_some(),
            }
            let Some(socket) = &self.containerd else { continue };
            daemon::check_mount(socket)?;
            if daemon::is_listening(socket).await {
                last_heard = Instant::now();
            } else if last_heard.elapsed() >= longest_absence {
                return Ok(Loss::Runtime);
            }
        }
    }

    /// Waits for someone else to put the files back.
    pub(super) async fn until_mended(&self) {
        while !self.marks.iter().all(Mark::holds) {
            sleep(BETWEEN_LOOKS).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn only_a_containerd_that_stays_away_is_lost() {
        let directory = tempfile::tempdir().unwrap();
        let is_lost = async |name: &str, longest_absence| {
            let guard = Guard { marks: Vec::new(), containerd: Some(directory.path().join(name)) };
            let loss = timeout(BETWEEN_LOOKS * 3 / 2, guard.until_lost(longest_absence)).await;
            matches!(loss, Ok(Ok(Loss::Runtime)))
        };
        let _listener = UnixListener::bind(directory.path().join("up")).unwrap();
        drop(UnixListener::bind(directory.path().join("down")).unwrap());
        let found = tokio::join!(
            is_lost("up", Duration::ZERO),
            is_lost("down", Duration::MAX),
            is_lost("down", BETWEEN_LOOKS)
        );
        assert_eq!(found, (false, false, true));
    }
}
