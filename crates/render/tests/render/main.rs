//! The objects of drivers and components.
#![cfg(test)]

mod build_cache;
mod components;
mod driver;
mod driver_changes;
