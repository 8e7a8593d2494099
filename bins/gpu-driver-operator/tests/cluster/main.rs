//! The operator binary on a real control plane, installed by the chart and run under its ServiceAccount.
//!
//! Starting a control plane is the expensive part, so a test often runs several scenarios in one, each
//! with a driver and nodes of its own. That also shows that trouble stays local.
#![cfg(test)]

/// `ensure!` as an expression, for a check that ends a function or an async block.
macro_rules! verify {
    ($($check:tt)*) => {{
        anyhow::ensure!($($check)*);
        anyhow::Ok(())
    }};
}

mod admission;
mod argo_health;
mod blocked;
mod build_cache;
mod chaos;
mod cluster_policy;
mod components;
mod components_dra;
mod components_takeover;
mod configuration;
mod default_stack;
mod disturbed;
mod driver_image;
mod evictions;
mod gitops;
mod gpus;
mod guides;
mod invalid;
mod migrating;
mod options;
mod own_node;
mod ownership;
mod placement;
mod process;
mod rollout;
mod stale_view;
mod support;
mod takeover;
mod uninstall;
mod unproven;
