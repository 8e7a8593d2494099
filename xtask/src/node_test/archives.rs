//! The images that a guest imports, made of exported root file systems and of what `build.sh` has built.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::images::{Image, Images};
use super::{DRIVER_VERSIONS, Product, REPOSITORY, Suite, TAG};
use crate::image;
use crate::image::oci::{self, Layer, Packing};

pub(super) const WORKLOAD: &str = "workload";
/// The same files, with `NVIDIA_VISIBLE_DEVICES=all` as CUDA's images have it.
pub(super) const GREEDY_WORKLOAD: &str = "greedy-workload";

/// The folders of all of NVIDIA's images.
const PATH: &str = "PATH=/work:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/busybox";
const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";

pub(super) fn image_name(image: &str) -> String {
    format!("{REPOSITORY}/{image}:{TAG}")
}

pub(super) fn driver_image(version: &str) -> String {
    format!("{REPOSITORY}/driver:{version}-debian12")
}

/// Importing is slow on an emulated CPU, so a guest gets only the images of its suite.
pub(super) fn write(folder: &Path, suite: Suite, images: &Images, product: &Product) -> Result<()> {
    let target = fresh(folder.join("root/images"))?;
    let built = |name: &str| Layer::from_directory(&folder.join("images").join(name))?.to_tar();
    let mock = images.path(Image::Mock).map(|path| Mock::find(path, folder)).transpose()?;
    let add = |name: String, mut layers: Vec<Vec<u8>>, config: Value| {
        layers.extend(mock.is_some().then(Mock::configuration).transpose()?);
        let archive = oci::archive_of(oci::architecture(), &name, layers, config, Packing::Plain)?;
        anyhow::Ok(fs::write(target.join(format!("{}.tar", name.replace(['/', ':'], "-"))), archive)?)
    };

    let operator = json!({"Entrypoint": [image::ENTRYPOINT], "Env": [oci::PATH]});
    add(
        image_name("gpu-driver-operator"),
        vec![image::files_of(&product.programs, product.profile)?.to_tar()?],
        operator,
    )?;
    add(image_name("pause"), vec![built("pause")?], json!({"Entrypoint": ["/pause"]}))?;
    add(image_name(WORKLOAD), vec![built(WORKLOAD)?], json!({"Env": [PATH]}))?;
    let greedy = json!({"Env": [PATH, "NVIDIA_VISIBLE_DEVICES=all"]});
    add(image_name(GREEDY_WORKLOAD), vec![built(WORKLOAD)?], greedy)?;

    for &image in suite.images() {
        match (image, images.path(image)) {
            (Image::Driver, export) => {
                let base = match export {
                    Some(export) => vec![exported(export)?, built("installer")?],
                    None => vec![built("driver")?],
                };
                for version in &DRIVER_VERSIONS[..suite.driver_versions()] {
                    let mut layers = base.clone();
                    layers.push(built(&format!("driver-{version}"))?);
                    layers.extend(mock.as_ref().map(|mock| mock.files(version, suite)).transpose()?);
                    let mut config = lost_settings(image);
                    config.push(format!("DRIVER_VERSION={version}"));
                    add(driver_image(version), layers, json!({"Env": config}))?;
                }
            }
            (Image::Mock, _) => {}
            (_, None) if !image.has_stand_in() => {}
            (_, export) => {
                let files = export.map_or_else(|| built(image.name()), exported)?;
                add(image_name(image.name()), vec![files], json!({"Env": lost_settings(image)}))?;
            }
        }
    }
    Ok(())
}

/// The variables of an image's Dockerfile, which an export lacks. Our pods name their commands themselves.
fn lost_settings(image: Image) -> Vec<String> {
    let own: &[&str] = match image {
        Image::Driver => &[
            "NVIDIA_VISIBLE_DEVICES=void",
            "TARGETARCH=amd64",
            "DRIVER_TYPE=passthrough",
            "DRIVER_BRANCH=550",
        ],
        Image::Mock | Image::VfioManager | Image::NodeFeatureDiscovery => &[],
        Image::Toolkit => &["NVIDIA_VISIBLE_DEVICES=void", "NVIDIA_DRIVER_CAPABILITIES=utility"],
        Image::DevicePlugin => &["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_DRIVER_CAPABILITIES=compute,utility"],
        Image::MigManager => &[
            "NVIDIA_VISIBLE_DEVICES=all",
            "NVIDIA_DRIVER_CAPABILITIES=utility",
            "NVIDIA_MIG_CONFIG_DEVICES=all",
        ],
        Image::DraDriver => &["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_DRIVER_CAPABILITIES=utility"],
    };
    [PATH, "NVIDIA_DISABLE_REQUIRE=true"].iter().chain(own).map(|&variable| variable.into()).collect()
}

