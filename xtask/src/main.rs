//! Development tasks: tests, the demo and generated files.

fn main() {}
