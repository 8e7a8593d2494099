//! Watching a kind whose CRD may be installed, or removed, at any time.

use std::future::ready;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use gpu_driver_decide::{Input, Schema, Update};
use gpu_driver_node::{Change, RequestError, watch};
use gpu_driver_render::CompanionKind;
use kube::Client;

use crate::kind::api_resource;
use crate::report::Report;

/// A CRD exists a moment before its kind is served.
const BETWEEN_ROUNDS: Duration = Duration::from_secs(1);

/// Watches the CRD while the kind is absent, and the kind while it is there. So its absence costs no request.
pub(crate) fn while_installed(
    client: &Client,
    kind: CompanionKind,
    namespace: &str,
) -> BoxStream<'static, Result<Report, RequestError>> {
    let (client, namespace) = (client.clone(), namespace.to_owned());
    let round = move || {
        let pause =
            stream::once(async { tokio::time::sleep(BETWEEN_ROUNDS).await }).flat_map(|()| stream::empty());
        until_installed(&client, kind).chain(until_removed(&client, kind, &namespace)).chain(pause)
    };
    stream::repeat_with(round).flatten().boxed()
}

fn until_installed(
    client: &Client,
    kind: CompanionKind,
) -> impl Stream<Item = Result<Report, RequestError>> + use<> {
    let (group, plural) = kind.resource();
    let crds = api_resource("apiextensions.k8s.io", "v1", "customresourcedefinitions");
    let is_absent = |change: &Change<Schema>| match change {
        Change::Listed(all) => all.is_empty(),
        Change::Applied(_) => false,
        Change::Deleted(_) | Change::Failed(_) => true,
    };
    watch(client, &crds, None, "", &format!("metadata.name={plural}.{group}"))
        .take_while(move |change| ready(is_absent(change)))
        .map(move |change| {
            change.into_update().map(|_| Report { input: Input::NotServed(kind), is_list: true })
        })
}

fn until_removed(
    client: &Client,
    kind: CompanionKind,
    namespace: &str,
) -> impl Stream<Item = Result<Report, RequestError>> + use<> {
    let (group, plural) = kind.resource();
    let input = move |update: Update<_>| Input::Companions(kind, update);
    watch(client, &api_resource(group, "v1", plural), Some(namespace), "", "")
        .take_while(|change| ready(!matches!(change, Change::Failed(error) if error.code() == Some(404))))
        .map(move |change| Ok(Report::new(change.into_update()?, input)))
}
