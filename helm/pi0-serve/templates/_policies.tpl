{{/*
A recipe, or a part of one, as JSON. `--set` gives 12.5 as text, so such text becomes a number,
except under the keys that hold text. YAML reads a bare off as false, so that is turned back.
*/}}
{{- define "pi0.recipe" -}}
{{- $textKeys := list "default_prompt" "lerobot_version" "state_names" "action_names" "key" "aliases" -}}
{{- $parts := list -}}
{{- if kindIs "map" . -}}
  {{- range $key, $value := . -}}
    {{- if and (eq $key "rtc_mode") (eq (toString $value) "false") }}{{ $value = "off" }}{{ end -}}
    {{- $json := ternary (toJson $value) (include "pi0.recipe" $value) (has $key $textKeys) -}}
    {{- $parts = append $parts (printf "%s:%s" (toJson $key) $json) -}}
  {{- end -}}
  {{- printf "{%s}" (join "," $parts) -}}
{{- else if kindIs "slice" . -}}
  {{- range . }}{{ $parts = append $parts (include "pi0.recipe" .) }}{{ end -}}
  {{- printf "[%s]" (join "," $parts) -}}
{{- else if and (kindIs "string" .) (regexMatch `^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$` .) -}}
  {{- float64 . | toJson -}}
{{- else -}}
  {{- toJson . -}}
{{- end -}}
{{- end }}

{{/*
One entry of the policies file, as JSON. Takes a dict with
  root, the chart's context;  where, the entry's name for messages;  settings, its values;
  files, the ConfigMap's data, to which each inline recipe is added.
Helm may drop a null before the chart sees it, so "" also stands for the file's null.
*/}}
{{- define "pi0.policy" -}}
{{- $entry := dict -}}
{{- range $key, $value := .settings -}}
  {{- $where := printf "%s.%s" $.where $key -}}
  {{- if and (eq $key "canary") (not $value) -}}
    {{- /* It was removed. */ -}}
  {{- else if eq $key "canary" -}}
    {{- range list "recipe" "norm_stats" "config" "base_checkpoint" "action_tokenizer" -}}
      {{- if and (get $.settings .) (not (hasKey $value .)) -}}
        {{- fail (printf `%s has a %s, so %s must give its own, or "" for none` $.where . $where) -}}
      {{- end -}}
    {{- end -}}
    {{- $canary := dict "root" $.root "files" $.files "where" $where "settings" $value -}}
    {{- $_ := set $entry $key (include "pi0.policy" $canary | fromJson) -}}
  {{- else if eq $key "share" -}}
    {{- $_ := set $entry $key (float64 $value) -}}
  {{- else if and (empty $value) (not (kindIs "bool" $value)) -}}
    {{- $_ := set $entry $key nil -}}
  {{- else if and (eq $key "rtc") (not $value) -}}
    {{- $_ := set $entry $key "off" -}}
  {{- else if kindIs "map" $value -}}
    {{- $recipe := include "pi0.recipe" $value -}}
    {{- $file := printf "recipe-%s.json" (sha256sum $recipe | trunc 16) -}}
    {{- $_ := set $.files $file $recipe -}}
    {{- $_ := set $entry $key $file -}}
  {{- else -}}
    {{- include "pi0.checkPath" (dict "root" $.root "where" $where "setting" $key "value" $value "base" "/etc/pi0/policies") -}}
    {{- $_ := set $entry $key $value -}}
  {{- end -}}
{{- end -}}
{{- toJson $entry -}}
{{- end }}
