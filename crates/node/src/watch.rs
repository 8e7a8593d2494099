//! Listing and watching. kube's own watcher is not used: it holds three copies of each page, and its page
//! size is fixed. Pages that are small enough for 100 nodes' memory take six times the requests at 5,000.

use std::marker::PhantomData;
use std::time::Duration;

use futures::{Stream, StreamExt};
use gpu_driver_model::{Backoff, Named, Update};
use kube::api::{ApiResource, DynamicObject, ListParams, WatchEvent, WatchParams};
use kube::core::Request;
use kube::{Client, Resource};
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use crate::RequestError;
use crate::decode::{self, Lines};
use crate::request::exchange;
use crate::retry::Failures;

/// A page is an eighth of what has been listed so far, within these limits, so it adds little to memory use.
const SMALLEST_PAGE: usize = 40;
const LARGEST_PAGE: usize = 250;
const WATCH_SECONDS: u32 = 120;
/// The API server ends a watch before this, so a connection that is silent for so long is dead.
const LONGEST_SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 5);
const DEADLINE: Duration = Duration::from_secs(70);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(8));

/// What a watch reports.
#[derive(Debug)]
pub enum Change<T> {
    /// Every object that exists. It comes first, and again whenever the watch cannot resume where it stopped.
    Listed(Vec<T>),
    /// An object was created or changed.
    Applied(T),
    /// An object was deleted, or no longer matches the selectors.
    Deleted(T),
    /// A request failed. The watch tries again by itself, after a pause.
    Failed(RequestError),
}

impl<T> Change<T> {
    /// The update to fold into a local copy with [`Update::fold_into`], or the failure.
    pub fn into_update(self) -> Result<Update<T>, RequestError> {
        match self {
            Self::Listed(all) => Ok(Update::Listed(all)),
            Self::Applied(object) => Ok(Update::Applied(object)),
            Self::Deleted(object) => Ok(Update::Deleted(object)),
            Self::Failed(error) => Err(error),
        }
    }
}

/// Where the first list of a watch comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// A list that shows every write made so far. To list one node's pods this way, an older API server reads
    /// all pods from etcd.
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
    let selector = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let watcher = Watcher {
        client: client.clone(),
        collection: Request::new(DynamicObject::url_path(kind, namespace)),
        labels: selector(labels),
        fields: selector(fields),
        start: first_list,
        version: None,
        events: None,
        failures: Failures::new(BACKOFF),
        pause: None,
        kind: PhantomData,
    };
    futures::stream::unfold(
        watcher,
        |mut watcher| async move { Some((watcher.next_change().await, watcher)) },
    )
}

struct Watcher<T> {
    client: Client,
    collection: Request,
    labels: Option<String>,
    fields: Option<String>,
    start: Start,
    /// The resource version to resume from. `None` when a list is needed first.
    version: Option<String>,
    events: Option<Lines>,
    failures: Failures,
    /// How long to wait before the next request, after a failure.
    pause: Option<Duration>,
    kind: PhantomData<fn() -> T>,
}

