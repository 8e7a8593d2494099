//! The start of a driver container.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;
use std::time::{Duration, SystemTime};

use gpu_driver_api::keys;
use gpu_driver_model::build::{Entry, POD_UID, Source, Start};
use gpu_driver_node::NodeEditor;
use kube::Client;
use tokio::sync::watch;
use tracing::{info, warn};

use crate::archive::Results;
use crate::digest::CHUNK;
use crate::environment::variable;
use crate::outcome::{Doing, Error};
use crate::state::State;
use crate::store::Store;
use crate::{key, lookup};

/// The startup probe writes it.
const READY_MARKER: &str = "/run/nvidia/validations/.driver-ctr-ready";
const LOOK_AGAIN: Duration = Duration::from_millis(250);
const API_PATIENCE: Duration = Duration::from_secs(120);

fn marker_date() -> Option<SystemTime> {
    Path::new(READY_MARKER).metadata().ok()?.modified().ok()
}

pub(crate) fn begin(entry_point: &Path) -> Result<bool, Error> {
    let usable = |key| State { key, stale_marker: marker_date(), ..State::default() };
    let state = key::of_container(entry_point).map_or_else(State::declined, usable);
    state.store()?;
    Ok(!state.key.is_empty())
}

pub(crate) async fn find(store: &Store) -> Result<bool, Error> {
    let mut state = State::load()?;
    match choose(store, &state.key).await {
        Ok((entry, source)) => (state.found, state.source) = (Some(entry), Some(source)),
        Err(why) => state.source = Some(Source::Compiled(why)),
    }
    state.store()?;
    Ok(state.found.is_some())
}

/// An entry that has failed is passed over once. If compiling fails too, as without a mirror, the fault may have been
/// the node's, and so the start after that tries the entry again.
async fn choose(store: &Store, key: &str) -> Result<(Entry, Source), String> {
    if store.end_trial() == key {
        return Err("the last start from the cache did not become ready".into());
    }
    let found = lookup::find(store, key).await?;
    store.begin_trial(key).map_err(|error| format!("the cache cannot be written: {error}"))?;
    Ok(found)
}

pub(crate) fn unpack(store: &Store) -> Result<(), Error> {
    let entry = State::load()?.found;
    let unpack = || {
        let file = File::open(store.path(&entry.ok_or(io::ErrorKind::NotFound)?))?;
        Results::of_container().unpack(BufReader::with_capacity(CHUNK, file))
    };
    unpack().doing("unpack the modules from the cache")
}

/// Runs beside the entry point, so that neither the disk nor the API server holds the driver up.
pub(crate) async fn attend(store: &Store, connect: impl Fn() -> Result<Client, String>) -> Result<(), Error> {
    let (sources, mut changes) = watch::channel(None);
    let keep_reporting = async {
        while changes.changed().await.is_ok() {
            let Some(source) = changes.borrow_and_update().clone() else { continue };
            if let Err(error) = report(source, &connect).await {
                warn!("build cache: cannot report the start on the node: {error}");
            }
        }
    };
    tokio::join!(follow(store, sources), keep_reporting).0
}

async fn follow(store: &Store, sources: watch::Sender<Option<Source>>) -> Result<(), Error> {
    loop {
        let marker = marker_date();
        let state = State::load()?;
        let is_ready = marker.is_some() && marker != state.stale_marker;
        let is_declined = state.key.is_empty();
        let source = if is_ready && !is_declined { Some(settle(store, state)) } else { state.source };
        if *sources.borrow() != source {
            sources.send_replace(source);
        }
        if is_ready || is_declined {
            return Ok(());
        }
        tokio::time::sleep(LOOK_AGAIN).await;
    }
}

/// The driver works, so its modules can be trusted.
fn settle(store: &Store, State { key, source, .. }: State) -> Source {
    store.end_trial();
    let mut source = source.unwrap_or(Source::Kept);
    if let Source::Compiled(why) = &mut source
        && let Err(error) = lookup::save(store, &key)
    {
        *why = format!("{why}; they could not be saved: {error}");
    }
    store.note_in_use(&key).ok();
    info!("build cache: the driver is ready, with modules {source}");
    source
}

async fn report(source: Source, connect: impl Fn() -> Result<Client, String>) -> Result<(), String> {
    let start = serde_json::to_string(&Start { pod: variable(POD_UID), source }).ok();
    let client = connect()?;
    let annotate = async {
        let mut node = NodeEditor::open(&client, &variable("NODE_NAME"), API_PATIENCE).await?;
        node.edit(|node, patch| patch.annotate(node, keys::BUILD_CACHE, start.as_deref())).await
    };
    annotate.await.map(drop).map_err(|error| error.to_string())
}
