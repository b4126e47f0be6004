{{- $v := .Values }}
{{- $files := dict }}
{{- $policies := dict }}
{{- range $name, $settings := $v.policies }}
  {{- if $settings }}
    {{- $policy := dict "root" $ "files" $files "where" (printf "policies.%s" $name) "settings" $settings }}
    {{- $_ := set $policies $name (include "pi0.policy" $policy | fromJson) }}
  {{- end }}
{{- end }}
{{- if eq (empty $policies) (empty $v.checkpoint) }}
  {{- fail "set either checkpoint or policies, and not both" }}
{{- end }}
{{- if $policies }}
{{- if or $v.config $v.recipe $v.policyName }}
  {{- fail "config, recipe and policyName go with checkpoint; under policies, each policy has its own" }}
{{- end }}
# The server watches this file, so nothing in the pod's template may depend on it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "pi0.name" . }}-policies
  labels: {{ include "pi0.labels" . }}
data: {{ set $files "policies.json" (toPrettyJson $policies) | toJson }}
{{- end }}
