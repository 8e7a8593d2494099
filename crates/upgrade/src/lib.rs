//! The state machine that upgrades GPU drivers node by node.
