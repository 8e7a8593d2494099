//! Joins the images of several architectures under one index, from which each node pulls its own.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::VERSION;
use super::parts::Platform;
use crate::image::oci::digest;
use crate::json::text;

const INDEX: &str = "application/vnd.oci.image.index.v1+json";

/// Writes an OCI layout into the empty `folder`, from one OCI archive for each platform.
pub(super) fn join(images: &[(Platform, PathBuf)], name: &str, folder: &Path) -> Result<()> {
    let blob = |digest: &Value| folder.join("blobs").join(text(digest).replace(':', "/"));
    let mut manifests = Vec::new();
    for (platform, archive) in images {
        // Blobs are named by their content, so only index.json is overwritten.
        let unpacked = File::open(archive).and_then(|file| tar::Archive::new(file).unpack(folder));
        unpacked.with_context(|| format!("unpacking {}", archive.display()))?;
        let entry = read(&folder.join("index.json"))?["manifests"][0].take();
        let config = read(&blob(&read(&blob(&entry["digest"]))?["config"]["digest"]))?;
        let built_for = text(&config["architecture"]);
        ensure!(
            built_for == platform.architecture,
            "{} is for {built_for}, not for {platform}",
            archive.display()
        );
        manifests.push(json!({
            "mediaType": entry["mediaType"], "digest": entry["digest"], "size": entry["size"],
            "platform": {"os": platform.os, "architecture": platform.architecture},
        }));
    }

    let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests}).to_string();
    let entry = json!({
        "mediaType": INDEX, "digest": digest(index.as_bytes()), "size": index.len(),
        "annotations": {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": VERSION},
    });
    fs::write(blob(&entry["digest"]), index)?;
    Ok(fs::write(folder.join("index.json"), json!({"schemaVersion": 2, "manifests": [entry]}).to_string())?)
}

pub(super) fn read(file: &Path) -> Result<Value> {
    let content = fs::read(file).with_context(|| format!("reading {}", file.display()))?;
    serde_json::from_slice(&content).with_context(|| format!("{} is not JSON", file.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::oci::{Layer, Packing, archive_for};

    fn image(folder: &Path, built_for: &str, filed_under: &str) -> (Platform, PathBuf) {
        let file = folder.join(built_for);
        fs::write(&file, archive_for(built_for, "a:1", &Layer::default(), "/a", Packing::Gzip).unwrap())
            .unwrap();
        (Platform { os: "linux".into(), architecture: filed_under.into() }, file)
    }

    #[test]
    fn each_platform_of_the_index_leads_to_its_own_image() {
        let (parts, layout) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let architectures = ["amd64", "arm64"];
        join(&architectures.map(|it| image(parts.path(), it, it)), "a:1", layout.path()).unwrap();

        let follow = |entry: &Value| {
            read(&layout.path().join("blobs").join(text(&entry["digest"]).replace(':', "/"))).unwrap()
        };
        let index = follow(&read(&layout.path().join("index.json")).unwrap()["manifests"][0]);
        for (position, architecture) in architectures.into_iter().enumerate() {
            let entry = &index["manifests"][position];
            assert_eq!(entry["platform"]["architecture"], architecture);
            assert_eq!(follow(&follow(entry)["config"])["architecture"], architecture);
        }
    }

    #[test]
    fn an_image_in_another_architectures_folder_is_refused() {
        let (parts, layout) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let error = join(&[image(parts.path(), "amd64", "arm64")], "a:1", layout.path()).unwrap_err();
        assert!(error.to_string().ends_with("is for amd64, not for linux-arm64"), "{error}");
    }
}
