#!/bin/bash
# Stands in for the entry point of RHEL, whose steps are grouped for its other subcommands.
# shellcheck source=/dev/null disable=SC2154,SC2317
. /steps.sh

_cleanup_package_cache() { note "clean up"; }
_install_driver() { IGNORE_CC_MISMATCH=1 nvidia-installer --kernel-module-only; }
_prepare_exclusive() { note "user space"; }

_build() {
    _update_package_cache
    _install_prerequisites
    _create_driver_package
    _cleanup_package_cache
    _install_driver
}

_load() {
    _load_driver
    _mount_rootfs
    exec sleep 600
}

init() {
    _prepare_exclusive
    _unload_driver || exit 1
    _unmount_rootfs
    _build
    _load
}

$command
