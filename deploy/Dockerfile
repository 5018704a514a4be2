# Build from the top of the repository:
#   docker build -f deploy/Dockerfile -t shmcache .                      the daemon
#   docker build -f deploy/Dockerfile -t vllm-shmcache --target vllm .   vLLM with the connector
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

FROM python:3.12-bookworm AS wheel
WORKDIR /src
COPY . .
RUN make wheel

FROM wheel AS bundle
RUN build/wheel-tools/bin/python deploy/bundle/build.py dist/*.whl /bundle

FROM ${VLLM_IMAGE} AS vllm
# With the installed versions as constraints, pip fails rather than replace a package of vLLM's.
RUN --mount=type=bind,from=wheel,source=/src/dist,target=/wheel \
    python3 -m pip list --format=freeze --exclude shmcache > /tmp/installed.txt \
    && python3 -m pip install --no-cache-dir --only-binary :all: \
        --constraint /tmp/installed.txt /wheel/*.whl \
    && rm /tmp/installed.txt

FROM python:3.12-slim-bookworm AS daemon
RUN --mount=type=bind,from=wheel,source=/src/dist,target=/wheel \
    python3 -m pip install --no-cache-dir --only-binary :all: /wheel/*.whl
# An init container copies this folder to a stock vLLM, which needs it on PYTHONPATH.
COPY --from=bundle /bundle /bundle
USER 10001:10001
# The daemon handles signals as PID 1, so it needs no init process.
ENTRYPOINT ["shmcache"]
# The size comes from SHMCACHE_SIZE or from further arguments.
CMD ["daemon"]
