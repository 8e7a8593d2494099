//! Whole decisions, with no cluster. They are one program, which is quicker to build than five.

#![cfg(test)]

mod cost;
mod drivers;
mod openshift;
mod readiness;
mod rollouts;
mod stacks;
mod stages;
