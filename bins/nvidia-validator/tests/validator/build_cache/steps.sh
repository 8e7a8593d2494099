# shellcheck shell=bash disable=SC2034
# What the stand-in entry points have in common. Each step that is slow or needs the network goes into /journal.
set -eu
KERNEL_VERSION=$(uname -r)
export modules=/lib/modules/$KERNEL_VERSION
command=$1

note() { echo "$1" >>/journal; }

_unload_driver() { note unload; }
_unmount_rootfs() { :; }
_update_package_cache() {
    [ ! -e /mirror-is-down ] || { echo "the mirror is down" && exit 1; }
    note update
}
_resolve_kernel_version() { note resolve; }
_install_prerequisites() {
    note headers
    mkdir -p "$modules"
}
_create_driver_package() { note compile; }

# Like Ubuntu's, it goes on when a module does not load.
_load_driver() {
    if [ "$(<"$modules/nvidia.ko")" = "built $DRIVER_VERSION" ] && [ ! -e /modules-do-not-load ]; then
        mkdir -p /sys/module/nvidia_uvm
        note load
    fi
}

_mount_rootfs() { echo "the root is mounted"; }
