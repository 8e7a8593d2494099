//! Tests of the lab itself and of the chart, in one binary so that it is linked once.

mod chart_install;
mod chart_values;
mod kubelet;
mod lifetime;
mod operator;
mod tools;
