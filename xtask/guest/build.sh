#!/bin/bash
# Builds the parts of the node-test guest from Debian 12 packages. It installs nothing and needs no root.
#
# Usage: build.sh OUTPUT_DIRECTORY DRIVER_VERSION...
#
# The driver image of the last version has no digest path.
set -euo pipefail

source=$(dirname "$(realpath "$0")")
mkdir -p "$1"
cd "$1"
shift
out=$PWD
# Shared by all checkouts, because they take long to fetch.
packages=${XDG_CACHE_HOME:-$HOME/.cache}/gpu-driver-lab/guest-packages

dependency() {
    apt-cache depends "$1" | awk -v prefix="$2" '$1 == "Depends:" && index($2, prefix) == 1 { print $2 }'
}

unpack_packages() {
    local kernel headers missing
    kernel=$(dependency linux-image-amd64 linux-image-)
    headers=$(dependency linux-headers-amd64 linux-headers-)
    missing=$(apt-get --simulate --no-install-recommends install qemu-system-x86 | awk '$1 == "Inst" { print $2 }')
    mkdir -p debs
    # shellcheck disable=SC2046,SC2086 # These are lists of package names.
    (cd debs && apt-get download -qq "$kernel" "$headers" $(dependency "$headers" linux-headers-) \
        $(dependency "$headers" linux-kbuild-) busybox-static containerd runc libseccomp2 \
        containernetworking-plugins qemu-system-x86 qemu-system-common qemu-system-data seabios $missing)
    for deb in debs/*.deb; do
        dpkg --extract "$deb" "$packages"
    done
    rm -r debs
    sed -i "s| /usr/src/| $packages/usr/src/|" "$packages"/usr/src/linux-headers-*-amd64/Makefile
}

compile() {
    cc -Wall -Wextra -Werror -Os -static -s -o "$2" "$source/$1"
}

add_busybox() {
    mkdir -p "$1/bin"
    cp "$busybox" "$1/bin/"
    for applet in $("$busybox" --list); do
        [ "$applet" = busybox ] || ln -s busybox "$1/bin/$applet"
    done
}

add_program() {
    install -D "$packages/$2" "$1/$2"
    { LD_LIBRARY_PATH=$libraries ldd "$packages/$2" || true; } | { grep -o '/[^ ]*' || true; } |
        while read -r library; do
            install -D "$library" "$1/${library#"$packages"}"
        done
}

# Copies a kernel module into the initramfs, after those that it depends on.
add_module() {
    local file needed
    file=$(find "$packages/lib/modules" -name "${1//[-_]/[-_]}.ko")
    [ ! -e "initramfs/modules/${file##*/}" ] || return 0
    for needed in $(tr '\0' '\n' <"$file" | sed -n 's/^depends=//p' | tr , ' '); do
        add_module "$needed"
    done
    cp "$file" initramfs/modules/
    echo "${file##*/}" >>initramfs/modules/order
}

build_initramfs() {
    mkdir -p initramfs/{dev,proc,root,modules}
    add_busybox initramfs
    install "$source/initramfs-init" initramfs/init
    for module in virtio_pci virtio_blk virtio_net crc32c_generic ext4 overlay veth vfio_iommu_type1 vfio_pci; do
        add_module "$module"
    done
    (cd initramfs && find . | "$busybox" cpio -o -H newc) >initrd
    cp "$packages"/boot/vmlinuz-* vmlinuz
}

build_driver() {
    local root=images/driver-$1
    rm -rf modules
    cp -r "$source/modules" modules
    make --silent --jobs "$(nproc)" -C "$packages"/usr/src/linux-headers-*-amd64 M="$out/modules" DRIVER_VERSION="$1" \
        CONFIG_DEBUG_INFO_BTF_MODULES= modules
    strip --strip-debug modules/*.ko
    add_busybox "$root"
    install -D -t "$root/modules" modules/nvidia*.ko
    install -D -t "$root/usr/bin" "$source"/driver/* try-lock
}

build_root() {
    mkdir -p root/{dev,etc/cni/net.d,etc/containerd,images,proc,run,sys,tmp,var/log}
    add_busybox root
    install "$source/init" root/init
    install -D -t root/modules modules/{nouveau,pose_as_gpu}.ko "$source/driver/nvidia-smi"
    for program in usr/bin/{containerd,containerd-shim-runc-v2,ctr} usr/sbin/runc \
        usr/lib/cni/{host-local,loopback,ptp}; do
        add_program root "$program"
    done
    ln -s ../run root/var/run
    printf 'ID=debian\nVERSION_ID="12"\nPRETTY_NAME="Debian GNU/Linux 12 (bookworm)"\n' >root/etc/os-release
    echo 'root:x:0:0::/:/bin/sh' >root/etc/passwd
    echo '127.0.0.1 localhost' >root/etc/hosts
    echo 0123456789abcdef0123456789abcdef >root/etc/machine-id
    touch root/etc/resolv.conf
}

if [ ! -e "$packages/complete" ]; then
    rm -rf "$packages"
    mkdir -p "$packages"
    unpack_packages
    touch "$packages/complete"
fi
busybox=$(find "$packages/bin" "$packages/usr/bin" -name busybox)
libraries=$packages/usr/lib/x86_64-linux-gnu:$packages/lib/x86_64-linux-gnu

rm -rf busybox images initramfs packages root
ln -s "$packages" packages
cp "$busybox" busybox
build_initramfs
compile try-lock.c try-lock
for version in "$@"; do
    build_driver "$version"
done
touch "images/driver-${!#}/no-digest-path"
mkdir -p images/pause
compile pause.c images/pause/pause
build_root
