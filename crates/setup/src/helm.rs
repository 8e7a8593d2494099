//! Helm's record of one revision of a release, which it keeps in a Secret.

use std::io::{Read, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use gpu_driver_node::{RequestError, send};
use kube::Client;
use kube::api::{ListParams, PostParams};
use kube::core::Request;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::Error;

/// Helm stores at most 1 MiB, which unpacks to a few.
const LARGEST_RECORD: u64 = 64 << 20;

/// The record in one of Helm's Secrets. It is JSON, gzipped, and in base64 once for Helm and once for the Secret.
pub fn helm_record(secret: &Value) -> Option<Value> {
    let stored = BASE64_STANDARD.decode(secret["data"]["release"].as_str()?).ok()?;
    let (packed, mut json) = (BASE64_STANDARD.decode(stored).ok()?, Vec::new());
    GzDecoder::new(&*packed).take(LARGEST_RECORD).read_to_end(&mut json).ok()?;
    serde_json::from_slice(&json).ok()
}

fn as_deployed(secret: &Value) -> Option<Value> {
    let mut record = helm_record(secret)?;
    let info = record.get_mut("info")?.as_object_mut()?;
    info.insert("status".into(), "deployed".into());
    info.insert("description".into(), "Uninstall refused".into());
    info.remove("deleted");
    let mut packer = GzEncoder::new(Vec::new(), Compression::default());
    packer.write_all(record.to_string().as_bytes()).ok()?;

    let mut secret = secret.clone();
    secret["data"]["release"] = BASE64_STANDARD.encode(BASE64_STANDARD.encode(packer.finish().ok()?)).into();
    secret["metadata"]["labels"]["status"] = "deployed".into();
    Some(secret)
}

/// Marks a release as deployed again, after its uninstall hook has refused. Helm would leave it `uninstalling`, and
/// not upgrade it.
pub async fn call_off_uninstall(client: &Client, namespace: &str, release: &str) -> Result<(), Error> {
    let secrets = Request::new(format!("/api/v1/namespaces/{namespace}/secrets"));
    let restore = async {
        let selection = ListParams::default().labels("owner=helm,status=uninstalling");
        let list: Value = send(client, secrets.list(&selection)).await?;
        let all = list["items"].as_array().into_iter().flatten();
        for secret in all.filter(|it| it["metadata"]["labels"]["name"] == release).filter_map(as_deployed) {
            let name = secret["metadata"]["name"].as_str().unwrap_or_default();
            let request = secrets.replace(name, &PostParams::default(), secret.to_string().into());
            send::<IgnoredAny>(client, request).await?;
        }
        Ok::<_, RequestError>(())
    };
    restore.await.map_err(Error::while_trying_to(format!("mark the Helm release {release} as deployed")))
}
