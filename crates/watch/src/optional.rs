//! Watching a kind whose CRD may be installed, or removed, at any time.

use std::future::ready;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use gpu_driver_decide::{Input, Schema, Update};
use gpu_driver_model::Named;
use gpu_driver_node::{Change, RequestError, watch};
use kube::Client;
use kube::api::ApiResource;
use serde::de::DeserializeOwned;

use crate::kind::api_resource;
use crate::report::Report;

/// A CRD exists a moment before its kind is served.
const BETWEEN_ROUNDS: Duration = Duration::from_secs(1);

/// Watches the CRD while the kind is absent, and the kind while it is there. So its absence costs no request.
/// `input` is given `None` for that.
pub(crate) fn while_installed<T: Named + DeserializeOwned + Clone + Send + 'static>(
    client: &Client,
    kind: &ApiResource,
    namespace: Option<&str>,
    input: fn(Option<Update<T>>) -> Input,
) -> BoxStream<'static, Result<Report, RequestError>> {
    let (client, kind, namespace) = (client.clone(), kind.clone(), namespace.map(str::to_owned));
    let round = move || {
        let absent = until_installed(&client, &kind)
            .map(move |it| it.map(|()| Report { input: input(None), is_list: true }));
        let present = watch(&client, &kind, namespace.as_deref(), "", "")
            .take_while(|change| ready(!matches!(change, Change::Failed(error) if error.code() == Some(404))))
            .map(move |change| Ok(Report::new(change.into_update()?, |update| input(Some(update)))));
        let pause =
            stream::once(async { tokio::time::sleep(BETWEEN_ROUNDS).await }).flat_map(|()| stream::empty());
        absent.chain(present).chain(pause)
    };
    stream::repeat_with(round).flatten().boxed()
}

fn until_installed(
    client: &Client,
    kind: &ApiResource,
) -> impl Stream<Item = Result<(), RequestError>> + use<> {
    let crds = api_resource("apiextensions.k8s.io", "v1", "customresourcedefinitions");
    let is_absent = |change: &Change<Schema>| match change {
        Change::Listed(all) => all.is_empty(),
        Change::Applied(_) => false,
        Change::Deleted(_) | Change::Failed(_) => true,
    };
    watch(client, &crds, None, "", &format!("metadata.name={}.{}", kind.plural, kind.group))
        .take_while(move |change| ready(is_absent(change)))
        .map(|change| change.into_update().map(drop))
}
