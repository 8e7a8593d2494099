//! The procedure that prepares a node for a GPU driver container.
