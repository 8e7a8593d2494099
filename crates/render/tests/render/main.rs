//! The objects of drivers and components.
#![cfg(test)]

mod components;
mod driver;
mod driver_changes;
