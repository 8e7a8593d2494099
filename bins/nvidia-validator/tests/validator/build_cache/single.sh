#!/bin/bash
# Stands in for the entry point of Ubuntu 24.04, which installs modules and user space in one step.
# shellcheck source=/dev/null disable=SC2154,SC2317
. /steps.sh
unset -f _create_driver_package

_install_driver() { sh /drivers/NVIDIA.run --silent; }

init() {
    _unload_driver || exit 1
    _unmount_rootfs
    _update_package_cache
    _resolve_kernel_version || exit 1
    _install_prerequisites
    _install_driver
    _load_driver || exit 1
    _mount_rootfs
    exec sleep 600
}

$command
