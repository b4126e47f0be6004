# One server for each of two GPUs. Use it in place of compose.gpu.yaml.
# For a further GPU, copy server-1, raise its numbers, and add it to prometheus.two-gpus.yaml.
services:
  server:
    environment:
      PI0_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["0"], capabilities: [gpu]}

  server-1:
    extends: {file: compose.yaml, service: server}
    build: !reset null  # it runs the image that the first one builds
    pull_policy: never
    environment:
      PI0_DEVICE: cuda
    ports: !override ["${LISTEN:-127.0.0.1}:50052:50051", "${LISTEN:-127.0.0.1}:8001:8000"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["1"], capabilities: [gpu]}
    # The first one makes the tokens, downloads and compiles, all into the volume that they share.
    depends_on:
      server: {condition: service_healthy}

  prometheus:
    volumes:
      - ./prometheus.two-gpus.yaml:/etc/prometheus/prometheus.yml:ro
