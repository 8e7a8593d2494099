#!/usr/bin/env bash
# Checks the dependencies' licences and bans, and what each library must not depend on.
set -euo pipefail
cd "$(dirname "$0")/.."

# forbid PATTERN WHY CRATE...: fails if one of the crates, built without the programs and its default
# features, needs a matching package.
forbid() {
  local pattern="$1" why="$2" tree
  shift 2
  local packages=("${@/#/--package=gpu-driver-}")
  tree="$(cargo tree --locked --no-default-features --edges normal,build --prefix none "${packages[@]}")"
  if grep -E "^($pattern)[ -]" <<<"$tree" | sort -u; then
    echo "$why. See what brings these in with: cargo tree ${packages[*]} --invert NAME" >&2
    exit 1
  fi
}

tls='rustls|ring|aws-lc|openssl|native-tls'
# The client is where the plugin makes that choice.
mapfile -t libraries < <(grep --files-without-match '^publish = false' crates/*/Cargo.toml | cut -d/ -f2 | grep -vx client)
forbid "tokio|mio|hyper|$tls" "A crate without I/O must not depend on any" api model placement render upgrade decide sim
forbid "$tls" "A library must leave the choice of TLS to the program" "${libraries[@]}"
forbid 'gpu-driver-controller|axum|prometheus' "The plugin must not depend on the controller" plugin kubectl
forbid 'gpu-driver-plugin|gpu-driver-client' "What runs in the cluster must not depend on the plugin or its client" operator driver-manager nvidia-validator

deny_version=0.19
prefix="${XDG_CACHE_HOME:-$HOME/.cache}/gpu-driver-lab/cargo-deny-$deny_version"
PATH="$prefix/bin:$PATH"
if ! command -v cargo-deny >/dev/null; then
  # conda-forge's build takes seconds to install, and compiling takes minutes.
  conda="$(command -v micromamba || command -v mamba || command -v conda || true)"
  if [[ -z "$conda" ]] ||
    ! "$conda" create --yes --quiet --override-channels --channel conda-forge --prefix "$prefix" "cargo-deny=$deny_version"; then
    cargo install --locked --debug --root "$prefix" --version "^$deny_version" cargo-deny
  fi
fi
cargo-deny --locked check --hide-inclusion-graph licenses bans sources
