//! Reading lists and watch events, so that an object which cannot be read in full affects no other.

use futures::stream::BoxStream;
use futures::{AsyncBufRead, AsyncBufReadExt, StreamExt};
use gpu_driver_model::json;
use kube::api::{ListMeta, WatchEvent};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::request::text;

pub(crate) type Lines = BoxStream<'static, std::io::Result<String>>;

#[derive(Deserialize)]
pub(crate) struct Page<T> {
    pub(crate) metadata: ListMeta,
    pub(crate) items: Option<Vec<T>>,
}

pub(crate) fn page<T: DeserializeOwned>(body: &str) -> serde_json::Result<Page<T>> {
    serde_json::from_str(body).or_else(|_| {
        let Page::<&RawValue> { metadata, items } = serde_json::from_str(body)?;
        let items = items.into_iter().flatten().map(|item| json::read(item.get()));
        Ok(Page { metadata, items: Some(items.collect::<Result<_, _>>()?) })
    })
}

pub(crate) fn event<T: DeserializeOwned>(line: &str) -> serde_json::Result<WatchEvent<T>> {
    serde_json::from_str(line).or_else(|_| {
        Ok(match serde_json::from_str::<WatchEvent<&RawValue>>(line)? {
            WatchEvent::Added(object) => WatchEvent::Added(json::read(object.get())?),
            WatchEvent::Modified(object) => WatchEvent::Modified(json::read(object.get())?),
            WatchEvent::Deleted(object) => WatchEvent::Deleted(json::read(object.get())?),
            WatchEvent::Bookmark(bookmark) => WatchEvent::Bookmark(bookmark),
            WatchEvent::Error(status) => WatchEvent::Error(status),
        })
    })
}

/// The lines of a watch, one for each event. A connection that is cut just ends them: the watch resumes.
pub(crate) fn lines(body: impl AsyncBufRead + Send + 'static) -> Lines {
    let next = |mut body: std::pin::Pin<Box<_>>| async move {
        let mut line = Vec::new();
        match AsyncBufReadExt::read_until(&mut body, b'\n', &mut line).await {
            Ok(_) => line.ends_with(b"\n").then(|| (Ok(text(line)), body)),
            Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => None,
            Err(error) => Some((Err(error), body)),
        }
    };
    futures::stream::unfold(Box::pin(body), next).boxed()
}
