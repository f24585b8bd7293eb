# An engine's image, with the guard and the start-up gate added. From the repository's root:
#   docker build --file deploy/engines/Dockerfile --build-arg ENGINE=IMAGE --tag NEW_IMAGE .
ARG ENGINE
FROM ${ENGINE}
# With no constraints file, so that the engine's own pins stand.
RUN --mount=type=bind,target=/source python3 -m pip install --no-cache-dir /source \
 && kvfence --version
