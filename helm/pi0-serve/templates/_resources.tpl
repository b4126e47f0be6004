{{/* The container's resources, as JSON, with exactly one GPU or slice of one if `gpu` is set. */}}
{{- define "pi0.resources" -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- $gpus := dict -}}
{{- range list $resources.requests $resources.limits -}}
  {{- $amounts := . -}}
  {{- range $name, $amount := $amounts -}}
    {{- if regexMatch `^nvidia\.com/(gpu|gpu\.shared|mig-.+)$` $name -}}
      {{- $_ := unset $amounts $name -}}
      {{- if and $amount (ne (toString $amount) "0") }}{{ $_ := set $gpus $name (toString $amount) }}{{ end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if and $gpus (ne (values $gpus | join " ") "1") -}}
  {{- fail (printf "resources asks for %s, but a server uses one GPU or MIG slice. For more, raise replicas" (toJson $gpus)) -}}
{{- end -}}
{{- if and $gpus (not .Values.gpu) (not (contains "--device" (toJson .Values.extraArgs))) -}}
  {{- fail "resources asks for a GPU, but gpu is false, so the server would not use it" -}}
{{- end -}}
{{- if or $gpus .Values.gpu -}}
  {{- $name := keys $gpus | first | default "nvidia.com/gpu" -}}
  {{- $_ := set $resources "limits" (set ($resources.limits | default dict) $name 1) -}}
{{- end -}}
{{- toJson $resources -}}
{{- end }}
