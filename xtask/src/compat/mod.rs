//! Checks that what was written against the release still works.

mod checkout;
mod command_line;
mod environment;
mod libraries;
mod metrics;
mod rustdoc;
mod schema;
mod surface;
mod upgrade;

use std::fs;

use anyhow::{Context, Result, ensure};

use checkout::Checkout;
use surface::Surface;

const RELEASE: &str = "7b43ec6ec3f1eb87736b32fed4ee8955dfee8816";
/// The release's surface. It is committed so that CI needs neither git history nor a second build.
const LISTING: &str = "xtask/src/compat/released.txt";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Leave out the libraries and the upgrades, and trust the committed listing of the release.
    #[arg(long)]
    quick: bool,
    /// Only write that listing anew, from the released commit.
    #[arg(long, conflicts_with = "quick")]
    write_listing: bool,
    /// Only upgrade from the release's operator and chart: in every way, or in those with this in their name.
    #[arg(long, value_name = "NAME", num_args = 0..=1, default_missing_value = "", conflicts_with_all = ["quick", "write_listing"])]
    upgrades: Option<String>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if let Some(filter) = &options.upgrades {
        return upgrade::check(filter);
    }
    let listing = gpu_driver_lab::workspace_root().join(LISTING);
    if options.write_listing {
        let released = Surface::of(&Checkout::export(RELEASE)?)?;
        return fs::write(&listing, released.to_string()).with_context(|| format!("writing {LISTING}"));
    }

    let listed = Surface::parse(&fs::read_to_string(&listing).with_context(|| format!("reading {LISTING}"))?);
    let current = Checkout::current();
    Surface::of(&current)?.keeps(&listed)?;
    println!("Every CRD field, chart value, flag, variable and metric of the release is still there.");
    if options.quick {
        return Ok(());
    }

    let release = Checkout::export(RELEASE)?;
    ensure!(
        Surface::of(&release)? == listed,
        "{LISTING} does not describe {RELEASE}; run `cargo xtask compat --write-listing`"
    );
    println!("{LISTING} describes the released commit.");
    libraries::check(&release, &current)?;
    println!("The libraries are compatible with the release.");
    upgrade::check("")?;
    println!("Upgrading from the release starts and restarts no pod.");
    Ok(())
}
