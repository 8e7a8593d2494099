//! Tests of the lab itself and of the chart, in one binary so that it is linked once.

mod kubelet;
