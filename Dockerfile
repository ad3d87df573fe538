FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin baton && strip target/release/baton

# `--target cuda`, for the tag with the suffix -cuda. It adds cuBLAS and NVRTC; the node provides the driver.
FROM nvidia/cuda:12.4.1-runtime-ubuntu22.04 AS cuda
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/baton /usr/local/bin/baton
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/baton"]

# The default: glibc and CA certificates, and no shell.
FROM gcr.io/distroless/cc-debian12:nonroot AS cpu
COPY --from=build /src/target/release/baton /usr/local/bin/baton
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/baton"]
