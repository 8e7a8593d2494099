//! The resources that Helm would delete, since the new manifest of their release lacks them.

use gpu_driver_decide::ResourceKind;
use jiff::Timestamp;
use kube::Client;
use kube::api::ListParams;
use serde_json::Value;

use crate::fetch::{Collection, name_of};
use crate::migrate::release::{KEEP, OURS, is_from_chart, release_of};
use crate::{Error, Manifest};

/// Each as it is once its deletion has begun. There are none unless `manifest` is a whole release of our chart.
pub(super) async fn find(client: &Client, manifest: &Manifest) -> Result<Vec<Value>, Error> {
    let objects = manifest.objects();
    let operator = objects.iter().find(|it| it["kind"] == "Deployment" && is_from_chart(it, OURS));
    let Some(release) =
        operator.and_then(|it| it["metadata"]["labels"]["app.kubernetes.io/instance"].as_str())
    else {
        return Ok(Vec::new());
    };
    let is_dropped = |live: &Value| {
        let stays = objects.iter().any(|it| it["kind"] == live["kind"] && name_of(it) == name_of(live));
        !stays && release_of(live) == Some(release) && live["metadata"]["annotations"][KEEP.0] != KEEP.1
    };
    let mut dropped = Vec::new();
    for kind in ResourceKind::ALL {
        let all = Collection::of(&kind.api(), None).list(client, ListParams::default()).await;
        dropped.extend(
            all.map_err(Error::during(format!("list {}", kind.crd_name())))?.into_iter().filter(is_dropped),
        );
    }
    for resource in &mut dropped {
        resource["metadata"]["deletionTimestamp"] = Timestamp::now().to_string().into();
    }
    Ok(dropped)
}
