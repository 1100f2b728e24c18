# The image of one operator, for those who would rather not run `cargo xtask images`:
#
#   docker build --build-arg OPERATOR=cloudmap-mcs --tag localhost/cloudmap-mcs:0.1.0 .

FROM rust:1.95-bookworm AS build
ARG OPERATOR
WORKDIR /source
COPY . .
# Naming the target keeps the flag from build scripts and macros, which cannot be static.
RUN target="$(uname -m)-unknown-linux-gnu" \
    && RUSTFLAGS="-Ctarget-feature=+crt-static -Clink-arg=-Wl,-z,pack-relative-relocs" \
        cargo build --release --locked --target "$target" --package "${OPERATOR:?pass --build-arg OPERATOR=NAME}" \
    && install -D "target/$target/release/$OPERATOR" /programs/operator \
    && if [ "$OPERATOR" = vc-syncer ]; then cp "target/$target/release/vn-agent" /programs/; fi

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /programs/ /
USER 65532:65532
ENTRYPOINT ["/operator"]
