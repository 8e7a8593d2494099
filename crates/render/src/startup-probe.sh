#!/bin/sh
# Passes once the driver works, and then publishes the marker that NVIDIA's validator waits for.
set -eu

markers=/run/nvidia/validations
mkdir -p "$markers"

fail() {
    echo "$1"
    exit 1
}

[ -e /sys/module/nvidia/refcnt ] || fail "the nvidia module is not loaded"
if [ -e "$markers/.driver-daemons-status" ]; then
    daemons=$(cat "$markers/.driver-daemons-status")
    [ "$daemons" = Ready ] || fail "the driver's daemons report: $daemons"
fi
nvidia-smi || fail "nvidia-smi does not work yet"

# Renamed into place, so that no reader sees half of it.
draft="$markers/.driver-ctr-ready.$$"
printf '%s: %s\n' \
    GDRCOPY_ENABLED "${GDRCOPY_ENABLED:-false}" \
    GDS_ENABLED "${GDS_ENABLED:-false}" \
    GPU_DIRECT_RDMA_ENABLED "${GPU_DIRECT_RDMA_ENABLED:-false}" >"$draft"
mv -f "$draft" "$markers/.driver-ctr-ready"
