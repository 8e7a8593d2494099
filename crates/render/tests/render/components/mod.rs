//! The objects of the components, from a spec.

mod bad_input;
mod fields;
mod fixture;
mod mig;
mod reference;
mod restarts;
mod served;
mod toolkit;
