//! The init container that prepares a node for a GPU driver.

fn main() {}
