{{- with .Values.recipe }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "pi0.name" $ }}-recipe
  labels: {{ include "pi0.labels" $ }}
data:
  recipe.json: {{ include "pi0.recipe" . | toJson }}
{{- end }}
