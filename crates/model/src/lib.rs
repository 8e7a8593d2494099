//! Trimmed nodes and pods, and the rules for cordoning and emptying a node.
