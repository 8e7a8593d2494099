//! Reading single objects and lists, for commands that make do with what they may see.

mod edits;

use std::time::Duration;

use gpu_driver_node::{RequestError, send};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use kube::Client;
use kube::api::{ApiResource, DynamicObject, GetParams, ListParams};
use kube::core::{Request, Status};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::Error;

const PAGE_SIZE: u32 = 500;
const DEADLINE: Duration = Duration::from_secs(25);

/// The objects of one kind, in one namespace or in all.
pub(crate) struct Collection(pub(crate) Request);

#[derive(Deserialize)]
struct Page {
    #[serde(default)]
    metadata: Value,
    items: Vec<Box<RawValue>>,
}

impl Collection {
    /// A kind of version `v1`. The core group is empty.
    pub(crate) fn v1(group: &str, plural: &str, namespace: Option<&str>) -> Self {
        Self::of(&gpu_driver_watch::api_resource(group, "v1", plural), namespace)
    }

    pub(crate) fn of(kind: &ApiResource, namespace: Option<&str>) -> Self {
        Self(Request::new(<DynamicObject as kube::Resource>::url_path(kind, namespace)))
    }

    pub(crate) fn crds() -> Self {
        Self::v1("apiextensions.k8s.io", "customresourcedefinitions", None)
    }

    /// `None` if there is no such object.
    pub(crate) async fn get(&self, client: &Client, name: &str) -> Result<Option<Value>, RequestError> {
        match send(client, self.0.get(name, &GetParams::default())).await {
            Err(error) if error.code() == Some(404) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// A kind that the cluster does not have has no objects.
    pub(crate) async fn list<T: DeserializeOwned>(
        &self,
        client: &Client,
        selection: ListParams,
    ) -> Result<Vec<T>, RequestError> {
        self.list_trimmed(client, selection, Some).await
    }

    /// Lists page by page, so that only what `trim` keeps of a large cluster is held in memory.
    pub(crate) async fn list_trimmed<T: DeserializeOwned>(
        &self,
        client: &Client,
        selection: ListParams,
        mut trim: impl FnMut(T) -> Option<T>,
    ) -> Result<Vec<T>, RequestError> {
        let (mut all, mut selection) = (Vec::new(), selection.limit(PAGE_SIZE));
        loop {
            let page: Page = match send(client, self.0.list(&selection)).await {
                Err(error) if error.code() == Some(404) => return Ok(all),
                answer => answer?,
            };
            for item in page.items {
                let object = gpu_driver_model::json::read(item.get()).map_err(kube::Error::SerdeError)?;
                all.extend(trim(object));
            }
            match text(&page.metadata["continue"]) {
                "" => return Ok(all),
                token => selection = selection.continue_token(token),
            }
        }
    }
}

/// Anyone may ask this, so it tells a cluster that is out of reach from rights that are missing.
pub(crate) async fn server_version(client: &Client) -> Result<String, Error> {
    match send::<Value>(client, Request::new("").get("version", &GetParams::default())).await {
        Err(error) if error.code() == Some(403) => Ok("unknown".into()),
        answer => {
            Ok(text(&answer.map_err(Error::during("read the cluster's version"))?["gitVersion"]).into())
        }
    }
}

/// An answer that need not be JSON.
pub(crate) struct Answer {
    pub(crate) body: String,
    /// The time by the API server's clock.
    pub(crate) date: Option<Timestamp>,
}

pub(crate) async fn exchange(
    client: &Client,
    request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
) -> Result<Answer, RequestError> {
    let request = request.map_err(kube::Error::BuildRequest)?;
    let answer = async {
        let (head, body) = client.send(request.map(Into::into)).await?.into_parts();
        let body = String::from_utf8_lossy(&body.collect_bytes().await?).into_owned();
        if !head.status.is_success() {
            let status = serde_json::from_str(&body).unwrap_or_else(|_| Status::failure(body.trim(), ""));
            return Err(RequestError::Refused(status.with_code(head.status.as_u16()).boxed()));
        }
        let date = head.headers.get(http::header::DATE);
        Ok(Answer { body, date: date.and_then(|date| DateTimeParser::new().parse_timestamp(date).ok()) })
    };
    tokio::time::timeout(DEADLINE, answer).await.map_err(|_| RequestError::TimedOut)?
}

/// The string, or an empty one.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The items of an array, or none.
pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn name_of(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}
