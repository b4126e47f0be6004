# The server, Prometheus and Grafana. See docs/deployment.md.
name: pi0-serve

services:
  server:
    image: pi0-serve:0.3.0
    build: {context: .., dockerfile: docker/Dockerfile}
    pull_policy: build
    # The first start makes a token for robots and one for operators, which the volume then keeps.
    entrypoint:
      - sh
      - -c
      - >-
        for file in "$$PI0_TOKEN_FILE" "$$PI0_OPERATOR_TOKEN_FILE"; do
        test -s "$$file" || python -c "import secrets; print(secrets.token_hex(20))" > "$$file";
        done;
        test -n "$$PI0_CHECKPOINT$$PI0_POLICIES" || export PI0_CHECKPOINT=demo;
        exec pi0-serve
    environment:
      PI0_CHECKPOINT: ${PI0_CHECKPOINT:-}
      PI0_POLICIES: ${PI0_POLICIES:-}
      PI0_CONFIG: ${PI0_CONFIG:-}
      PI0_DEVICE: cpu  # compose.gpu.yaml gives it a GPU
      PI0_OPENPI_PORT: "8000"
      PI0_TOKEN_FILE: /cache/tokens
      PI0_OPERATOR_TOKEN_FILE: /cache/operator-tokens
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["${LISTEN:-127.0.0.1}:50051:50051", "${LISTEN:-127.0.0.1}:8000:8000"]
    volumes: ["cache:/cache", "${CHECKPOINTS:-checkpoints}:/checkpoints:ro"]
    read_only: true
    tmpfs: ["/tmp:exec"]
    cap_drop: [ALL]
    stop_grace_period: 15s
    restart: unless-stopped

  # Made-up robots, to fill the dashboards.
  robots:
    profiles: [robots]
    image: pi0-serve:0.3.0
    pull_policy: never
    entrypoint: [pi0-load, "server:50051", --token-file, /cache/tokens, --robots, "4", --seconds, "600"]
    volumes: ["cache:/cache:ro"]
    healthcheck: {disable: true}
    depends_on:
      server: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/pi0-serve/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:11.6.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/pi0-fleet.json
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/pi0.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/pi0.yaml:ro
      - ../helm/pi0-serve/files/dashboards:/dashboards:ro

volumes:
  cache:
  checkpoints:
  prometheus:
