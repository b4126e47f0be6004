{{- with .Values.recipe }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "pi0.name" $ }}-recipe
  labels: {{- include "pi0.labels" $ | nindent 4 }}
data:
  recipe.json: {{ toJson . | toJson }}
{{- end }}
