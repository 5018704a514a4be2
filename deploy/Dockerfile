# Build from the top of the repository:
#   docker build -f deploy/Dockerfile -t shmcache .                      the daemon
#   docker build -f deploy/Dockerfile -t vllm-shmcache --target vllm .   vLLM with the connector
ARG VLLM_IMAGE=vllm/vllm-openai:v0.33.0

FROM ${VLLM_IMAGE} AS vllm
RUN --mount=type=bind,target=/src,rw python3 -m pip install --no-cache-dir /src

FROM python:3.12-bookworm AS build
RUN --mount=type=bind,target=/src,rw \
    python -m venv /opt/shmcache && /opt/shmcache/bin/pip install --no-cache-dir /src

FROM python:3.12-slim-bookworm AS daemon
COPY --from=build /opt/shmcache /opt/shmcache
ENV PATH=/opt/shmcache/bin:$PATH
USER 10001:10001
# The daemon handles signals as PID 1, so it needs no init process.
ENTRYPOINT ["shmcache"]
# The size comes from SHMCACHE_SIZE or from further arguments.
CMD ["daemon"]
