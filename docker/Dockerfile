# From the repository's root: docker build -f docker/Dockerfile -t pi0-serve:0.3.0 .
# CUDA comes in torch's wheels, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.14-slim-bookworm AS build
RUN python -m venv /opt/pi0
COPY docker/requirements.txt /source/requirements.txt
RUN /opt/pi0/bin/pip install --no-cache-dir --no-deps --requirement /source/requirements.txt
COPY . /source
RUN /opt/pi0/bin/pip install --no-cache-dir --no-deps /source && /opt/pi0/bin/pip check

FROM python:3.14-slim-bookworm
# Triton and Inductor compile at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /cache --create-home pi0
COPY --from=build /opt/pi0 /opt/pi0
# GKE mounts the driver in /usr/local/nvidia.
ENV PATH=/opt/pi0/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    HOME=/cache \
    XDG_CACHE_HOME=/cache \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PI0_HOST=0.0.0.0
USER 10001:10001
WORKDIR /cache
VOLUME /cache
EXPOSE 50051 9464 8000
HEALTHCHECK --interval=10s --start-period=30m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"]
ENTRYPOINT ["pi0-serve"]
