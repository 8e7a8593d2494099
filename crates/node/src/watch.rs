use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use futures::{Stream, StreamExt};
use gpu_driver_model::Named;
use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use crate::RequestError;

/// Small pages keep the first list from setting the peak of memory use.
const PAGE_SIZE: u32 = 250;
/// A dead connection is noticed this long after it was opened, at the latest.
const WATCH_SECONDS: u32 = 120;
const PAGE_DEADLINE: Duration = Duration::from_secs(70);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// What a watch reports.
#[derive(Debug)]
pub enum Change<T> {
    /// Every object that exists. It comes first, and again whenever the watch has lost its place.
    Listed(Vec<T>),
    /// An object was created or changed.
    Applied(T),
    /// An object was deleted, or no longer matches the selectors.
    Deleted(T),
    /// A request failed. The watch tries again by itself, after a pause.
    Failed(RequestError),
}

/// Where the first list of a watch comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// It holds every write made so far. On older clusters, listing one node's pods then reads them all.
    Consistent,
    /// The API server's cache, which costs little and may be slightly behind. It is not paged.
    Cached,
}

/// Lists and watches one kind for ever, in a trimmed form. Empty selectors select everything.
pub fn watch<T>(
    client: &Client,
    kind: &ApiResource,
    namespace: Option<&str>,
    labels: &str,
    fields: &str,
) -> impl Stream<Item = Change<T>> + Send + use<T>
where
    T: Named + DeserializeOwned + Clone + Send + 'static,
{
    watch_from(Start::Consistent, client, kind, namespace, labels, fields)
}

pub(crate) fn watch_from<T>(
    first_list: Start,
    client: &Client,
    kind: &ApiResource,
    namespace: Option<&str>,
    labels: &str,
    fields: &str,
) -> impl Stream<Item = Change<T>> + Send + use<T>
where
    T: Named + DeserializeOwned + Clone + Send + 'static,
{
    let api: Api<Trimmed<T>> = match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, kind),
        None => Api::all_with(client.clone(), kind),
    };
    let mut config = watcher::Config::default().page_size(PAGE_SIZE).timeout(WATCH_SECONDS);
    if first_list == Start::Cached {
        config = config.any_semantic();
        config.page_size = None;
    }
    config.label_selector = (!labels.is_empty()).then(|| labels.into());
    config.field_selector = (!fields.is_empty()).then(|| fields.into());
    let start = move || watcher::watcher(api.clone(), config.clone()).boxed();

    futures::stream::unfold((start(), start, Duration::ZERO), |(mut events, start, pause)| async move {
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        let mut listing: Option<Vec<T>> = None;
        let change = loop {
            let patience = if listing.is_some() { PAGE_DEADLINE } else { Duration::MAX };
            let Ok(event) = tokio::time::timeout(patience, events.next()).await else {
                events = start();
                break Change::Failed(RequestError::TimedOut);
            };
            match event? {
                Ok(Event::Init) => listing = Some(Vec::new()),
                Ok(Event::InitApply(item)) => listing.get_or_insert_default().push(item.object),
                Ok(Event::InitDone) => break Change::Listed(listing.unwrap_or_default()),
                Ok(Event::Apply(item)) => break Change::Applied(item.object),
                Ok(Event::Delete(item)) => break Change::Deleted(item.object),
                Err(error) => {
                    if listing.is_some() {
                        events = start();
                    }
                    break Change::Failed(cause(error));
                }
            }
        };
        let pause = match &change {
            Change::Failed(error) => {
                (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE).max(error.retry_after().unwrap_or_default())
            }
            _ => Duration::ZERO,
        };
        Some((change, (events, start, pause)))
    })
}

fn cause(error: watcher::Error) -> RequestError {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
        WatchError(status) => RequestError::Refused(status),
        other => kube::Error::Service(other.into()).into(),
    }
}

/// Gives a trimmed object the metadata that kube's watcher reads.
#[derive(Clone)]
struct Trimmed<T> {
    meta: ObjectMeta,
    object: T,
}

impl<T> fmt::Debug for Trimmed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.meta.resource_version.fmt(f)
    }
}

impl<'de, T: Named + Deserialize<'de>> Deserialize<'de> for Trimmed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let object = T::deserialize(deserializer)?;
        Ok(Self {
            meta: ObjectMeta {
                resource_version: Some(object.resource_version().into()),
                ..ObjectMeta::default()
            },
            object,
        })
    }
}

impl<T> Resource for Trimmed<T> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(kind: &ApiResource) -> Cow<'_, str> {
        Cow::from(&kind.kind)
    }

    fn group(kind: &ApiResource) -> Cow<'_, str> {
        Cow::from(&kind.group)
    }

    fn version(kind: &ApiResource) -> Cow<'_, str> {
        Cow::from(&kind.version)
    }

    fn plural(kind: &ApiResource) -> Cow<'_, str> {
        Cow::from(&kind.plural)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}
