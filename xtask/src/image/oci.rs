//! Writing an image as an OCI archive. The same files always give the same bytes.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

pub(crate) const PATH: &str = "PATH=/usr/bin:/bin";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";

enum Entry {
    Directory,
    File { content: Vec<u8>, mode: u32 },
    Link(PathBuf),
}

/// The files of an image, by their path without the leading slash.
#[derive(Default)]
pub(crate) struct Layer(BTreeMap<PathBuf, Entry>);

impl Layer {
    /// Everything below `root`, with links kept as links.
    pub(crate) fn from_directory(root: &Path) -> Result<Self> {
        let mut layer = Self::default();
        let mut directories = vec![root.to_owned()];
        while let Some(directory) = directories.pop() {
            for entry in fs::read_dir(&directory).with_context(|| format!("list {}", directory.display()))? {
                let path = entry?.path();
                if path.is_symlink() {
                    layer.insert(path.strip_prefix(root)?, Entry::Link(path.read_link()?));
                } else if path.is_dir() {
                    directories.push(path);
                } else {
                    layer.copy(&path, path.strip_prefix(root)?)?;
                }
            }
        }
        Ok(layer)
    }

    /// Adds the content of `source`, following links.
    pub(crate) fn copy(&mut self, source: &Path, path: &Path) -> Result<()> {
        let content = fs::read(source).with_context(|| format!("read {}", source.display()))?;
        let mode = if source.metadata()?.permissions().mode() & 0o100 == 0 { 0o644 } else { 0o755 };
        self.insert(path.strip_prefix("/").unwrap_or(path), Entry::File { content, mode });
        Ok(())
    }

    pub(crate) fn add_empty(&mut self, path: &Path) {
        self.insert(path, Entry::File { content: Vec::new(), mode: 0o644 });
    }

    pub(crate) fn add_link(&mut self, path: &Path, target: &Path) {
        self.insert(path, Entry::Link(target.to_owned()));
    }

    fn insert(&mut self, path: &Path, entry: Entry) {
        let parents = path.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty());
        self.0.extend(parents.map(|parent| (parent.to_owned(), Entry::Directory)));
        self.0.insert(path.to_owned(), entry);
    }

    pub(crate) fn to_tar(&self) -> Result<Vec<u8>> {
        let mut tar = Builder::new(Vec::new());
        for (path, entry) in &self.0 {
            match entry {
                Entry::Directory => {
                    tar.append_data(&mut header(EntryType::Directory, 0o755, 0), path, io::empty())
                }
                Entry::File { content, mode } => {
                    tar.append_data(&mut header(EntryType::Regular, *mode, content.len()), path, &content[..])
                }
                Entry::Link(target) => {
                    tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)
                }
            }?;
        }
        Ok(tar.into_inner()?)
    }
}

/// How a layer is stored.
#[derive(Clone, Copy)]
pub(crate) enum Packing {
    Gzip,
    /// Larger, and much faster to import on an emulated CPU.
    Plain,
}

/// The archive of an image called `name`, which has the form `repository:tag`.
pub(crate) fn archive(name: &str, layer: &Layer, entrypoint: &str, packing: Packing) -> Result<Vec<u8>> {
    archive_for(architecture(), name, layer, entrypoint, packing)
}

pub(crate) fn archive_for(
    architecture: &str,
    name: &str,
    layer: &Layer,
    entrypoint: &str,
    packing: Packing,
) -> Result<Vec<u8>> {
    let config = json!({ "Entrypoint": [entrypoint], "Env": [PATH] });
    archive_of(architecture, name, vec![layer.to_tar()?], config, packing)
}

