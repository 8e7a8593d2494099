//! `cargo xtask release`: all that the release workflow does, so that it can also run on any Linux machine.

mod assemble;
mod index;
mod krew;
mod notes;
mod parts;
mod publish;
mod rehearsal;
mod sbom;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::OPERATOR;

use crate::image::Profile;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PLUGIN: &str = "kubectl-gpu_driver";

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(subcommand)]
    step: Step,
    /// Holds `parts/`, with a folder for each platform, and `assets/`, with the files of the release.
    #[arg(long, global = true, default_value = "target/dist")]
    folder: PathBuf,
}

#[derive(clap::Subcommand)]
enum Step {
    /// Check that a tag agrees with the crates, the chart and the changelog, and print the release notes.
    Notes {
        /// Such as v0.2.0.
        tag: String,
    },
    /// Build the parts for this machine's architecture: the image, its SBOM and the plugin.
    Build(Build),
    /// Make the release's files from the parts of all platforms.
    Assemble {
        #[command(flatten)]
        destination: Destination,
        /// The project's page on GitHub, whose releases will hold the plugin's archives.
        #[arg(long, value_name = "URL")]
        homepage: String,
    },
    /// Push the assembled image and chart, with the logins of skopeo and helm.
    Push(Destination),
    /// Package the crates and build each from its package.
    Crates {
        /// Also upload them, with cargo's token. That cannot be undone.
        #[arg(long)]
        publish: bool,
    },
    /// Build, assemble and push to a registry on loopback; then install from there and upgrade a driver.
    Rehearse(Build),
}

#[derive(clap::Args)]
struct Build {
    /// Use unoptimized binaries, which build faster and must not be released.
    #[arg(long)]
    unoptimized: bool,
}

impl Build {
    fn profile(&self) -> Profile {
        if self.unoptimized { Profile::Dev } else { Profile::Release }
    }
}

#[derive(clap::Args)]
struct Destination {
    /// Where the image and the chart go, such as registry.example.com/gpu.
    #[arg(long)]
    registry: Registry,
}

/// A registry's host, with the path below it.
#[derive(Clone, Debug)]
struct Registry(String);

impl FromStr for Registry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_allowed = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit() || ".-_:".contains(it);
        let is_valid = text.split('/').all(|part| !part.is_empty() && part.chars().all(is_allowed));
        is_valid.then(|| Self(text.into())).ok_or_else(|| {
            "write it in lower case, without a scheme or a final slash, as in registry.example.com/gpu".into()
        })
    }
}

impl Registry {
    fn image(&self) -> String {
        format!("{}/{OPERATOR}:{VERSION}", self.0)
    }

    /// Apart from the image, which has the same name and tag.
    fn charts(&self) -> String {
        format!("oci://{}/charts", self.0)
    }
}

/// Where the steps leave their files for each other.
struct Layout {
    parts: PathBuf,
    assets: PathBuf,
}

impl Layout {
    fn new(folder: &Path) -> Result<Self> {
        let folder = std::path::absolute(folder)?;
        Ok(Self { parts: folder.join("parts"), assets: folder.join("assets") })
    }

    fn image(&self) -> PathBuf {
        self.assets.join(format!("{OPERATOR}-{VERSION}-image.tar"))
    }

    /// As helm names it.
    fn chart(&self) -> PathBuf {
        self.assets.join(format!("{OPERATOR}-{VERSION}.tgz"))
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let layout = Layout::new(&options.folder)?;
    match &options.step {
        Step::Notes { tag } => notes::print(tag),
        Step::Build(build) => parts::build(&layout, build.profile()),
        Step::Assemble { destination, homepage } => assemble::run(&layout, &destination.registry, homepage),
        Step::Push(destination) => publish::push(&layout, &destination.registry, publish::Transport::Tls),
        Step::Crates { publish } => publish::crates(*publish),
        Step::Rehearse(build) => rehearsal::run(build.profile()),
    }
}

/// Runs a program to its end, and returns its standard output.
fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {program}; is it installed?"))?;
    ensure!(output.status.success(), "{command:?} ended with {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registry_is_a_host_and_a_path_in_lower_case() {
        assert_eq!("127.0.0.1:5000/a".parse::<Registry>().unwrap().charts(), "oci://127.0.0.1:5000/a/charts");
        for wrong in ["", "https://r.example", "r.example/Team", "r.example/", "r.example/\"a\""] {
            assert!(wrong.parse::<Registry>().is_err(), "{wrong}");
        }
    }
}
