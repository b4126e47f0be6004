apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "pi0.name" . }}
  labels: {{- include "pi0.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- if not .Values.auth.existingSecret }}
{{- $name := include "pi0.tokenSecret" . }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace $name }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "pi0.labels" . | nindent 4 }}
data:
  tokens: {{ dig "data" "tokens" (randAlphaNum 40 | b64enc) $existing | quote }}
{{- end }}
