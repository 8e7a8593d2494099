# The logic is in `cargo xtask release`; docs/releasing.md describes it.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

concurrency: release

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  ci:
    uses: ./.github/workflows/ci.yaml

  # Whatever can be found wrong before anything is published.
  rehearse:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo xtask release notes "$GITHUB_REF_NAME"
      - run: sudo apt-get update && sudo apt-get install --yes docker-registry skopeo
      - run: cargo xtask release rehearse --unoptimized
      - run: cargo xtask release crates

  linux:
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04}
          - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    # As in the Containerfile. The image takes its C library from here, and the plugin needs none that is newer.
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo xtask release build
      - uses: actions/upload-artifact@v4
        with:
          name: linux-${{ matrix.architecture }}
          path: target/dist/parts/linux-${{ matrix.architecture }}
          if-no-files-found: error

  # Only the plugin, and without xtask, which needs Linux.
  macos:
    strategy:
      matrix:
        include:
          - {architecture: amd64, target: x86_64-apple-darwin}
          - {architecture: arm64, target: aarch64-apple-darwin}
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target ${{ matrix.target }}
      - run: cargo build --release --locked --package gpu-driver-kubectl --target ${{ matrix.target }}
      - uses: actions/upload-artifact@v4
        with:
          name: darwin-${{ matrix.architecture }}
          path: target/${{ matrix.target }}/release/kubectl-gpu_driver
          if-no-files-found: error

  publish:
    needs: [ci, rehearse, linux, macos]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: sudo apt-get update && sudo apt-get install --yes skopeo
      - uses: actions/download-artifact@v5
        with:
          path: target/dist/parts
      - name: Name the registry
        run: echo "REGISTRY=${CHOSEN:-ghcr.io/${GITHUB_REPOSITORY_OWNER,,}}" >>"$GITHUB_ENV"
        env:
          CHOSEN: ${{ vars.REGISTRY }}
      - run: cargo xtask release assemble --registry "$REGISTRY" --homepage "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - run: cargo xtask release notes "$GITHUB_REF_NAME" >target/dist/notes.md
      - name: Log in to the registry
        run: |
          skopeo login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          "$(cargo xtask tool helm)" registry login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
        env:
          USERNAME: ${{ vars.REGISTRY && secrets.REGISTRY_USERNAME || github.actor }}
          # GitHub's own token goes to no other registry.
          PASSWORD: ${{ !vars.REGISTRY && github.token || secrets.REGISTRY_PASSWORD }}
      - run: cargo xtask release push --registry "$REGISTRY"
      - name: Make the release on GitHub
        run: |
          flags=(--verify-tag --notes-file target/dist/notes.md)
          if [[ "$GITHUB_REF_NAME" == *-* ]]; then flags+=(--prerelease); fi
          gh release create "$GITHUB_REF_NAME" "${flags[@]}" target/dist/assets/*
        env:
          GH_TOKEN: ${{ github.token }}

  # Last, because a published crate cannot be replaced.
  crates:
    needs: publish
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo xtask release crates --publish
        env:
          CARGO_REGISTRY_TOKEN: ${{ secrets.CARGO_REGISTRY_TOKEN }}
