{{/* Short enough for a suffix within 63 characters. */}}
{{- define "pi0.name" -}}
{{- $chart := .Values.nameOverride | default .Chart.Name -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name $chart) (contains $chart .Release.Name) -}}
{{- $name = .Values.fullnameOverride | default $name -}}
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

{{/* Takes (list $ MORE). The chart's own labels win, since selectors depend on them. */}}
{{- define "pi0.labelsWith" -}}
{{- $root := first . -}}
{{- $own := include "pi0.selector" $root | fromYaml -}}
{{- $_ := set $own "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ := set $own "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- include "pi0.textMap" (merge $own (last . | default dict) ($root.Values.commonLabels | default dict)) -}}
{{- end }}

{{- define "pi0.labels" -}}
{{ include "pi0.labelsWith" (list . dict) }}
{{- end }}

{{- define "pi0.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (include "pi0.name" .) }}
{{- end }}

{{- define "pi0.tokenSecret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-tokens" (include "pi0.name" .)) }}
{{- end }}

{{- define "pi0.operatorSecret" -}}
{{ .Values.auth.operatorSecret | default (printf "%s-operators" (include "pi0.name" .)) }}
{{- end }}

{{- define "pi0.imageTag" -}}
{{ include "pi0.text" (.Values.image.tag | default .Chart.AppVersion) }}
{{- end }}

{{/* `--set` and YAML turn 2 and true into other types, and toString would write 1e+06. */}}
{{- define "pi0.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) }}
{{- end }}

{{/* Labels, annotations and node selectors take only text. */}}
{{- define "pi0.textMap" -}}
{{- $texts := dict -}}
{{- range $key, $value := . -}}
{{- if not (kindIs "invalid" $value) }}{{ $_ := set $texts $key (include "pi0.text" $value) }}{{ end -}}
{{- end -}}
{{- toJson $texts -}}
{{- end }}

{{/* Kubernetes expands $(NAME) in arguments, unless the $ is doubled. */}}
{{- define "pi0.argument" -}}
{{ include "pi0.text" . | replace "$" "$$" | toJson }}
{{- end }}

{{/* The entries of a map that are set, as lines of YAML. */}}
{{- define "pi0.fields" -}}
{{- range $key, $value := . }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list DEFAULTS CHANGES), and gives JSON. Unlike merge, it lets false, 0 and null win. */}}
{{- define "pi0.overridden" -}}
{{- $result := first . -}}
{{- range $key, $value := last . }}{{ $_ := set $result $key $value }}{{ end -}}
{{- toJson $result -}}
{{- end }}
