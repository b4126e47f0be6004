{{- if .Values.networkPolicy.enabled }}
{{- if and (ne .Values.service.type "ClusterIP") (not (contains "ipBlock" (toJson .Values.networkPolicy.robots))) }}
{{- fail "robots outside the cluster would be blocked: add an ipBlock to networkPolicy.robots" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "pi0.name" . }}
  labels: {{ include "pi0.labels" . }}
spec:
  podSelector:
    matchLabels: {{- include "pi0.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.robots }}
      ports: [{port: 50051}, {port: 8000}]
    - from: {{ toJson .Values.networkPolicy.monitoring }}
      ports: [{port: 9464}]
{{- end }}
