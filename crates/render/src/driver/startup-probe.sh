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
# The mount comes last, after Fabric Manager. Before it, nvidia-smi could also hold a module that is only being tested.
# An earlier container may have left its own root there.
[ "$(stat -Lc %d:%i /run/nvidia/driver 2>&1)" = "$(stat -c %d:%i /)" ] || fail "the driver's root is not mounted yet"
if [ -e "$markers/.driver-daemons-status" ]; then
    daemons=$(cat "$markers/.driver-daemons-status")
    [ "$daemons" = Ready ] || fail "the driver's daemons report: $daemons"
fi
# The kubelet's allowance counts attempts. So one that fails slowly, or is ended after its 60 s, is followed by as many
# seconds of quick ones.
now() { cut -d. -f1 /proc/uptime; }
pause=/dev/.startup-probe-pause began=$(now)
[ ! -e "$pause" ] || [ "$began" -ge "$(cat "$pause")" ] || fail "nvidia-smi has failed, and is soon asked again"
echo $((began + 120)) >"$pause"
# 14 is a damaged infoROM, on a GPU that works.
nvidia-smi || [ $? -eq 14 ] || { echo $((2 * $(now) - began)) >"$pause" && fail "nvidia-smi does not work yet"; }
rm "$pause"

# Every start of this container has a new /dev, and the driver does not make all of these. Without one, the
# runtime refuses every GPU container.
make_node() {
    [ -e "/dev/$1" ] || mknod -m 666 "/dev/$1" c "$2" "$3" || [ -e "/dev/$1" ] || fail "cannot make /dev/$1"
}
while read -r major name; do
    case $name in
    nvidia | nvidia-frontend)
        make_node nvidiactl "$major" 255
        make_node nvidia-modeset "$major" 254
        ;;
    nvidia-uvm)
        make_node nvidia-uvm "$major" 0
        make_node nvidia-uvm-tools "$major" 1
        ;;
    esac
done </proc/devices

# Renamed into place, so that no reader sees half of it.
draft="$markers/.driver-ctr-ready.$$"
printf '%s: %s\n' \
    GDRCOPY_ENABLED "${GDRCOPY_ENABLED:-false}" \
    GDS_ENABLED "${GDS_ENABLED:-false}" \
    GPU_DIRECT_RDMA_ENABLED "${GPU_DIRECT_RDMA_ENABLED:-false}" >"$draft"
mv -f "$draft" "$markers/.driver-ctr-ready"
