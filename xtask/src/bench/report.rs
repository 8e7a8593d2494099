//! Figures, printed as soon as they are known, and whether they meet their targets.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::json;

pub(super) struct Report {
    json: bool,
    trial: String,
    met: usize,
    shortfalls: Vec<String>,
    /// The fleet size and the value of the figures that larger fleets are compared with.
    baselines: BTreeMap<&'static str, (usize, f64)>,
}

impl Report {
    pub(super) fn new(json: bool) -> Self {
        Self { json, trial: String::new(), met: 0, shortfalls: Vec::new(), baselines: BTreeMap::new() }
    }

    /// Starts the figures of one trial.
    pub(super) fn begin(&mut self, trial: String) {
        if !self.json {
            println!("\n{trial}");
        }
        self.trial = trial;
    }

    /// A figure without a target.
    pub(super) fn note(&mut self, measure: &str, value: f64, unit: &str) {
        self.figure(measure, value, unit, None);
    }

    /// A figure that must not exceed `target`, if there is one for this trial.
    pub(super) fn figure(&mut self, measure: &str, value: f64, unit: &str, target: Option<f64>) {
        self.judged(measure, value, unit, target.map(|target| ("at most", target, value <= target)));
    }

    /// A figure that must reach `target`.
    pub(super) fn at_least(&mut self, measure: &str, value: f64, unit: &str, target: f64) {
        self.judged(measure, value, unit, Some(("at least", target, value >= target)));
    }

    /// `verdict` has the kind of bound, the target, and whether that is met.
    fn judged(&mut self, measure: &str, value: f64, unit: &str, verdict: Option<(&str, f64, bool)>) {
        let (bound, target, met) =
            (verdict.map_or("", |it| it.0), verdict.map(|it| it.1), verdict.map(|it| it.2));
        match met {
            Some(true) => self.met += 1,
            Some(false) => {
                self.shortfalls.push(format!("{}: {measure} is {} {unit}", self.trial, show(value)))
            }
            None => {}
        }
        if self.json {
            let trial = &self.trial;
            let line = json!({"trial": trial, "measure": measure, "value": value, "unit": unit, "target": target, "met": met});
            println!("{line}");
        } else {
            let verdict = if met == Some(true) { "met" } else { "MISSED" };
            let target =
                target.map(|target| format!("{bound} {:<6} {verdict}", show(target))).unwrap_or_default();
            println!("{}", format!("  {measure:<54} {:>8} {unit:<4} {target}", show(value)).trim_end());
        }
    }

    /// Holds a figure to `factor` times its value on the first fleet that it was measured on.
    pub(super) fn growth(&mut self, measure: &'static str, nodes: usize, value: f64, factor: f64) {
        let (fewer, baseline) = *self.baselines.entry(measure).or_insert((nodes, value));
        if fewer < nodes {
            self.figure(
                &format!("{measure}, over that at {fewer} nodes"),
                value / baseline,
                "x",
                Some(factor),
            );
        }
    }

    /// The present trial could not be finished.
    pub(super) fn failed(&mut self, error: &anyhow::Error) {
        eprintln!("{} failed: {error:#}", self.trial);
        self.shortfalls
            .push(format!("{}: failed, and the trials after it at this size did not run", self.trial));
    }

    pub(super) fn conclude(&self) -> Result<()> {
        eprintln!("\nTargets met: {}", self.met);
        ensure!(self.shortfalls.is_empty(), "not met:\n  {}", self.shortfalls.join("\n  "));
        Ok(())
    }
}

fn show(value: f64) -> String {
    let decimals = if value.fract() == 0.0 || value >= 100.0 { 0 } else { 2 };
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_that_grows_too_much_fails_the_run() {
        let mut report = Report::new(true);
        report.growth("CPU", 100, 2.0, 2.0);
        report.growth("CPU", 1000, 4.0, 2.0);
        assert!(report.conclude().is_ok());
        report.growth("CPU", 5000, 4.1, 2.0);
        assert!(report.conclude().is_err());
    }
}
