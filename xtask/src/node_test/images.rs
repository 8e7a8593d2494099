//! Which of NVIDIA's images the user has brought, as exported root file systems.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

/// An image that can be real.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Image {
    Driver,
    /// It never runs. Its NVML and `nvidia-smi` go into the driver's image.
    Mock,
    Toolkit,
    DevicePlugin,
    MigManager,
    VfioManager,
    DraDriver,
    NodeFeatureDiscovery,
}

impl Image {
    const ALL: [Self; 8] = [
        Self::Driver,
        Self::Mock,
        Self::Toolkit,
        Self::DevicePlugin,
        Self::MigManager,
        Self::VfioManager,
        Self::DraDriver,
        Self::NodeFeatureDiscovery,
    ];

    /// The last part of its published name.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Driver => "driver",
            Self::Mock => "nvml-mock",
            Self::Toolkit => "container-toolkit",
            Self::DevicePlugin => "k8s-device-plugin",
            Self::MigManager => "k8s-mig-manager",
            Self::VfioManager => "k8s-driver-manager",
            Self::DraDriver => "dra-driver-nvidia-gpu",
            Self::NodeFeatureDiscovery => "node-feature-discovery",
        }
    }

    pub(super) fn has_stand_in(self) -> bool {
        matches!(self, Self::Driver | Self::Mock | Self::Toolkit | Self::DevicePlugin | Self::VfioManager)
    }

    /// The image whose stand-in is too little for this one's programs, and why.
    fn needs(self) -> Option<(Self, &'static str)> {
        match self {
            Self::Driver | Self::Mock | Self::VfioManager => None,
            Self::Toolkit | Self::DraDriver => {
                Some((Self::Mock, "it calls more of NVML than the stand-in has"))
            }
            Self::DevicePlugin => Some((Self::Toolkit, "its CDI specs call the toolkit's hooks")),
            Self::NodeFeatureDiscovery => Some((Self::DevicePlugin, "it runs beside GPU feature discovery")),
            Self::MigManager => Some((Self::DevicePlugin, "it runs where feature discovery has found MIG")),
        }
    }
}

/// Where each real image is: a tar file, or a folder.
#[derive(Clone, Debug, Default)]
pub(super) struct Images(BTreeMap<Image, PathBuf>);

impl Images {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let read = || {
            let entries = fs::read_dir(fs::canonicalize(folder)?)?;
            Self::of(entries.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?)
        };
        read().with_context(|| format!("read the images in {}", folder.display()))
    }

    fn of(paths: Vec<PathBuf>) -> Result<Self> {
        let names = Image::ALL.map(Image::name).join(", ");
        let advice = format!("name each folder NAME and each archive NAME.tar, with one of {names}");
        let mut images = BTreeMap::new();
        for path in paths {
            let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let name = file.strip_suffix(".tar").unwrap_or(&file);
            let image = Image::ALL.into_iter().find(|image| image.name() == name);
            let image = image.with_context(|| format!("{file:?} is not a known image; {advice}"))?;
            ensure!(images.insert(image, path).is_none(), "there are both {name} and {name}.tar; keep one");
        }
        ensure!(!images.is_empty(), "there are none; {advice}");
        for image in images.keys() {
            if let Some((other, why)) = image.needs().filter(|(other, _)| !images.contains_key(other)) {
                bail!("{} needs {} too, because {why}", image.name(), other.name());
            }
        }
        Ok(Self(images))
    }

    pub(super) fn path(&self, image: Image) -> Option<&Path> {
        self.0.get(&image).map(PathBuf::as_path)
    }

    pub(super) fn is_real(&self, image: Image) -> bool {
        self.0.contains_key(&image)
    }

    pub(super) fn only(&self, wanted: &[Image]) -> Self {
        let mut images = self.clone();
        images.0.retain(|image, _| wanted.contains(image));
        images
    }

    /// What each of `used` is in a run.
    pub(super) fn describe(&self, used: &[Image]) -> String {
        let kind = |image: Image| match (self.is_real(image), image.has_stand_in()) {
            (true, _) => "real",
            (false, true) => "stand-in",
            (false, false) => "left out",
        };
        let list = |heading: &str| {
            let names: Vec<_> = used.iter().filter(|it| kind(**it) == heading).map(|it| it.name()).collect();
            (!names.is_empty()).then(|| format!("{heading}: {}", names.join(", ")))
        };
        ["real", "stand-in", "left out"].into_iter().filter_map(list).collect::<Vec<_>>().join("; ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(names: &[&str]) -> Result<Images, String> {
        Images::of(names.iter().map(|name| Path::new("/images").join(name)).collect())
            .map_err(|error| error.to_string())
    }

    #[test]
    fn missing_images_fall_back_to_stand_ins() {
        let images = of(&["nvml-mock.tar", "container-toolkit"]).unwrap();
        assert_eq!(images.path(Image::Mock), Some(Path::new("/images/nvml-mock.tar")));
        assert_eq!(
            images.describe(&Image::ALL),
            "real: nvml-mock, container-toolkit; stand-in: driver, k8s-device-plugin, k8s-driver-manager; \
             left out: k8s-mig-manager, dra-driver-nvidia-gpu, node-feature-discovery"
        );
    }

    #[test]
    fn a_folder_that_would_test_less_than_it_seems_to_is_refused() {
        for (names, part) in [
            (&["toolkit.tar"][..], "\"toolkit.tar\" is not a known image"),
            (&["driver.tar.gz"], "with one of driver, nvml-mock"),
            (&["driver", "driver.tar"], "keep one"),
            (&["container-toolkit"], "container-toolkit needs nvml-mock too"),
            (&[], "there are none"),
        ] {
            let error = of(names).unwrap_err();
            assert!(error.contains(part), "{error}");
        }
    }
}
