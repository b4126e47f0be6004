apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "pi0.name" . }}
  labels: {{- include "pi0.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- $name := include "pi0.tokenSecret" . }}
{{- if not (or .Values.auth.existingSecret (lookup "v1" "Secret" .Release.Namespace $name)) }}
---
# A hook is outside the release, so no upgrade or rollback brings back a revoked token.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "pi0.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
stringData:
  tokens: "{{ randAlphaNum 40 }}\n"
{{- end }}
