# From the repository's root:
#   docker build -f infra/Dockerfile -t draftline .
#   docker build -f infra/Dockerfile --build-arg EXTRAS='[vllm]' -t draftline:vllm .
# PyTorch's wheel brings CUDA 13, so the host needs only NVIDIA's driver (580 or later) and container toolkit.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers with gcc, KubeRay's probes call wget, and the cluster launcher needs rsync and ssh.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libseccomp2 openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=""
COPY pyproject.toml constraints.txt README.md LICENSE /opt/draftline/
COPY draftline /opt/draftline/draftline
# Each release of vLLM and of PyTorch's CUDA build pins libraries of its own, so only Ray and PyTorch are fixed here.
# boto3 is for Ray's autoscaler on AWS.
RUN grep -E '^(ray|torch)==' /opt/draftline/constraints.txt > /tmp/pins.txt \
    && pip install --no-cache-dir --constraint /tmp/pins.txt "/opt/draftline${EXTRAS}" 'ray[default]' boto3

ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0

# Docker would make the token's folder root's as it mounts the token.
RUN useradd --create-home --uid 1000 ray && install --directory --owner ray /home/ray/.ray
USER ray
# Ray's launcher mounts the cluster's token under the HOME that the image states, or else under /root.
ENV HOME=/home/ray
WORKDIR /home/ray
CMD ["draftline", "--help"]
