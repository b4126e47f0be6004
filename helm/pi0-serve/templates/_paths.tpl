{{/*
Fails if a setting names a file that the pod cannot have. Takes a dict with
  root, the chart's context;  where, the value's name for messages;
  setting, the server's name for it;  value;  base, the folder that a relative path starts from.
*/}}
{{- define "pi0.checkPath" -}}
{{- $v := .root.Values -}}
{{- $value := toString .value -}}
{{- /* The settings that take a path, and what else each takes. runs/pick counts as a Hub id. */ -}}
{{- $hub := `\w[\w.-]*/[\w.-]+(@[^:]+)?(:\w[\w./-]*)?` -}}
{{- $checkpoint := printf "demo|gs://.*|%s" $hub -}}
{{- $notPaths := dict "checkpoint" $checkpoint "base_checkpoint" $checkpoint "action_tokenizer" $hub
    "tokenizer" "https?://.*" "bucket_credentials" "anon|google_default" "recipe" "" "norm_stats" "" -}}
{{- if and $value (hasKey $notPaths .setting) (not (regexMatch (printf "^(%s)$" (get $notPaths .setting)) $value)) -}}
  {{- $path := regexReplaceAll "^~" $value "/cache" -}}
  {{- $path = ternary $path (printf "%s/%s" .base $path) (isAbs $path) | clean -}}

  {{- $folders := list "/opt/pi0" "/etc/pi0/tokens" "/etc/pi0/operators" "/etc/pi0/tls" "/etc/pi0/client-ca" -}}
  {{- range $v.otherFolders }}{{ $folders = append $folders (clean .) }}{{ end -}}
  {{- if $v.checkpointClaim }}{{ $folders = append $folders "/checkpoints" }}{{ end -}}
  {{- if $v.cacheClaim }}{{ $folders = append $folders "/cache" }}{{ end -}}
  {{- if $v.recipe }}{{ $folders = append $folders "/etc/pi0/recipe" }}{{ end -}}
  {{- /* Another container can fill the folders that start empty. */ -}}
  {{- if or $v.initContainers $v.extraContainers }}{{ $folders = concat $folders (list "/cache" "/tmp") }}{{ end -}}
  {{- range $v.extraVolumeMounts }}{{ $folders = append $folders (clean .mountPath) }}{{ end -}}
  {{- $found := false -}}
  {{- range $folders }}{{ $found = or $found (hasPrefix (printf "%s/" .) (printf "%s/" $path)) }}{{ end -}}

  {{- /* An image of the user's own may hold files anywhere that the chart's volumes do not hide. */ -}}
  {{- $isOurImage := and (eq (base $v.image.repository) "pi0-serve") (regexMatch `^\d+\.\d+\.\d+$` (include "pi0.imageTag" .root)) -}}
  {{- $isHidden := regexMatch "^/(cache|tmp|etc/pi0/policies)(/|$)" $path -}}
  {{- if and (not $found) (or $isOurImage $isHidden) -}}
    {{- fail (printf "%s is the local path %s, which is on no volume. Put it under /checkpoints and set checkpointClaim, or mount it with extraVolumeMounts. If the pod has it by other means, add its folder to otherFolders" .where $path) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* The same, for every setting that is given outside `policies`. */}}
{{- define "pi0.checkPaths" -}}
{{- $given := list (list "checkpoint" "checkpoint" .Values.checkpoint) -}}
{{- $flag := "" -}}
{{- range .Values.extraArgs -}}
  {{- $value := toString . -}}
  {{- if hasPrefix "--" $value -}}
    {{- $flag = regexFind "^[^=]*" $value -}}
    {{- $value = regexReplaceAll "^[^=]*=?" $value "" -}}
  {{- end -}}
  {{- $given = append $given (list $flag (trimPrefix "--" $flag | replace "-" "_") $value) -}}
{{- end -}}
{{- range .Values.env -}}
  {{- /* Kubernetes fills in $(NAME), so such a path is not known yet. */ -}}
  {{- if and (hasPrefix "PI0_" .name) (not (contains "$(" (toString .value))) -}}
    {{- $given = append $given (list .name (trimPrefix "PI0_" .name | lower) .value) -}}
  {{- end -}}
{{- end -}}
{{- range $given -}}
  {{- include "pi0.checkPath" (dict "root" $ "where" (index . 0) "setting" (index . 1) "value" (index . 2 | default "") "base" "/cache") -}}
{{- end -}}
{{- end }}
