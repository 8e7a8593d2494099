//! What must be built on each platform's own machine.

use std::fmt;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::OPERATOR;

use super::{Layout, PLUGIN, VERSION, sbom};
use crate::image::{self, Profile, oci};

pub(super) const IMAGE: &str = "image.tar";
pub(super) const SBOM: &str = "sbom.cdx.json";

/// In Go's words, which registries and krew use.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Platform {
    pub(super) os: String,
    pub(super) architecture: String,
}

impl Platform {
    pub(super) fn of_this_machine() -> Self {
        Self { os: "linux".into(), architecture: oci::architecture().into() }
    }

    /// The others have only the plugin.
    pub(super) fn has_image(&self) -> bool {
        self.os == "linux"
    }

    pub(super) fn part(&self, layout: &Layout, name: &str) -> PathBuf {
        layout.parts.join(self.to_string()).join(name)
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.os, self.architecture)
    }
}

pub(super) fn build(layout: &Layout, profile: Profile) -> Result<()> {
    let platform = Platform::of_this_machine();
    let image = image::build(&format!("localhost/{OPERATOR}:{VERSION}"), profile)?;
    let bill = sbom::of_image(&image::compile(&image::BINARIES, profile)?)?;
    let plugin = image::compile(&[PLUGIN], profile)?.pop().context("cargo has built no plugin")?;
    let plugin = if profile == Profile::Dev { image::stripped(&plugin)? } else { plugin };

    let folder = layout.parts.join(platform.to_string());
    fs::create_dir_all(&folder).with_context(|| format!("creating {}", folder.display()))?;
    fs::write(folder.join(IMAGE), image)?;
    fs::write(folder.join(SBOM), format!("{bill:#}\n"))?;
    fs::copy(plugin, folder.join(PLUGIN))?;
    println!("Built {}.", folder.display());
    Ok(())
}

/// The platforms that have a folder of parts, each of which must be complete.
pub(super) fn platforms(layout: &Layout) -> Result<Vec<Platform>> {
    let advice = || format!("{} lacks parts: run `cargo xtask release build` first", layout.parts.display());
    let mut platforms = Vec::new();
    for entry in fs::read_dir(&layout.parts).with_context(advice)? {
        let name = entry?.file_name().display().to_string();
        let (os, architecture) = name
            .split_once('-')
            .with_context(|| format!("{name} in {} is not named like linux-amd64", layout.parts.display()))?;
        let platform = Platform { os: os.into(), architecture: architecture.into() };
        let due: &[&str] = if platform.has_image() { &[PLUGIN, IMAGE, SBOM] } else { &[PLUGIN] };
        for part in due.iter().map(|name| platform.part(layout, name)) {
            ensure!(part.is_file(), "{} is missing: build the parts of {platform} again", part.display());
        }
        platforms.push(platform);
    }
    ensure!(platforms.iter().any(Platform::has_image), advice());
    platforms.sort();
    Ok(platforms)
}
