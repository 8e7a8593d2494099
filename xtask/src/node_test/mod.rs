//! `cargo xtask node-test`: the chart and the image on a real kernel, containerd and kubelet.

mod archives;
mod disk;
mod guest;
mod images;
mod node;
mod product;
mod startup;
mod steps;
mod trace;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use gpu_driver_lab::{Lab, workspace_root};

use self::guest::Guest;
use self::images::{Image, Images};
use self::node::RealNode;
pub(crate) use self::product::Product;
pub(crate) use self::startup::Startup;
use crate::image::Profile;

const NODE: &str = "gpu-node";
/// No image is ever pulled from here: all are imported when the guest boots.
const REPOSITORY: &str = "localhost";
/// Of every image but the driver's.
const TAG: &str = "test";
/// The image of the last has no digest path.
/// The mock NVML offers only the functions of the branch that it is told.
const DRIVER_VERSIONS: [&str; 4] = ["580.1.0", "580.2.0", "580.3.0", "580.4.0"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Which steps to run, each suite on a new guest [default: all that have their images].
    suites: Vec<Suite>,
    /// A folder with exported root file systems of NVIDIA's images, to run in place of the stand-ins.
    #[arg(long, value_name = "DIR")]
    images: Option<PathBuf>,
    /// Use unoptimized binaries, which build faster and run slower.
    #[arg(long)]
    unoptimized: bool,
    /// After each suite, keep the cluster, and run the lines of standard input on the node until it ends.
    #[arg(long)]
    shell: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// driver-manager and upgrades, with no component deployed.
    Driver,
    /// From the chart to a pod that runs nvidia-smi, with the validator and the launcher.
    Stack,
    /// An XID and a reset, a reboot, and a switch to vfio-pci and back.
    Maintenance,
    /// Building ahead, a compile error, a power cut with no mirror, and an uninstall.
    BuildCache,
    /// Feature discovery, time-slicing and the MIG manager. Needs the image k8s-device-plugin.
    Sharing,
    /// A GPUCluster, and a pod with a claim. Needs the image dra-driver-nvidia-gpu.
    Claims,
}

impl Suite {
    /// On the mock, NVIDIA's nvidia-smi crashes when it is to reset a GPU.
    fn takes_real_nvidia_smi(self) -> bool {
        !matches!(self, Self::Maintenance)
    }

    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    fn images(self) -> &'static [Image] {
        match self {
            Self::Driver => &[Image::Driver],
            Self::Stack | Self::BuildCache => {
                &[Image::Driver, Image::Mock, Image::Toolkit, Image::DevicePlugin]
            }
            Self::Maintenance => {
                &[Image::Driver, Image::Mock, Image::Toolkit, Image::DevicePlugin, Image::VfioManager]
            }
            Self::Sharing => &[
                Image::Driver,
                Image::Mock,
                Image::Toolkit,
                Image::DevicePlugin,
                Image::MigManager,
                Image::NodeFeatureDiscovery,
            ],
            Self::Claims => &[Image::Driver, Image::Mock, Image::DraDriver],
        }
    }

    /// Those of `given` that it runs. The steps of `driver` and `build-cache` read what only the stand-in records.
    fn real_images(self, given: &Images) -> Images {
        given.only(if matches!(self, Self::Driver | Self::BuildCache) { &[] } else { self.images() })
    }

    /// The image that it cannot do without, if that is not among `given`.
    fn lacks(self, given: &Images) -> Option<Image> {
        let needed = match self {
            Self::Driver | Self::Stack | Self::Maintenance | Self::BuildCache => None,
            Self::Sharing => Some(Image::DevicePlugin),
            Self::Claims => Some(Image::DraDriver),
        };
        needed.filter(|image| !given.is_real(*image))
    }

    /// How many of [`DRIVER_VERSIONS`] it installs.
    fn driver_versions(self) -> usize {
        match self {
            Self::Driver => DRIVER_VERSIONS.len(),
            Self::Stack | Self::Claims | Self::BuildCache => 2,
            Self::Sharing | Self::Maintenance => 1,
        }
    }
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run(options: &Options) -> Result<()> {
    let (started, folder) = (Instant::now(), folder());
    let profile = if options.unoptimized { Profile::Dev } else { Profile::Release };
    let given = options.images.as_deref().map(Images::read).transpose()?.unwrap_or_default();
    let suites = choose_suites(&options.suites, &given)?;
    let (product, mut failed) = (Product::current(profile)?, Vec::new());
    disk::build_parts(&folder, &product)?;
    for suite in suites {
        let images = suite.real_images(&given);
        println!("suite {} ({})", suite.name(), images.describe(suite.images()));
        let node = boot(&folder, suite, images, &product).await?;
        let outcome = steps::run(&node, suite, &product).await;
        let logs = folder.join(suite.name());
        node.save_logs(&logs).await;
        if let Err(error) = outcome {
            eprintln!("{error:#}\nthe guest's logs are in {}", logs.display());
            failed.push(suite.name());
        }
        if options.shell {
            offer_shell(&node).await?;
        }
    }
    ensure!(failed.is_empty(), "these suites failed: {}", failed.join(", "));
    println!("passed in {} s", started.elapsed().as_secs());
    Ok(())
}

