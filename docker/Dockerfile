# One image for every party. Build it from the repository's root:
#   docker build -f docker/Dockerfile -t fedgraph:local .
# For a GPU, add --build-arg TORCH=cu130, or another CUDA build that PyTorch offers.
FROM python:3.11-slim-bookworm AS build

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
RUN pip install --no-cache-dir --constraint constraints.txt .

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