/// An export as one layer, with its modes, links and empty folders.
fn exported(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        if path.is_dir() {
            let mut tar = tar::Builder::new(Vec::new());
            tar.follow_symlinks(false);
            tar.sparse(false);
            tar.append_dir_all(".", path)?;
            return Ok(tar.into_inner()?);
        }
        let tar = fs::read(path)?;
        for entry in tar::Archive::new(&tar[..]).entries()? {
            let entry = entry.ok().context("it is not an uncompressed tar file")?;
            let is_whole_image = entry.path()? == Path::new("manifest.json");
            ensure!(!is_whole_image, "it holds an image's layers; make it with `export`, not `save`");
        }
        Ok(tar)
    };
    read().with_context(|| format!("read {}", path.display()))
}

fn fresh(folder: PathBuf) -> Result<PathBuf> {
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

/// The two files that are taken from the image of NVIDIA's mock NVML.
struct Mock {
    library: PathBuf,
    nvidia_smi: PathBuf,
}

impl Mock {
    fn find(export: &Path, folder: &Path) -> Result<Self> {
        let mut root = export.to_owned();
        if !export.is_dir() {
            root = fresh(folder.join(Image::Mock.name()))?;
            let unpacked = tar::Archive::new(File::open(export)?).unpack(&root);
            unpacked.with_context(|| format!("unpack {}", export.display()))?;
        }
        let file = |folder: &str, start: &str| {
            let mut entries = fs::read_dir(root.join(folder)).into_iter().flatten().flatten();
            let found = entries.find(|entry| entry.file_name().to_string_lossy().starts_with(start));
            found
                .map(|entry| entry.path())
                .with_context(|| format!("{} has no {folder}/{start}", export.display()))
        };
        Ok(Self {
            library: file("usr/local/lib", "libnvidia-ml.so.")?,
            nvidia_smi: file("usr/local/bin", "nvidia-smi")?,
        })
    }

    /// In the places of their stand-ins.
    fn files(&self, version: &str, suite: Suite) -> Result<Vec<u8>> {
        let mut layer = Layer::default();
        layer.copy(&self.library, &Path::new(LIBRARIES).join(format!("libnvidia-ml.so.{version}")))?;
        if suite.takes_real_nvidia_smi() {
            layer.copy(&self.nvidia_smi, Path::new("usr/bin/nvidia-smi"))?;
        }
        layer.to_tar()
    }

    /// The mock looks for its GPUs two folders above itself, wherever it is injected, and makes eight up if it finds
    /// nothing. This link, in every image, has it tell what the loaded module does.
    fn configuration() -> Result<Vec<u8>> {
        let mut layer = Layer::default();
        layer.add_link(Path::new("usr/config/config.yaml"), Path::new("/proc/driver/nvidia/mock-nvml.yaml"));
        layer.to_tar()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn names(tar: &[u8]) -> Vec<String> {
        let mut archive = tar::Archive::new(tar);
        let mut names: Vec<_> =
            archive.entries().unwrap().map(|it| it.unwrap().path().unwrap().display().to_string()).collect();
        names.sort();
        names
    }

    #[test]
    fn an_export_is_a_folder_or_its_archive_but_not_a_saved_image() {
        let folder = tempfile::tempdir().unwrap();
        let (root, archive) = (folder.path().join("root"), folder.path().join("root.tar"));
        fs::create_dir_all(root.join("tmp")).unwrap();
        symlink("/nowhere", root.join("sh")).unwrap();
        fs::write(&archive, exported(&root).unwrap()).unwrap();
        assert_eq!(names(&exported(&archive).unwrap()), ["./", "sh", "tmp"]);

        fs::write(root.join("manifest.json"), "[]").unwrap();
        fs::write(&archive, exported(&root).unwrap()).unwrap();
        assert!(format!("{:#}", exported(&archive).unwrap_err()).contains("not `save`"));
        fs::write(&archive, "text").unwrap();
        assert!(format!("{:#}", exported(&archive).unwrap_err()).contains("not an uncompressed tar"));
    }
}
