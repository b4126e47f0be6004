apiVersion: 1
providers:
  - name: pi0-serve
    type: file
    options: {path: /dashboards}
