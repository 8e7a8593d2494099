# The same files as `cargo xtask image` writes, for those who build with a container engine.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin gpu-driver-operator --bin driver-manager --bin nvidia-validator --bin kubectl-gpu_driver
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
# NVIDIA's libraries need more of glibc, and the toolkit's hook refreshes the loader's cache only if there is one.
RUN install -D -t /image/usr/bin target/release/{gpu-driver-operator,driver-manager,nvidia-validator,kubectl-gpu_driver} \
    && install -D -t "/image/lib/$(gcc -print-multiarch)" "/lib/$(gcc -print-multiarch)"/lib{dl.so.2,m.so.6,pthread.so.0,rt.so.1} \
    && install -D -m 644 /dev/null /image/etc/ld.so.cache \
    && ldd /image/usr/bin/* | grep -P '^\t' | grep -o '/[^ ]*' | sort -u | xargs -I {} install -D {} /image{}

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/bin
# No USER: driver-manager needs root, and the chart runs the operator as an ordinary user.
ENTRYPOINT ["/usr/bin/gpu-driver-operator"]
