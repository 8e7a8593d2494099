//! What users rely on besides the libraries, as one line for each fact.

use std::collections::BTreeSet;
use std::{fmt, fs};

use anyhow::{Result, ensure};
use gpu_driver_lab::read_yaml;

use super::checkout::Checkout;
use super::{command_line, environment, metrics, schema};

const NOTICE: &str = "# The release's surface, from `cargo xtask compat --write-listing`. Do not edit.";
const CHART: &str = "charts/gpu-driver-operator";
const OPERATOR: &str = "gpu-driver-operator";
const PROGRAMS: [&str; 3] = [OPERATOR, "driver-manager", "kubectl-gpu_driver"];

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Surface(BTreeSet<String>);

impl Surface {
    pub(super) fn of(checkout: &Checkout) -> Result<Self> {
        let chart = checkout.root.join(CHART);
        let mut facts = BTreeSet::new();
        for file in fs::read_dir(chart.join("crds"))? {
            facts.extend(read_yaml(file?.path())?.iter().flat_map(schema::of_crd));
        }
        facts.extend(read_yaml(chart.join("values.yaml"))?.iter().flat_map(schema::of_chart_defaults));
        let chart_schema = serde_json::from_slice(&fs::read(chart.join("values.schema.json"))?)?;
        facts.extend(schema::of_chart_schema(&chart_schema));
        facts.extend(environment::of_sources(checkout)?);

        let programs = checkout.build_programs()?;
        for name in PROGRAMS {
            facts.extend(command_line::of_program(&programs, &[name])?);
        }
        facts.extend(metrics::of_operator(&programs.join(OPERATOR))?);
        Ok(Self(facts))
    }

    pub(super) fn parse(listing: &str) -> Self {
        Self(listing.lines().filter(|line| !line.starts_with('#')).map(String::from).collect())
    }

    /// Fails, naming them, if facts of `released` no longer hold. New facts are fine.
    pub(super) fn keeps(&self, released: &Self) -> Result<()> {
        ensure!(!released.0.is_empty(), "the listing of the release is empty");
        let gone: Vec<_> = released.0.difference(&self.0).map(String::as_str).collect();
        ensure!(gone.is_empty(), "the release has these, and they have gone:\n  {}", gone.join("\n  "));
        Ok(())
    }
}

impl fmt::Display for Surface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{NOTICE}")?;
        self.0.iter().try_for_each(|fact| writeln!(f, "{fact}"))
    }
}

/// The facts that the check reports as gone.
#[cfg(test)]
pub(super) fn gone(released: Vec<String>, current: Vec<String>) -> Vec<String> {
    let released = Surface::parse(&Surface(released.into_iter().collect()).to_string());
    match Surface(current.into_iter().collect()).keeps(&released) {
        Ok(()) => Vec::new(),
        Err(error) => error.to_string().lines().skip(1).map(|line| line.trim().into()).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_addition_passes_and_an_empty_listing_does_not() {
        assert!(Surface::parse("old\nnew").keeps(&Surface::parse("old")).is_ok());
        assert!(Surface::parse("old").keeps(&Surface::parse(NOTICE)).is_err());
    }
}
