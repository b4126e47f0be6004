{{- $v := .Values }}
{{- if not (or (eq $v.service.type "ClusterIP") $v.tls.secret $v.service.allowPlaintext) }}
{{- fail "tokens would leave the cluster unencrypted: set tls.secret, or service.allowPlaintext" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "pi0.name" . }}
  labels: {{- include "pi0.labels" . | nindent 4 }}
  annotations: {{ toJson $v.service.annotations }}
spec:
  type: {{ $v.service.type }}
  selector: {{- include "pi0.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    {{- if $v.openpi }}
    - {name: openpi, port: 8000, targetPort: openpi}
    {{- end }}
---
# Its name resolves to every ready pod, and a Controller balances itself over them.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "pi0.name" . }}-headless
  labels: {{- include "pi0.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "pi0.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
# Every pod, since one that drains still serves robots. pi0-ctl uses its name too.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "pi0.name" . }}-metrics
  labels: {{- include "pi0.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "pi0.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
