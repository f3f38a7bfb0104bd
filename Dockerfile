# Two targets: `serving` runs intake, workers and the API; `training`, the default, runs every role.
ARG BASE_IMAGE=python:3.12-slim

FROM $BASE_IMAGE AS build-serving
RUN pip install --no-cache-dir uv && uv venv /opt/trailcast
COPY . /source
WORKDIR /source
RUN uv pip install --python /opt/trailcast --no-cache --compile-bytecode --excludes ops/deploy/serving-excludes.txt .

FROM build-serving AS build-training
# PyTorch's CPU build omits several gigabytes of CUDA libraries, which only a learner with a GPU uses.
ARG TORCH_BACKEND=cpu
RUN uv pip install --python /opt/trailcast --no-cache --compile-bytecode --torch-backend "$TORCH_BACKEND" .

FROM $BASE_IMAGE AS runtime
RUN useradd --uid 10001 --user-group --home-dir /data trailcast && install -d -o trailcast -g trailcast /data
# All that is written goes to /data or /tmp, so the root file system can be read-only.
# There is no VOLUME: an anonymous volume would keep users' state where no erasure reaches it.
ENV PATH=/opt/trailcast/bin:$PATH \
    HOME=/data \
    NUMBA_CACHE_DIR=/data/numba \
    TRAILCAST_DATA_DIR=/data \
    TRAILCAST_HTTP=0.0.0.0:8080 \
    TRAILCAST_WORKER_PORT=8081 \
    TRAILCAST_LOG_JSON=true
USER 10001:10001
WORKDIR /data
EXPOSE 8080 8081
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]
ENTRYPOINT ["trailcast"]
CMD ["run"]

FROM runtime AS serving
COPY --from=build-serving /opt/trailcast /opt/trailcast

FROM runtime AS training
COPY --from=build-training /opt/trailcast /opt/trailcast
