//! Which GPU driver belongs on which node, and whether a DaemonSet is ready.