impl<T: Named + DeserializeOwned + Clone + Send + 'static> Watcher<T> {
    async fn next_change(&mut self) -> Change<T> {
        if let Some(pause) = self.pause.take() {
            sleep(pause).await;
        }
        match self.try_next().await {
            Ok(change) => {
                self.failures.reset();
                change
            }
            Err(error) => {
                // The API server no longer has the version to resume from.
                if error.code() == Some(410) {
                    self.version = None;
                }
                self.pause = Some(self.failures.pause_after(&error));
                Change::Failed(error)
            }
        }
    }

    async fn try_next(&mut self) -> Result<Change<T>, RequestError> {
        loop {
            let Some(version) = self.version.clone() else { return self.list().await.map(Change::Listed) };
            let mut events = match self.events.take() {
                Some(events) => events,
                None => self.open(&version).await?,
            };
            let Ok(Some(line)) = timeout(LONGEST_SILENCE, events.next()).await else { continue };
            let (version, change) = match decode::event::<T>(&line.map_err(kube::Error::ReadEvents)?) {
                Ok(WatchEvent::Added(object) | WatchEvent::Modified(object)) => {
                    (object.resource_version().into(), Some(Change::Applied(object)))
                }
                Ok(WatchEvent::Deleted(object)) => {
                    (object.resource_version().into(), Some(Change::Deleted(object)))
                }
                Ok(WatchEvent::Bookmark(bookmark)) => (bookmark.metadata.resource_version, None),
                Ok(WatchEvent::Error(status)) => return Err(RequestError::Refused(status)),
                // A new connection would bring the same event, and skipping it would leave a wrong copy.
                Err(error) => {
                    self.version = None;
                    return Err(kube::Error::SerdeError(error).into());
                }
            };
            (self.version, self.events) = (Some(version), Some(events));
            if let Some(change) = change {
                return Ok(change);
            }
        }
    }

    async fn list(&mut self) -> Result<Vec<T>, RequestError> {
        // For one node's pods, a second page would have the API server read every pod from storage.
        let smallest = if self.fields.is_some() { LARGEST_PAGE } else { SMALLEST_PAGE };
        let mut all = Vec::new();
        let mut params = ListParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            ..ListParams::default()
        };
        loop {
            match self.start {
                Start::Cached => params = params.match_any(),
                Start::Consistent => {
                    params.limit = Some((all.len() / 8).clamp(smallest, LARGEST_PAGE) as u32)
                }
            }
            let request = self.collection.list(&params).map_err(kube::Error::BuildRequest)?;
            let body = exchange(&self.client, request, DEADLINE).await?;
            let page = decode::page::<T>(&body).map_err(kube::Error::SerdeError)?;
            all.extend(page.items.into_iter().flatten());
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                self.version = Some(page.metadata.resource_version.unwrap_or_default());
                return Ok(all);
            }
        }
    }

    async fn open(&mut self, version: &str) -> Result<Lines, RequestError> {
        let params = WatchParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            timeout: Some(WATCH_SECONDS),
            ..WatchParams::default()
        };
        let request = self.collection.watch(&params, version).map_err(kube::Error::BuildRequest)?;
        let opened = timeout(DEADLINE, self.client.request_stream(request)).await;
        Ok(decode::lines(opened.map_err(|_| RequestError::TimedOut)??))
    }
}

#[cfg(test)]
mod tests {
    use gpu_driver_model::Node;
    use k8s_openapi::api::core::v1;
    use kube::client::Body;

    use super::*;

    /// `?` stands for a byte that is not UTF-8.
    const NODE: &str = r#"{"metadata": {"name": "a", "resourceVersion": "7"}, "odd": "?"}"#;
    const UNREADABLE: &str = r#"{"metadata": {"name": "a", "labels": 1}}"#;

    #[tokio::test]
    async fn failures_are_reported_and_leave_no_wrong_copy() {
        let list = |item| format!(r#"{{"metadata": {{"resourceVersion": "5"}}, "items": [{item}]}}"#);
        let event = |object| format!("{{\"type\": \"MODIFIED\", \"object\": {object}}}\n");
        // A part of the request, the answer, and what the watch then reports.
        let script = [
            ("limit=", 429, "slow down".into(), "slow down"),
            ("limit=", 200, list(UNREADABLE), "a: "),
            ("limit=", 200, list(NODE), "listed 1"),
            ("resourceVersion=5", 200, event(NODE), "applied a"),
            ("resourceVersion=7", 410, "too old".into(), "too old"),
            ("limit=", 200, list(""), "listed 0"),
            ("resourceVersion=5", 200, event(UNREADABLE), "a: "),
            ("limit=", 200, list(NODE), "listed 1"),
            ("resourceVersion=5", 200, "{\"type\": 1}\n".into(), "deserializing"),
            ("limit=", 200, list(NODE), "listed 1"),
        ];
        let mut answers = script.clone().into_iter();
        let server = tower::service_fn(move |request: http::Request<Body>| {
            let (asked, code, body, _) = answers.next().unwrap();
            assert!(request.uri().to_string().contains(asked), "{} lacks {asked}", request.uri());
            async move {
                let body: Vec<_> = body.bytes().map(|byte| if byte == b'?' { 0xff } else { byte }).collect();
                http::Response::builder().status(code).header("retry-after", "1").body(Body::from(body))
            }
        });
        let kind = ApiResource::erase::<v1::Node>(&());
        let mut changes = watch::<Node>(&Client::new(server, ""), &kind, None, "", "").boxed();
        for (_, code, _, expected) in script {
            let reported = match changes.next().await.unwrap() {
                Change::Listed(all) => format!("listed {}", all.len()),
                Change::Applied(node) | Change::Deleted(node) => format!("applied {}", node.name),
                Change::Failed(error) => {
                    assert_eq!(error.code(), (code >= 400).then_some(code), "{error}");
                    assert!(code != 429 || error.retry_after() == Some(Duration::from_secs(1)));
                    error.to_string()
                }
            };
            assert!(reported.contains(expected), "{reported} lacks {expected}");
        }
    }
}
