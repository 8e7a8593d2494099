//! The resources and the table of components. The tests are one program, which is quicker to build.

#![cfg(test)]

mod components;
mod schema;
