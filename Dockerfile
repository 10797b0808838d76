# swml with the DPDK back end. docs/guides/backends.md gives the capabilities that each back end needs.
#
#   docker build -t swml .
#   docker run --rm --network host --cap-drop ALL \
#       --cap-add NET_ADMIN --cap-add NET_RAW --cap-add BPF --cap-add IPC_LOCK \
#       swml serve --interface eth1
#
# Both images must be the same Debian release, and the first must have cargo on its PATH.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-slim-bookworm
ARG RUNTIME_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libdpdk-dev pkg-config
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package swml --features dpdk

FROM ${RUNTIME_IMAGE}
# DPDK loads its drivers at run time. swml doctor's advice uses the two tools.
RUN apt-get update \
    && apt-get install -y --no-install-recommends librte-meta-allpmds ethtool iproute2 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/swml /usr/local/bin/
COPY LICENSE config/*.toml config/ports.yaml engine/events/plugin/ /usr/local/share/swml/
EXPOSE 50099
HEALTHCHECK CMD ["swml", "show", "ports"]
ENTRYPOINT ["swml"]
CMD ["--help"]
