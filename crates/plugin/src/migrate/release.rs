//! Reading Helm's record of a release that holds NVIDIA's operator.

use std::io::Read;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::Value;

use crate::fetch::text;

/// Of NVIDIA's operator: its chart, its container and its `app` label.
pub(super) const NVIDIA: &str = "gpu-operator";
/// Helm stores at most 1 MiB, which unpacks to a few.
const LARGEST_RELEASE: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Release {
    /// Where the record is.
    pub(super) namespace: String,
    pub(super) name: String,
    /// Its chart, if that is another one which includes NVIDIA's. The release may then hold anything besides.
    pub(super) wrapper: Option<String>,
}

#[derive(Deserialize)]
struct Record {
    chart: Chart,
    #[serde(default)]
    manifest: String,
}

#[derive(Deserialize)]
struct Chart {
    metadata: Value,
}

impl Release {
    /// `None` for a release of anything else.
    pub(super) fn in_secret(secret: &Value) -> Option<Self> {
        let record = unpack(text(&secret["data"]["release"]))?;
        let chart = text(&record.chart.metadata["name"]);
        (chart == NVIDIA || has_their_operator(&record.manifest)).then(|| Self {
            namespace: text(&secret["metadata"]["namespace"]).into(),
            name: text(&secret["metadata"]["labels"]["name"]).into(),
            wrapper: (chart != NVIDIA).then(|| chart.into()),
        })
    }
}

/// It is JSON, gzipped, and in base64 once for Helm and once for the Secret.
fn unpack(stored: &str) -> Option<Record> {
    let packed = BASE64_STANDARD.decode(BASE64_STANDARD.decode(stored).ok()?).ok()?;
    let mut json = Vec::new();
    flate2::read::GzDecoder::new(&*packed).take(LARGEST_RELEASE).read_to_end(&mut json).ok()?;
    serde_json::from_slice(&json).ok()
}

/// Whether a Deployment is that of NVIDIA's operator.
pub(super) fn is_theirs(deployment: &Value) -> bool {
    deployment["spec"]["selector"]["matchLabels"]["app"] == NVIDIA
}

fn has_their_operator(manifest: &str) -> bool {
    let mut objects = manifest.split("\n---\n").filter_map(|it| serde_saphyr::from_str::<Value>(it).ok());
    objects.any(|object| object["kind"] == "Deployment" && is_theirs(&object))
}