/// How a GPU became allocatable after the first install, and after an upgrade.
pub(crate) async fn measure(profile: Profile) -> Result<[Startup; 2]> {
    let (folder, product) = (folder(), Product::current(profile)?);
    disk::build_parts(&folder, &product)?;
    let node = boot(&folder, Suite::Stack, Images::default(), &product).await?;
    let outcome = steps::measure(&node, profile).await;
    node.save_logs(&folder).await;
    outcome.with_context(|| format!("the guest's logs are in {}", folder.display()))
}

/// How many seconds the stand-in for the driver container takes to start.
#[derive(Clone, Copy, Default)]
pub(crate) struct DriverStart {
    pub(crate) stock: u32,
    pub(crate) cached: u32,
}

/// For how long an upgrade takes the node out of service.
pub(crate) async fn outage(product: &Product, start: DriverStart) -> Result<Duration> {
    let folder = folder();
    disk::build_parts(&folder, product)?;
    let node = boot(&folder, Suite::BuildCache, Images::default(), product).await?;
    let outcome = steps::outage(&node, product, start).await;
    let logs = folder.join(if product.is_current { "current" } else { "released" });
    node.save_logs(&logs).await;
    outcome.with_context(|| format!("the guest's logs are in {}", logs.display()))
}

/// A suite that lacks its image is an error if it was asked for by name.
fn choose_suites(asked: &[Suite], given: &Images) -> Result<Vec<Suite>> {
    let mut suites = Vec::new();
    for &suite in if asked.is_empty() { Suite::value_variants() } else { asked } {
        let lack = suite.lacks(given).map(|image| format!("it needs {} in --images", image.name()));
        match lack {
            None => suites.push(suite),
            Some(lack) if asked.is_empty() => println!("suite {} is skipped: {lack}", suite.name()),
            Some(lack) => bail!("suite {} cannot run: {lack}", suite.name()),
        }
    }
    Ok(suites)
}

fn folder() -> PathBuf {
    workspace_root().join("target/node-test")
}

async fn boot(folder: &Path, suite: Suite, images: Images, product: &Product) -> Result<RealNode> {
    archives::write(folder, suite, &images, product)?;
    let lab = Lab::builder().crd_folder(product.chart.join("crds")).start().await?;
    lab.expect_real_node(NODE);
    let api_server = disk::assemble(folder, &lab).await?;
    let guest = Guest::boot(folder, &api_server).await?;
    Ok(RealNode { suite, lab, guest, images })
}

async fn offer_shell(node: &RealNode) -> Result<()> {
    println!("KUBECONFIG={}\nEach line now runs on the node, as root.", node.lab.kubeconfig().display());
    // On another thread, because the lab's tasks run on this one.
    while let Some(line) = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await? {
        println!("{}", node.guest.shell(&line?).await.unwrap_or_else(|error| format!("{error:#}")));
    }
    Ok(())
}
