#!/bin/bash
# Acts as the program whose name it has: those that would need a network, a GPU or privileges.
#
# The package managers unpack Debian's kernel from /mirror, under the release of the kernel that runs.
set -eu
release=$(uname -r)

case "${0##*/} $*" in
"apt-get"*" update" | "yum"*makecache* | "dnf"*makecache*) ls /mirror >/dev/null ;;
"apt-cache show"*) echo "Version: unknown" ;;
"apt-get"*" install "*linux-headers* | "dnf"*kernel-devel*)
    for package in /mirror/linux-{headers,kbuild}*.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar -xC / ./usr
    done
    # Debian has two trees, where the scripts expect one.
    cp -rsn /usr/src/linux-headers-*-common/{arch,include} /usr/src/linux-headers-*-amd64
    mkdir -p /usr/src/kernels
    ln -s /usr/src/linux-headers-*-amd64 "/usr/src/kernels/$release"
    ln -s /usr/src/linux-headers-*-common "/lib/modules/$release/source"
    [ "${0##*/}" = dnf ] || ln -s "/usr/src/kernels/$release" "/lib/modules/$release/build"
    ;;
"apt-get"*" download linux-image"*)
    package=$(echo /mirror/linux-image-*.deb)
    cp "$package" .
    mkdir -p lib/modules
    package=${package#*linux-image-}
    ln -s "${package%%_*}" "lib/modules/$release"
    ;;
"apt-get"*" download "*) exit 1 ;;
"dnf"*" install kernel-$release")
    dpkg-deb --extract /mirror/linux-image-*.deb .
    mv lib/modules/*/* "/lib/modules/$release/"
    ;;
extract-vmlinux*) echo "Linux version $release (gcc (GCC) $(gcc -dumpfullversion)) #1 SMP (stand-in)" ;;
"rpm -qa gcc") echo "gcc-$(gcc -dumpfullversion)-1" ;;
"modprobe nvidia"*)
    # It must be there, with all that it depends on.
    /usr/sbin/modprobe --show-depends "$1"
    mkdir -p "/sys/module/${1//-/_}"
    ;;
esac
