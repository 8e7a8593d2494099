//! The plugin and every rollout control, on a real control plane with the operator under its own account.
//!
//! A control plane is costly, so each test runs several scenarios side by side, each on a driver and
//! nodes of its own.

mod anywhere;
mod cluster_policy;
mod command_line;
mod components;
mod diagnosis;
mod examples;
mod failures;
mod fixture;
mod fleet;
mod gates;
mod jobs;
mod maintenance;
mod ordering;
mod plans;
mod proxies;
mod requests;
mod unreadable;
