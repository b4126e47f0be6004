{{- $name := include "pi0.name" . }}
{{- $monitoring := .Values.monitoring }}
{{- /* The labels that the ServiceMonitor gives this release's series. */}}
{{- $ours := dict "job" (printf "%s-metrics" $name) "namespace" .Release.Namespace }}
{{- if $monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ include "pi0.labelsWith" (list . $monitoring.labels) }}
spec:
  selector:
    matchLabels: {{- include "pi0.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - {port: metrics, interval: 15s}
{{- end }}
{{- if $monitoring.alerts }}
{{- $selector := printf "job=%q, namespace=%q" $ours.job $ours.namespace }}
{{- $alerts := .Files.Get "files/alerts.yaml" | replace `job="pi0-serve"` $selector | fromYaml }}
{{- /* A sum drops these labels, and Alertmanager would take two releases' alerts for one. */}}
{{- range (first $alerts.groups).rules }}{{ $_ := merge .labels $ours }}{{ end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ include "pi0.labelsWith" (list . $monitoring.labels) }}
spec: {{- toYaml $alerts | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboards
  labels: {{ include "pi0.labelsWith" (list . (merge dict ($monitoring.dashboardLabels | default dict) (dict "grafana_dashboard" "1"))) }}
  annotations: {{ include "pi0.textMap" $monitoring.dashboardAnnotations }}
# One Grafana serves every release, so UIDs, titles and file names must all differ between them.
data:
  {{- $release := printf "%s/%s" .Release.Namespace $name }}
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  {{- $dashboard := $.Files.Get $path | fromJson }}
  {{- $_ := set $dashboard "uid" (printf "%s-%s" $dashboard.uid (sha256sum $release | trunc 12)) }}
  {{- $_ := set $dashboard "title" (printf "%s (%s)" $dashboard.title $release) }}
  {{- range $dashboard.templating.list }}
    {{- if and $monitoring.serviceMonitor (hasKey $ours .name) }}
      {{- $_ := set . "current" (dict "text" (get $ours .name) "value" (get $ours .name)) }}
    {{- end }}
  {{- end }}
  {{ $dashboard.uid }}.json: {{ toRawJson $dashboard | toJson }}
  {{- end }}
{{- end }}
