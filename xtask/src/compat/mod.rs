//! Upgrades from each release's real operator and chart to today's, on a real control plane.

mod case;
mod checkout;
mod pods;
mod steps;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{OPERATOR, chart_folder, workspace_binary};

use self::case::{Case, RELEASES};
pub(crate) use self::checkout::Checkout;

pub(crate) const LATEST_RELEASE: &str = RELEASES[RELEASES.len() - 1].commit;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run only the cases that have this in their name, such as fff8e82 or MidTrial.
    filter: Option<String>,
}

/// One version of the product.
struct Version {
    chart: PathBuf,
    operator: PathBuf,
    /// The tag of its image. With another tag, the Deployment replaces the operator's pod.
    tag: &'static str,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let filter = options.filter.as_deref().unwrap_or_default();
    let mut cases: Vec<_> = RELEASES.into_iter().flat_map(Case::all).collect();
    let example = cases[0];
    cases.retain(|case| case.to_string().contains(filter));
    ensure!(!cases.is_empty(), "no case has {filter:?} in its name, as in {example}");

    // Beside this program, where the lab looks for it to run the chart's hooks.
    crate::cargo::run(["build", "--workspace", "--bin", OPERATOR])?;
    let current = Version { chart: chart_folder(), operator: workspace_binary(OPERATOR)?, tag: "current" };

    for cases in cases.chunk_by(|one, next| one.release == next.release) {
        let release = Checkout::export(cases[0].release.commit)?;
        let released = Version {
            chart: release.root.join("charts").join(OPERATOR),
            operator: release.build_program(OPERATOR)?,
            tag: "released",
        };
        for &case in cases {
            let steps = steps::run(case, &released, &current);
            tokio::runtime::Runtime::new()?.block_on(steps).with_context(|| format!("upgrading: {case}"))?;
            println!("ok  {case}");
        }
    }
    Ok(())
}
