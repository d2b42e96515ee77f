# Any Debian or Ubuntu image with Python 3.11 or later and its venv module.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
ARG PIP_INDEX_URL=""
# The search is compiled against Python's headers, which Debian's own Python leaves to another package.
# hadolint ignore=DL3008,DL3009
RUN test -e "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" \
    || { apt-get update && apt-get install --yes --no-install-recommends libpython3-dev; }
COPY . /source
RUN python3 -m venv /opt/partita \
    && /opt/partita/bin/python -m pip install --no-cache-dir /source \
    && /opt/partita/bin/python -m pip uninstall --yes pip setuptools \
    && find /opt/partita/lib/*/site-packages -type d -name tests ! -path '*/numpy/*' -prune -exec rm -r {} +

FROM ${BASE}
# The Graphviz in pygraphviz's wheel, which lays out the report's graph, links to the libraries and doesn't bring them.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libexpat1 libglib2.0-0 libx11-6 libxext6 libxrender1 tini \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/partita /opt/partita
# CI systems choose their own user id, so any may write to both folders.
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin partita \
    && install -d -m 1777 /data /work
ENV PATH=/opt/partita/bin:$PATH \
    PARTITA_HOST=0.0.0.0 \
    PARTITA_DATA_DIR=/data \
    ORT_DISABLE_TELEMETRY=1
USER 10001:10001
WORKDIR /work
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s CMD ["partita", "serve", "--check-health"]
# An init reaps the children of a killed worker. With -s it does so even where it is not PID 1.
ENTRYPOINT ["tini", "-s", "--", "partita"]
CMD ["serve"]
