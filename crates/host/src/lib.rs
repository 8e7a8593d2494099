//! Kernel modules, mounts and PCI devices of a GPU node.
