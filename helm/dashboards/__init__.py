"""The source of the chart's Grafana dashboards. `python -m helm.dashboards` writes them."""
