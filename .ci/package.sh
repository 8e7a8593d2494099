#!/usr/bin/env bash
# Packages the libraries, and runs the program of docs/libraries.md on them outside the checkout.
# It compiles the dependencies anew, so it is for releases. Arguments go to `cargo package`.
set -euo pipefail
cd "$(dirname "$0")/.."

outside="$(mktemp -d)"
trap 'rm -rf "$outside"' EXIT
# A new folder, or cargo would reuse an earlier run's copy of a library with the same version.
export CARGO_TARGET_DIR="$outside/target" CARGO_PROFILE_DEV_DEBUG=false
# Libraries leave the choice of a Kubernetes version to the program.
export K8S_OPENAPI_ENABLED_VERSION=1.33

libraries=()
while read -r manifest; do
  libraries+=(--package "gpu-driver-$(basename "$(dirname "$manifest")")")
done < <(grep --files-without-match '^publish = false' crates/*/Cargo.toml)
cargo package "${libraries[@]}" "$@"

manual="$PWD/docs/libraries.md"
block() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`\`\`/!p}" "$manual"; }

# The same versions as were just compiled.
cp Cargo.lock "$outside"
cd "$outside"
mkdir src
block rust >src/main.rs
{
  printf '[package]\nname = "outside"\nedition = "2024"\n'
  block toml
  echo '[patch.crates-io]'
  for name in gpu-driver-{api,model,placement,upgrade}; do
    mkdir "$name"
    tar --extract --strip-components=1 --directory "$name" --file "$CARGO_TARGET_DIR/package/$name"-*.crate
    echo "$name = { path = \"$name\" }"
  done
} >Cargo.toml

cargo run
if grep '^name = "tokio' Cargo.lock; then
  echo "The program depends on tokio." >&2
  exit 1
fi
echo "The program does not depend on tokio."
