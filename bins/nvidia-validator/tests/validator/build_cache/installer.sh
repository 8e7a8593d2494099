#!/bin/bash
# Stands in for NVIDIA's installer, and for the package that runs it.
set -eu
[[ $* == *--kernel-module-only* ]] || echo "user space" >>/journal
[[ $* != *--no-kernel-module* ]] || exit 0
if [ -e /driver-is-loaded ]; then
    [ -z "$(lsmod)" ] || { echo "ERROR: a module is loaded" && exit 1; }
    [[ $* == *--kernel-name=*/* ]] || { echo "ERROR: the test load has failed" && exit 1; }
fi
if [ -e /compiler-error ]; then
    printf '%s\n' "CC nv.o" "$(</compiler-error)" "ERROR: see the log" >/var/log/nvidia-installer.log
    echo "ERROR: see the log"
    exit 1
fi
make -j32
mkdir -p "/usr/src/nvidia-$DRIVER_VERSION"
echo source >"/usr/src/nvidia-$DRIVER_VERSION/nv.c"
echo "built $DRIVER_VERSION" >"${modules:?}/nvidia.ko"
echo compile >>/journal
