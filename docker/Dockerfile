# One image for every party. Build it from the repository's root:
#   docker build -f docker/Dockerfile -t fedgraph:local .
# For a GPU, add --build-arg TORCH=cu130, or another CUDA build that PyTorch offers.
# For optional dependencies, add --build-arg EXTRAS=molecules,tensorboard.
FROM python:3.11-slim-bookworm AS build

# pymetis has no wheel for arm64, so pip compiles it there.
# Debian keeps only a package's latest version, so none is pinned.
# hadolint ignore=DL3008
RUN if [ "$(uname -m)" != x86_64 ]; then \
        apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*; \
    fi

ARG TORCH=cpu
ENV PATH=/opt/fedgraph/bin:$PATH
WORKDIR /source

# PyPI's torch for Linux brings gigabytes of CUDA libraries, so torch alone comes from PyTorch's index.
COPY constraints.txt ./
RUN python -m venv /opt/fedgraph \
    && pip install --no-cache-dir --constraint constraints.txt --no-deps \
        --index-url "https://download.pytorch.org/whl/${TORCH}" torch

COPY LICENSE README.md pyproject.toml ./
COPY conf conf
COPY fedgraph fedgraph
ARG EXTRAS=
RUN pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[${EXTRAS}]}"

# The kernels go into the package's folder. On another model of CPU, a container compiles its own in /tmp.
COPY scripts/compile_kernels.py scripts/
RUN python scripts/compile_kernels.py

FROM python:3.11-slim-bookworm

COPY --from=build /opt/fedgraph /opt/fedgraph
# Any user id can run this image: it writes only to /tmp and its mounts, and torch finds a user's name in USER.
ENV PATH=/opt/fedgraph/bin:$PATH \
    HOME=/tmp \
    USER=fedgraph \
    NUMBA_CACHE_DIR=/tmp/numba \
    PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /tmp
ENTRYPOINT ["fedgraph"]
CMD ["--help"]
