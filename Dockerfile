# docker build .                  for the CPU
# docker build --target cuda .    for NVIDIA GPUs; the driver comes from the host
# docker build --target etcd .    Debian's etcd, for docker-compose.yml
#
# The base needs glibc, and Python 3.11 or later with its venv module.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build-cpu
ENV PIP_NO_CACHE_DIR=1
RUN python3 -m venv /opt/tensorhold
WORKDIR /source
COPY pyproject.toml README.md ./
COPY client client
COPY protos protos
COPY server server
RUN /opt/tensorhold/bin/pip install ".[cluster]"

FROM build-cpu AS build-cuda
# cuda13 needs driver 580 or later. For an older one, use cuda12.
ARG CUDA_EXTRA=cuda13
RUN /opt/tensorhold/bin/pip install ".[${CUDA_EXTRA}]"

FROM ${BASE_IMAGE} AS etcd
RUN apt-get update \
    && apt-get install --yes --no-install-recommends etcd-server etcd-client \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o etcd -g etcd -m 700 /var/lib/etcd
ENV ETCD_DATA_DIR=/var/lib/etcd
VOLUME ["/var/lib/etcd"]
USER etcd
HEALTHCHECK --interval=2s --start-period=1m CMD etcdctl endpoint health
ENTRYPOINT ["etcd"]

FROM ${BASE_IMAGE} AS runtime
# A new volume takes its owner and mode from the folder that it is mounted on.
RUN useradd --uid 7420 --user-group --no-create-home --home-dir /var/cache/tensorhold tensorhold \
    && install -d -o tensorhold -g tensorhold -m 700 /var/lib/tensorhold /var/cache/tensorhold \
    && install -d -o tensorhold -g tensorhold -m 755 /run/tensorhold
ENV PATH=/opt/tensorhold/bin:$PATH \
    XDG_CACHE_HOME=/var/cache/tensorhold \
    TENSORHOLD_DATA_DIR=/var/lib/tensorhold \
    TENSORHOLD_DATA_PORT=7421 \
    TENSORHOLD_SOCKET=/run/tensorhold/tensorhold.sock \
    TENSORHOLD_SOCKET_MODE=660 \
    TENSORHOLD_LOG_FORMAT=json
# The tensors, and the compiled kernels.
VOLUME ["/var/lib/tensorhold", "/var/cache/tensorhold"]
USER 7420:7420
EXPOSE 7420 7421
# Through the socket, so that it holds whatever the port and its TLS are.
HEALTHCHECK --interval=10s --timeout=10s --start-period=5m CMD tensorhold health --address "$TENSORHOLD_SOCKET"
ENTRYPOINT ["tensorhold"]
CMD ["serve"]

FROM runtime AS cuda
COPY --from=build-cuda /opt/tensorhold /opt/tensorhold
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM runtime AS cpu
COPY --from=build-cpu /opt/tensorhold /opt/tensorhold