/// `layers` are tar files, the lowest first.
pub(crate) fn archive_of(
    architecture: &str,
    name: &str,
    layers: Vec<Vec<u8>>,
    config: Value,
    packing: Packing,
) -> Result<Vec<u8>> {
    let Some((_, tag)) = name.rsplit_once(':').filter(|(_, tag)| !tag.is_empty() && !tag.contains('/'))
    else {
        bail!("the image name {name:?} has no tag; write it as REPOSITORY:TAG");
    };
    let diff_ids: Vec<_> = layers.iter().map(|tar| digest(tar)).collect();
    let pack = |tar: Vec<u8>| match packing {
        Packing::Plain => Ok((LAYER.to_owned(), tar)),
        Packing::Gzip => {
            let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
            gzip.write_all(&tar)?;
            Ok((format!("{LAYER}+gzip"), gzip.finish()?))
        }
    };
    let packed = layers.into_iter().map(pack).collect::<Result<Vec<_>>>()?;

    let mut files = Layer::default();
    let mut add = |path: &str, content| files.insert(Path::new(path), Entry::File { content, mode: 0o644 });
    let mut blob = |media_type: &str, content: Vec<u8>| {
        let digest = digest(&content);
        let descriptor = json!({ "mediaType": media_type, "digest": digest, "size": content.len() });
        add(&format!("blobs/{}", digest.replace(':', "/")), content);
        descriptor
    };
    let bytes = |value: Value| value.to_string().into_bytes();

    let config = json!({
        "architecture": architecture,
        "os": "linux",
        "config": config,
        "rootfs": { "type": "layers", "diff_ids": diff_ids },
    });
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": blob("application/vnd.oci.image.config.v1+json", bytes(config)),
        "layers": packed.into_iter().map(|(kind, content)| blob(&kind, content)).collect::<Value>(),
    });
    let mut manifest = blob(MANIFEST, bytes(manifest));
    manifest["annotations"] =
        json!({ "io.containerd.image.name": name, "org.opencontainers.image.ref.name": tag });
    add("index.json", bytes(json!({ "schemaVersion": 2, "manifests": [manifest] })));
    add("oci-layout", bytes(json!({ "imageLayoutVersion": "1.0.0" })));
    files.to_tar()
}

pub(crate) fn digest(content: &[u8]) -> String {
    Sha256::digest(content).iter().fold("sha256:".to_owned(), |text, byte| format!("{text}{byte:02x}"))
}

pub(crate) fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn unpack(tar: impl Read) -> BTreeMap<String, Vec<u8>> {
        let read = |entry: io::Result<tar::Entry<'_, _>>| {
            let (mut entry, mut content) = (entry.unwrap(), Vec::new());
            entry.read_to_end(&mut content).unwrap();
            (entry.path().unwrap().display().to_string(), content)
        };
        tar::Archive::new(tar).entries().unwrap().map(read).collect()
    }

    #[test]
    fn the_index_leads_by_digest_to_the_files() {
        let mut layer = Layer::default();
        layer.insert(Path::new("usr/bin/tool"), Entry::File { content: b"hello".into(), mode: 0o755 });
        let bytes = archive("localhost:5000/tool:v1", &layer, "/usr/bin/tool", Packing::Gzip).unwrap();
        let files = unpack(&bytes[..]);
        let blob = |descriptor: &Value| {
            let content =
                &files[&format!("blobs/{}", descriptor["digest"].as_str().unwrap().replace(':', "/"))];
            assert_eq!(
                (&descriptor["digest"], &descriptor["size"]),
                (&json!(digest(content)), &json!(content.len()))
            );
            content
        };

        let index: Value = serde_json::from_slice(&files["index.json"]).unwrap();
        assert_eq!(index["manifests"][0]["annotations"]["org.opencontainers.image.ref.name"], "v1");
        let manifest: Value = serde_json::from_slice(blob(&index["manifests"][0])).unwrap();
        let image = unpack(flate2::read::GzDecoder::new(&blob(&manifest["layers"][0])[..]));
        assert_eq!(image["usr/bin/tool"], b"hello");
        assert_eq!(bytes, archive("localhost:5000/tool:v1", &layer, "/usr/bin/tool", Packing::Gzip).unwrap());
    }

    #[test]
    fn a_name_without_a_tag_is_refused() {
        let error = archive("localhost:5000/tool", &Layer::default(), "/tool", Packing::Gzip).unwrap_err();
        assert!(error.to_string().contains("REPOSITORY:TAG"), "{error}");
    }
}
