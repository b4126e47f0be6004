{{- $v := .Values }}
{{- if not (or (eq $v.service.type "ClusterIP") $v.tls.secret $v.service.allowPlaintext) }}
{{- fail "tokens would leave the cluster unencrypted: set tls.secret, or service.allowPlaintext" }}
{{- end }}
{{- if and (eq $v.service.type "ClusterIP") (or $v.service.nodePort $v.service.openpiNodePort) }}
{{- fail "a node port needs service.type NodePort or LoadBalancer" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "pi0.name" . }}
  labels: {{ include "pi0.labelsWith" (list . $v.service.labels) }}
  annotations: {{ include "pi0.textMap" $v.service.annotations }}
spec:
  type: {{ $v.service.type }}
  {{- pick $v.service "ipFamilyPolicy" "ipFamilies" "externalTrafficPolicy" "loadBalancerClass" "loadBalancerIP" "loadBalancerSourceRanges" | include "pi0.fields" | indent 2 }}
  selector: {{- include "pi0.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: {{ $v.service.port | default 50051 }}
      targetPort: grpc
      {{- with $v.service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
    {{- if $v.openpi }}
    - name: openpi
      port: 8000
      targetPort: openpi
      {{- with $v.service.openpiNodePort }}
      nodePort: {{ . }}
      {{- end }}
    {{- end }}
---
# Its name resolves to every ready pod, and a Controller balances itself over them.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "pi0.name" . }}-headless
  labels: {{ include "pi0.labels" . }}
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
  labels: {{ include "pi0.labelsWith" (list . (dict "app.kubernetes.io/component" "metrics")) }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "pi0.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
