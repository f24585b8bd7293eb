# The kvfence command, for the gateway, watch, audit and check. The guard goes in the engine's
# own image: see deploy/engines/Dockerfile.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
COPY . /source
RUN python -m venv /opt/kvfence \
 && /opt/kvfence/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM ${BASE}
COPY --from=build /opt/kvfence /opt/kvfence
ENV PATH=/opt/kvfence/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /work
# A number, because Kubernetes cannot tell whether a name is root.
USER 65532:65532
ENTRYPOINT ["kvfence"]
CMD ["--help"]
