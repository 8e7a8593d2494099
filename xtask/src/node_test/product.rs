//! Which version of the chart and the programs a guest gets.

use std::path::PathBuf;

use anyhow::{Context, Result};
use gpu_driver_lab::{OPERATOR, chart_folder};

use crate::compat::Checkout;
use crate::image::{self, Profile};

const STAND_IN: &str = "stand-in";

pub(crate) struct Product {
    pub(super) chart: PathBuf,
    pub(super) is_current: bool,
    pub(super) profile: Profile,
    /// Those that go into the image.
    pub(super) programs: Vec<PathBuf>,
    /// For NVIDIA's toolkit and device plugin. It knows how its own release starts them.
    pub(super) stand_in: PathBuf,
}

impl Product {
    pub(crate) fn current(profile: Profile) -> Result<Self> {
        let programs = image::compile(&image::BINARIES, profile)?;
        let stand_in = image::compile(&[STAND_IN], profile)?.pop().context("the stand-in was not built")?;
        Ok(Self { chart: chart_folder(), is_current: true, profile, programs, stand_in })
    }

    /// It is not optimized.
    pub(crate) fn released(commit: &str) -> Result<Self> {
        let release = Checkout::export(commit)?;
        let programs =
            [OPERATOR, "driver-manager", "nvidia-validator"].map(|name| release.build_program(name));
        let (chart, programs) =
            (release.root.join("charts").join(OPERATOR), programs.into_iter().collect::<Result<_>>()?);
        Ok(Self {
            chart,
            is_current: false,
            profile: Profile::Dev,
            programs,
            stand_in: release.build_program(STAND_IN)?,
        })
    }

    pub(super) fn program(&self, name: &str) -> Result<&PathBuf> {
        self.programs
            .iter()
            .find(|path| path.ends_with(name))
            .with_context(|| format!("{name} was not built"))
    }
}
