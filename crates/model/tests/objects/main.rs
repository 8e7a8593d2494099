//! Nodes, pods and their rules. The tests are one program, which is quicker to build.

#![cfg(test)]

mod causes;
mod gpu_pods;
mod jobs;
mod rules;
mod unreadable;
