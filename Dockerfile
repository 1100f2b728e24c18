# The image of one operator, for those who would rather not run `cargo xtask images`:
#
#   docker build --build-arg OPERATOR=cloudmap-mcs --tag localhost/cloudmap-mcs:0.1.0 .

FROM rust:1.95-bookworm AS build
ARG OPERATOR
WORKDIR /source
COPY . .
# Naming the target keeps the flag from build scripts and macros, which cannot be static.
RUN target="$(uname -m)-unknown-linux-gnu" \
    && RUSTFLAGS=-Ctarget-feature=+crt-static cargo build --release --locked \
        --target "$target" --package "${OPERATOR:?pass --build-arg OPERATOR=NAME}" \
    && cp "target/$target/release/$OPERATOR" /operator

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /operator /operator
USER 65532:65532
ENTRYPOINT ["/operator"]
