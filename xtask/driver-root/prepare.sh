#!/bin/bash
# Makes what `bench driver-start` runs NVIDIA's entry point in, from Debian's packages: a root with a compiler, as a
# driver image has, and a mirror with the kernel and its headers.
#
# Usage: prepare.sh DIRECTORY
set -euo pipefail

dependency() {
    apt-cache depends "$1" | awk -v prefix="$2" '$1 == "Depends:" && index($2, prefix) == 1 { print $2 }'
}

mkdir -p "$1"
cd "$1"
[ ! -e complete ] || exit 0
if [ ! -e image/usr/bin/kmod ]; then
    # shellcheck disable=SC2016 # apt expands it.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Codename: bookworm' | sed -n 1p)
    debootstrap --variant=minbase --include=build-essential,kmod,libelf-dev,pkg-config,procps,xz-utils,zstd \
        bookworm image "$mirror"
fi
# The oldest, since a later kernel may have changed a function under the driver.
headers=$(apt-cache pkgnames linux-headers- | grep -E '^linux-headers-[0-9.-]+-amd64$' | sort --version-sort | sed -n 1p)
mkdir -p mirror
cd mirror
apt-get download -qq "${headers/headers/image}" "$headers" \
    "$(dependency "$headers" linux-headers-)" "$(dependency "$headers" linux-kbuild-)"
touch ../complete
