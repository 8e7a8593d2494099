//! GPU driver DaemonSets, their companions and their fingerprints.
