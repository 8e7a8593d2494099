//! Watches, writes, leader election and metrics of the GPU driver operator.
