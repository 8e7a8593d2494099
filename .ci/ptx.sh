#!/usr/bin/env bash
# Assembles the validator's kernel with NVIDIA's ptxas, for an old, a current and the newest kind of GPU.
set -euo pipefail
cd "$(dirname "$0")/.."

version=13.0.88
prefix="${XDG_CACHE_HOME:-$HOME/.cache}/gpu-driver-lab/nvcc-$version"
ptxas="$prefix/nvidia/cu13/bin/ptxas"
if [[ ! -x "$ptxas" ]]; then
  python3 -m pip install --quiet --no-deps --upgrade --target "$prefix" "nvidia-cuda-nvcc==$version"
fi
for gpu in sm_75 sm_90 sm_120; do
  "$ptxas" --warning-as-error --gpu-name "$gpu" --output-file "$prefix/scramble.cubin" crates/validator/src/gpu/scramble.ptx
done
