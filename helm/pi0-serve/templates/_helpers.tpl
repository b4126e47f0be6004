{{/* Short enough for a suffix within 63 characters. */}}
{{- define "pi0.name" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- if gt (len $name) 50 -}}
{{- printf "%s-%s" (trunc 41 $name) (trunc 8 (sha256sum $name)) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end }}

{{- define "pi0.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "pi0.labels" -}}
{{ include "pi0.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "pi0.tokenSecret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-tokens" (include "pi0.name" .)) }}
{{- end }}

{{- define "pi0.operatorSecret" -}}
{{ .Values.auth.operatorSecret | default (printf "%s-operators" (include "pi0.name" .)) }}
{{- end }}

{{/* Kubernetes expands $(NAME) in arguments, unless the $ is doubled. */}}
{{- define "pi0.argument" -}}
{{ toString . | replace "$" "$$" | toJson }}
{{- end }}
