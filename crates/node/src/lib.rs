//! Cordons, operand labels and evictions on a Kubernetes node.
