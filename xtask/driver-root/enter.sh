#!/bin/bash
# Runs a command as one start of a driver container, in new files over the image. It is in a user namespace, where no
# module can be loaded or unloaded, and has a made-up /sys and no network. Afterwards upper/ has what it has written.
#
# Usage: unshare --user --map-root-user --mount --net --pid --fork enter.sh DIRECTORY SCRIPT RUN_FILE COMMAND...
set -euo pipefail

source=$(dirname "$(realpath "$0")")
script=$(realpath "$2")
package=$(realpath "$3")
cd "$1"
shift 3
mkdir -p root upper work cache
mount -t overlay overlay -o userxattr,lowerdir=image,upperdir=upper,workdir=work root

share() {
    if [ -d "$1" ]; then mkdir -p "root/$2"; else install -D /dev/null "root/$2"; fi
    mount --bind -o "${3:-ro}" "$1" "root/$2"
}
mount -t proc -o ro proc root/proc
mount -t tmpfs dev root/dev
share /dev/null dev/null rw
share /dev/urandom dev/urandom
ln -s /proc/self/fd root/dev/fd
touch root/dev/termination-log
share launcher nvidia-launcher
share cache var/lib/nvidia-driver-cache rw
[ -v NO_MIRROR ] || share mirror mirror
share "$package" "drivers/${package##*/}"

mount -t tmpfs sys root/sys
gpu=root/sys/bus/pci/devices/0000:01:00.0
mkdir -p "$gpu" root/sys/module/firmware_class/parameters root/run/nvidia/validations root/lib/firmware \
    root/etc/modprobe.d root/usr/local/share/ca-certificates
touch root/sys/module/firmware_class/parameters/path
# An A100, so that the installer finds a GPU that it supports.
printf '0x%s\n' 10de >"$gpu/vendor"
printf '0x%s\n' 20b0 >"$gpu/device"
printf '0x%s\n' 030200 >"$gpu/class"
printf '\xde\x10\xb0\x20\0\0\0\0\xa1\0\x02\x03' >"$gpu/config"
truncate --size 256 "$gpu/config"

install "$script" root/usr/local/bin/nvidia-driver
for beside in common.sh:usr/local/bin install.sh:tmp; do
    [ ! -e "${script%/*}/${beside%:*}" ] || install "${script%/*}/${beside%:*}" "root/${beside#*:}/"
done
# RHEL's scripts rely on its sh, which is bash.
! grep -qw dnf "$script" || ln -sf bash root/usr/bin/sh
mkdir -p root/stand-ins
for program in apt-cache apt-get chcon dnf extract-vmlinux modprobe mount nvidia-persistenced rpm yum; do
    install "$source/stand-in.sh" "root/stand-ins/$program"
done

version=${package%.run}
export DRIVER_VERSION=${version##*-} DRIVER_TYPE=passthrough TARGETARCH=amd64 KERNEL_MODULE_TYPE=open
export DRIVER_BRANCH=${DRIVER_VERSION%%.*} PATH=/stand-ins:/usr/local/bin:/usr/sbin:/usr/bin
# The namespace has one user.
export TAR_OPTIONS=--no-same-owner
exec chroot root env --chdir=/drivers "$@"
