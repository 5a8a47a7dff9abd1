# One image for CPU, CUDA and TPU. Build it from the checkout's root: see docs/docker.md.
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim

# `--build-context wheels=FOLDER` replaces this stage with wheels for pip to choose from.
FROM scratch AS wheels
COPY constraints.txt /

FROM ${BASE_IMAGE}

# torch.compile and Triton build C++ and Python extensions at run time.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3-dev python3-venv tini \
    && rm -r /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && install --directory --mode=1777 /data /experiment_runs /work
ENV PATH=/opt/venv/bin:${PATH}

ARG DEVICE=cpu
ARG EXTRAS=algoperf,data,s3,gcs,tensorboard,wandb,loadgen
ARG PIP_INDEX_URL
ARG TORCH_CPU_INDEX_URL=https://download.pytorch.org/whl/cpu

# The dependencies have a layer of their own, which a change to the code doesn't rebuild.
COPY setup.cfg constraints.txt constraints-peer.txt docker/install /opt/timetrial/
RUN --mount=type=bind,from=wheels,target=/run/wheels --mount=type=secret,id=pip_cert \
    sh /opt/timetrial/install dependencies && rm /opt/timetrial/install

COPY . /opt/timetrial/
RUN --mount=type=bind,from=wheels,target=/run/wheels --mount=type=secret,id=pip_cert \
    sh /opt/timetrial/docker/install package

# An arbitrary user id has no home, and no name for PyTorch to look up. GKE mounts NVIDIA's
# driver in /usr/local/nvidia.
ARG COMMIT
ENV HOME=/tmp \
    USER=timetrial \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1 \
    TIMETRIAL_BUILD_COMMIT=${COMMIT} \
    TIMETRIAL_BUILD_DEVICE=${DEVICE}
LABEL org.opencontainers.image.title=timetrial org.opencontainers.image.revision=${COMMIT}

WORKDIR /work
# As process 1, Python would not die of a signal that arrives before it has set its handlers.
ENTRYPOINT ["tini", "-s", "--", "python", "/opt/timetrial/docker/entrypoint.py"]
CMD []
