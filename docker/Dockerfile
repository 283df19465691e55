# Build from the repository's root: docker build -f docker/Dockerfile -t batchwell .

# Any glibc image with python3 and venv. constraints.txt is resolved for Python 3.11.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ARG EXTRAS=service
ENV PATH=/opt/batchwell/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/batchwell/venv
WORKDIR /source

# The dependencies come first, so that an edit of the code does not fetch them again.
COPY pyproject.toml constraints.txt README.md ./
COPY clients/python/batchwell/_version.py clients/python/batchwell/
RUN pip install --constraint constraints.txt ".[${EXTRAS}]" \
    && find /opt/batchwell/venv -path '*/numba/*' -name tests -prune -exec rm -r {} +

COPY clients/python clients/python
COPY service service
COPY docker/healthcheck.py /opt/batchwell/
# The demo's data are drawn here, so that every container has the same files.
RUN pip install --no-deps --force-reinstall . \
    && python -m batchwell_service.cli.figures /opt/batchwell/demo \
    && chmod -R a+rX /opt/batchwell

FROM ${BASE}
COPY --from=build /opt/batchwell /opt/batchwell
# Beyond loopback the gateway wants a token, so `docker run -p` cannot open the data by accident.
# To Batchwell, 0.0.0.0 is every address of IPv4 and IPv6, whichever the container has.
ENV PATH=/opt/batchwell/venv/bin:$PATH \
    HOME=/tmp \
    BATCHWELL_HOST=0.0.0.0 \
    BATCHWELL_DEMO=/opt/batchwell/demo \
    BATCHWELL_CACHE_DIR=/cache \
    NUMBA_CACHE_DIR=/cache/numba
# A broken image fails here. Any user may write to /cache, since data may be readable by only one.
# Data keep their host's path, which may lie under /root.
RUN batchwell check /opt/batchwell/demo/pipelines.yaml \
    && rm -r /cache \
    && install -d -m 1777 /cache \
    && chmod 755 /root \
    && useradd --uid 10001 --no-create-home --no-log-init --home-dir /tmp batchwell
USER 10001:10001
WORKDIR /
EXPOSE 50051 8080
ENTRYPOINT ["batchwell"]
CMD ["serve", "/opt/batchwell/demo/pipelines.yaml"]
