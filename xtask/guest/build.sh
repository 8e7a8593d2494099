#!/bin/bash
# Builds the parts of the node-test guest from Debian's packages. It installs nothing and needs no root.
#
# Usage: build.sh OUTPUT_DIRECTORY STAND_IN DRIVER_VERSION...
#
# STAND_IN is the program that programs/ compiles to. The driver image of the last version has no digest path.
set -euo pipefail

source=$(dirname "$(realpath "$0")")
stand_in=$(realpath "$2")
mkdir -p "$1"
cd "$1"
shift 2
out=$PWD
# Shared by all checkouts, because they take long to fetch.
packages=${XDG_CACHE_HOME:-$HOME/.cache}/gpu-driver-lab/guest-packages-3
library_folder=usr/lib/x86_64-linux-gnu

dependency() {
    apt-cache depends "$1" | awk -v prefix="$2" '$1 == "Depends:" && index($2, prefix) == 1 { print $2 }'
}

# Debian 12's containerd is too old for CDI. Debian 13's runs here too, and comes from the same mirror.
download_containerd() {
    local mirror options
    # shellcheck disable=SC2016 # apt expands it.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Codename: bookworm' | sed -n 1p)
    mkdir -p lists/partial
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >trixie.list
    options=(-qq -o "Dir::Etc::SourceList=$PWD/trixie.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD")
    apt-get "${options[@]}" update
    apt-get "${options[@]}" download containerd
}

unpack_packages() {
    local kernel headers missing
    kernel=$(dependency linux-image-amd64 linux-image-)
    headers=$(dependency linux-headers-amd64 linux-headers-)
    missing=$(apt-get --simulate --no-install-recommends install qemu-system-x86 | awk '$1 == "Inst" { print $2 }')
    mkdir -p debs
    # shellcheck disable=SC2046,SC2086 # These are lists of package names.
    (cd debs && apt-get download -qq "$kernel" "$headers" $(dependency "$headers" linux-headers-) \
        $(dependency "$headers" linux-kbuild-) busybox-static runc libseccomp2 \
        dbus-daemon libdbus-1-3 libapparmor1 libexpat1 \
        containernetworking-plugins qemu-system-x86 qemu-system-common qemu-system-data seabios $missing)
    (cd debs && download_containerd)
    for deb in debs/*.deb; do
        dpkg --extract "$deb" "$packages"
    done
    rm -r debs
    sed -i "s| /usr/src/| $packages/usr/src/|" "$packages"/usr/src/linux-headers-*-amd64/Makefile
}

compile() {
    cc -Wall -Wextra -Werror -Os -s -o "$2" "$source/$1" "${@:3}"
}

add_busybox() {
    mkdir -p "$1/bin"
    cp "$busybox" "$1/bin/"
    for applet in $("$busybox" --list); do
        [ "$applet" = busybox ] || ln -s busybox "$1/bin/$applet"
    done
}

add_libraries_of() {
    { LD_LIBRARY_PATH=$libraries ldd "$2" || true; } | { grep -o '/[^ ]*' || true; } |
        while read -r library; do
            install -D "$library" "$1/${library#"$packages"}"
        done
}

add_program() {
    install -D "$packages/$2" "$1/$2"
    add_libraries_of "$1" "$packages/$2"
}

# What every image but the operator's starts from: a shell, and the parts of the C library that injected files need.
add_base() {
    add_busybox "$1"
    add_libraries_of "$1" "$stand_in"
    for library in libdl.so.2 libm.so.6 libpthread.so.0 librt.so.1; do
        install -D -t "$1/lib/x86_64-linux-gnu" "/lib/x86_64-linux-gnu/$library"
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

# The files of one version, which go over the stand-in's image or NVIDIA's.
build_driver() {
    local root=images/driver-$1
    rm -rf modules
    cp -r "$source/modules" modules
    make --silent --jobs "$(nproc)" -C "$packages"/usr/src/linux-headers-*-amd64 M="$out/modules" DRIVER_VERSION="$1" \
        CONFIG_DEBUG_INFO_BTF_MODULES= modules
    strip --strip-debug modules/*.ko
    install -D -t "$root/modules" modules/nvidia*.ko
    mkdir -p "$root/$library_folder" "$root/usr/bin"
    for library in nvidia-ml cuda; do
        compile "libraries/$library.c" "$root/$library_folder/lib$library.so.$1" \
            -shared -fPIC "-Wl,-soname,lib$library.so.1" "-DDRIVER_VERSION=\"$1\""
        ln -s "lib$library.so.$1" "$root/$library_folder/lib$library.so.1"
    done
    compile libraries/nvidia-smi.c "$root/usr/bin/nvidia-smi" "$root/$library_folder/libnvidia-ml.so.1"
    install -D "$source/installer/package.run" "$root/drivers/NVIDIA-Linux-x86_64-$1.run"
}

# The stand-in acts as the program whose name it has.
build_component() {
    add_base "images/$1"
    install -D --strip "$stand_in" "images/$1/usr/bin/$2"
}

build_root() {
    mkdir -p root/{dev,etc/cni/net.d,etc/containerd,proc,run,sys,tmp,var/log}
    add_base root
    install "$source/init" root/init
    install -m 644 "$source/system-bus.conf" root/etc/
    install -D -t root/modules modules/{nouveau,pose_as_gpu}.ko
    install -D -t root/usr/bin "$source/driver/add-device"
    for program in usr/bin/{containerd,containerd-shim-runc-v2,ctr,dbus-daemon} usr/sbin/runc \
        usr/lib/cni/{host-local,loopback,ptp}; do
        add_program root "$program"
    done
    # The toolkit's hooks run the host's.
    install -D -t root/sbin /sbin/ldconfig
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
libraries=$packages/$library_folder:$packages/lib/x86_64-linux-gnu

rm -rf busybox images initramfs packages root
ln -s "$packages" packages
cp "$busybox" busybox
build_initramfs
compile try-lock.c try-lock -static
for version in "$@"; do
    build_driver "$version"
done
touch "images/driver-${!#}/no-digest-path"
mkdir -p images/pause
compile pause.c images/pause/pause -static
add_base images/workload
add_base images/driver
install -t images/driver/bin /bin/bash
add_libraries_of images/driver /bin/bash
install -D -t images/driver/usr/bin "$source"/driver/* try-lock
install -D -t images/installer/usr/local/bin "$source"/installer/nvidia-* "$source/driver/add-device"
build_component container-toolkit nvidia-toolkit
build_component k8s-device-plugin nvidia-device-plugin
add_base images/k8s-driver-manager
install -D -t images/k8s-driver-manager/usr/bin "$source/vfio-manage"
build_root
