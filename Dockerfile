FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin allocgate

# The same Debian release as above, so the binary finds the C library it was linked against.
FROM debian:bookworm-slim
# The system's roots: for clusters whose policy names no CA, and for rediss://.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/allocgate /usr/local/bin/
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
# The default folders, certs/ and policies/, are relative to this one.
WORKDIR /etc/allocgate
EXPOSE 8443 8080
ENTRYPOINT ["/usr/local/bin/allocgate"]
CMD ["serve"]
