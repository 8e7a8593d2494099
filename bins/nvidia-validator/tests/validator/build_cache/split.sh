#!/bin/bash
# Stands in for the entry point of Ubuntu 22.04, which compiles twice.
# shellcheck source=/dev/null disable=SC2154,SC2317
. /steps.sh

_install_userspace_components() { note "user space"; }
_install_driver() { nvidia-installer --kernel-module-only; }

init() {
    if [ -e /sys/module/nvidia_uvm ]; then
        _install_userspace_components
        _mount_rootfs
        exec sleep 600
    fi
    _unload_driver || exit 1
    _unmount_rootfs
    _install_userspace_components
    _update_package_cache
    _resolve_kernel_version || exit 1
    _install_prerequisites
    _create_driver_package
    _install_driver
    _load_driver || exit 1
    _mount_rootfs
    exec sleep 600
}

$command
