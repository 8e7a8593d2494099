#!/usr/bin/env bash
# Checks the dependencies' licences and bans, and that the crates without I/O depend on none.
set -euo pipefail
cd "$(dirname "$0")/.."

pure=(--package=gpu-driver-{api,model,placement,render,upgrade,decide})
tree="$(cargo tree --locked --edges normal,build --prefix none "${pure[@]}")"
if grep -E '^(tokio|mio|hyper|rustls|ring|openssl|native-tls)[ -]' <<<"$tree" | sort -u; then
  echo "A crate without I/O depends on these. See why with: cargo tree ${pure[*]} --invert NAME" >&2
  exit 1
fi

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
