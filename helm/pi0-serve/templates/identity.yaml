{{- if ne (toString .Values.serviceAccount.create) "false" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "pi0.serviceAccount" . | quote }}
  labels: {{ include "pi0.labels" . }}
  annotations: {{ include "pi0.textMap" .Values.serviceAccount.annotations }}
{{- else if not .Values.serviceAccount.name }}
{{- fail "serviceAccount.create is false, so set serviceAccount.name" }}
{{- end }}
{{- $auth := .Values.auth }}
{{- if eq (include "pi0.tokenSecret" .) (include "pi0.operatorSecret" .) }}
{{- fail "auth.operatorSecret must not be the robots' Secret" }}
{{- end }}
{{- range $name, $existing := dict (include "pi0.tokenSecret" .) $auth.existingSecret (include "pi0.operatorSecret" .) $auth.operatorSecret }}
{{- if not (or $existing (lookup "v1" "Secret" $.Release.Namespace $name)) }}
---
# A hook is outside the release, so no upgrade or rollback brings back a revoked token.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{ include "pi0.labels" $ }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
stringData:
  tokens: "{{ randAlphaNum 40 }}\n"
{{- end }}
{{- end }}
