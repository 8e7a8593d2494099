# The same files as `cargo xtask image` writes, for those who build with a container engine.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin gpu-driver-operator --bin driver-manager
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
RUN install -D -t /image/usr/bin target/release/gpu-driver-operator target/release/driver-manager \
    && ldd /image/usr/bin/* | grep -P '^\t' | grep -o '/[^ ]*' | sort -u | xargs -I {} install -D {} /image{}

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/bin
# No USER: driver-manager needs root, and the chart runs the operator as an ordinary user.
ENTRYPOINT ["/usr/bin/gpu-driver-operator"]
