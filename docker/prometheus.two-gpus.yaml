global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: pi0-serve
    static_configs:
      - targets: ["server:9464", "server-1:9464"]
