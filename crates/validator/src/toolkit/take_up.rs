//! Getting the toolkit's drafts into the running runtime, and out of it again.

use std::time::{Duration, SystemTime};

use tokio::time::{sleep, timeout};
use tracing::info;

use super::containerd::{self, Importer, Route};
use super::daemon::{self, LONGEST_ABSENCE};
use super::drafts::Drafts;
use super::record::Record;
use crate::rules::containerd::has_toolkits_handler;
use crate::rules::toolkit_options::{Family, Places, Restart};
use crate::{Error, files};

const LOOK_AGAIN: Duration = Duration::from_millis(250);

pub(super) enum Outcome {
    TakenUp,
    /// The runtime did not come back, for this reason.
    Refused(String),
}

pub(super) async fn prepare<'a>(record: &Record, places: &'a Places) -> Result<Drafts<'a>, Error> {
    until(record, places, async || {
        // A distribution has written the config for its version by the time that containerd runs.
        if places.family == Family::Containerd && places.restart != Restart::Never {
            daemon::process(&places.socket).await?;
        }
        Drafts::new(places).await
    })
    .await
}

/// Publishes the drafts, and restarts the runtime only if it has not read them.
pub(super) async fn apply(record: &Record, drafts: &Drafts<'_>) -> Result<Outcome, Error> {
    let places = drafts.places;
    // containerd and CRI-O make their socket as they start, which dates the configuration that they have.
    let started = files::modified(&places.socket);
    let has_changed = drafts.publish()?;
    let written = drafts.files().filter_map(files::modified).max();
    let is_behind = has_changed || started < written || check_detected(drafts).is_err();
    if is_behind && places.restart != Restart::Never {
        let is_under_way = has_changed && restarts_itself(drafts);
        match timeout(LONGEST_ABSENCE, restart(record, places, started, is_under_way)).await {
            Ok(Ok(Outcome::TakenUp)) => {}
            Ok(other) => return other,
            Err(_) => {
                let name = places.family.name();
                return Ok(Outcome::Refused(format!("{name} did not come back with the toolkit's config")));
            }
        }
    }
    until(record, places, async || check_detected(drafts)).await?;
    Ok(Outcome::TakenUp)
}

async fn restart(
    record: &Record,
    places: &Places,
    started: Option<SystemTime>,
    is_under_way: bool,
) -> Result<Outcome, Error> {
    if is_under_way {
        info!("{} restarts containerd", places.distribution);
    } else if places.restart == Restart::Signal {
        until(record, places, async || daemon::restart(places).await).await?;
    } else if let Err(error) = daemon::restart(places).await {
        return Ok(Outcome::Refused(error.to_string()));
    }
    // systemd has waited for CRI-O, and Docker reloads in place.
    if places.family == Family::Containerd {
        let is_back = async || {
            if files::modified(&places.socket) == started {
                return Err(Error::Runtime("containerd has not restarted yet".into()));
            }
            daemon::process(&places.socket).await
        };
        until(record, places, is_back).await?;
    }
    Ok(Outcome::TakenUp)
}

/// Publishes what the toolkit has undone, without waiting for the runtime.
pub(super) async fn revert(drafts: &Drafts<'_>, keeps_drop_in: bool) -> Result<(), Error> {
    if drafts.publish_undone(keeps_drop_in)? && !restarts_itself(drafts) {
        daemon::restart(drafts.places).await?;
    }
    Ok(())
}

fn restarts_itself(drafts: &Drafts<'_>) -> bool {
    matches!(drafts.route, Some(Route::DropIn { importer: Importer::K0s, .. }))
}

fn check_detected(Drafts { places, route }: &Drafts<'_>) -> Result<(), Error> {
    match route {
        Some(Route::Detected(root)) if !has_toolkits_handler(&containerd::load(root)?, &places.handler) => {
            Err(Error::Runtime(format!(
                "{} has not added the handler {:?}; this version takes no drop-in, and needs the default \
                 operator.runtimeClass and toolkit.installDir",
                places.distribution, places.handler
            )))
        }
        _ => Ok(()),
    }
}

/// Tries until it works, with the cause in the record meanwhile.
async fn until<T>(
    record: &Record,
    places: &Places,
    mut attempt: impl AsyncFnMut() -> Result<T, Error>,
) -> Result<T, Error> {
    loop {
        match attempt().await {
            Ok(found) => return Ok(found),
            Err(cause) => record.unready(&cause.to_string())?,
        }
        daemon::check_mount(&places.socket)?;
        sleep(LOOK_AGAIN).await;
    }
}
