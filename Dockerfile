FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin baton && strip target/release/baton

# glibc and CA certificates, and no shell.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/release/baton /usr/local/bin/baton
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/baton"]
