//! Tests of the lab itself and of the chart, in one binary so that it is linked once.

mod admission;
mod chart_alerts;
mod chart_anywhere;
mod chart_components;
mod chart_install;
mod chart_values;
mod components;
mod driver;
mod kubelet;
mod lifetime;
mod lived_in;
mod operator;
mod tools;
