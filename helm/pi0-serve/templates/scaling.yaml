{{- $budget := .Values.podDisruptionBudget | default dict }}
{{- if ne (toString $budget.enabled) "false" }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "pi0.name" . }}
  labels: {{ include "pi0.labels" . }}
spec:
  maxUnavailable: {{ dig "maxUnavailable" 1 $budget }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "pi0.selector" . | nindent 6 }}
{{- end }}
{{- with .Values.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "pi0.name" $ }}
  labels: {{ include "pi0.labels" $ }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "pi0.name" $ }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: pi0_robot_load}
        target: {type: AverageValue, averageValue: {{ mul .targetLoadPercent 10 }}m}
  behavior:
    # A pod takes minutes to come back, so they go slowly.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
{{- end }}
