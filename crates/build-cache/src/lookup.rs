//! Getting an entry without compiling, and making one after a compile.

use std::io;

use gpu_driver_model::build::{Entry, Source};

use crate::archive::Results;
use crate::share;
use crate::store::Store;

/// From the node's own cache, or else from a builder. An error says why from neither.
pub(crate) async fn find(store: &Store, key: &str) -> Result<(Entry, Source), String> {
    let mut why = match store.verified(key) {
        Ok(Some(entry)) => return Ok((entry, Source::Cached)),
        Ok(None) => "the cache had nothing for this image and kernel".to_owned(),
        Err(error) => format!("the cache's entry was damaged: {error}"),
    };
    for offer in share::offers(key) {
        match share::fetch(store, &offer).await {
            Ok(entry) => return Ok((entry, Source::Fetched)),
            Err(error) => why = format!("{why}; fetching from {} failed: {error}", offer.address),
        }
    }
    Err(why)
}

/// Keeps what this container has compiled.
pub(crate) fn save(store: &Store, key: &str) -> io::Result<Entry> {
    let results = Results::of_container();
    let mut draft = store.draft(key, results.size())?;
    results.pack(draft.content())?;
    draft.publish()
}
