{{- $v := .Values }}
{{- if and $v.tls.clientCaSecret (not $v.tls.secret) }}
{{- fail "tls.clientCaSecret needs tls.secret" }}
{{- end }}
{{- include "pi0.checkPaths" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "pi0.name" . }}
  labels: {{ include "pi0.labels" . }}
  annotations: {{ include "pi0.textMap" $v.deploymentAnnotations }}
spec:
  {{- if not (kindIs "invalid" $v.revisionHistoryLimit) }}
  revisionHistoryLimit: {{ $v.revisionHistoryLimit }}
  {{- end }}
  {{- if not $v.autoscaling.enabled }}
  replicas: {{ $v.replicas }}
  {{- else }}
  {{- /* Dropping the field from a live Deployment would cut it to one pod. */}}
  {{- with lookup "apps/v1" "Deployment" .Release.Namespace (include "pi0.name" .) }}
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- end }}
  selector:
    matchLabels: {{- include "pi0.selector" . | nindent 6 }}
  # Without spareGpu, an old pod is told to stop at once, and serves its robots until a new one
  # takes them. If that one waits for its GPU, the drain runs out and the update still completes.
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: {{ ternary 0 1 $v.spareGpu }}
  progressDeadlineSeconds: {{ add $v.startupSeconds $v.drainSeconds 300 }}
  template:
    metadata:
      labels: {{ include "pi0.labelsWith" (list . $v.podLabels) }}
      {{- $checksum := dict "checksum/recipe" (toJson $v.recipe | sha256sum) }}
      annotations: {{ include "pi0.textMap" (merge (ternary dict $checksum (empty $v.checkpoint)) ($v.podAnnotations | default dict)) }}
    spec:
      serviceAccountName: {{ include "pi0.serviceAccount" . | quote }}
      automountServiceAccountToken: false
      # A Service named pi0 would set PI0_PORT. The server ignores those, but needs none.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $v.drainSeconds 15 }}
      {{- $defaults := .Files.Get "files/security.yaml" | fromYaml }}
      securityContext: {{ include "pi0.overridden" (list $defaults.pod $v.podSecurityContext) }}
      {{- pick $v "runtimeClassName" "priorityClassName" "schedulerName" "dnsPolicy" "dnsConfig" "hostAliases" "initContainers" | include "pi0.fields" | indent 6 }}
      {{- with $v.topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- $ourPods := dict "matchLabels" (include "pi0.selector" $ | fromYaml) }}
        {{- range . }}
        - {{ set (deepCopy .) "labelSelector" (.labelSelector | default $ourPods) | toJson }}
        {{- end }}
      {{- end }}
      imagePullSecrets: {{ concat ($v.image.pullSecrets | default list) ($v.imagePullSecrets | default list) | toJson }}
      nodeSelector: {{ include "pi0.textMap" $v.nodeSelector }}
      affinity: {{ toJson $v.affinity }}
      tolerations: {{ toJson $v.tolerations }}
      containers:
        - name: server
          image: {{ list (printf "%s:%s" $v.image.repository (include "pi0.imageTag" .)) $v.image.digest | compact | join "@" | quote }}
          imagePullPolicy: {{ $v.image.pullPolicy }}
          args:
            {{- if $v.checkpoint }}
            - {{ include "pi0.argument" (printf "--checkpoint=%s" $v.checkpoint) }}
            - {{ include "pi0.argument" (printf "--policy-name=%s" (include "pi0.text" ($v.policyName | default .Release.Name))) }}
            {{- else }}
            - --policies=/etc/pi0/policies/policies.json
            {{- end }}
            {{- with $v.config }}
            - {{ include "pi0.argument" (printf "--config=%s" .) }}
            {{- end }}
            {{- if $v.recipe }}
            - --recipe=/etc/pi0/recipe/recipe.json
            {{- end }}
            - --device={{ ternary "cuda" "cpu" $v.gpu }}
            - --host=0.0.0.0  # the server takes this to mean IPv6 as well
            - --token-file=/etc/pi0/tokens/tokens
            - --operator-token-file=/etc/pi0/operators/tokens
            {{- if $v.tls.secret }}
            - --tls-cert=/etc/pi0/tls/tls.crt
            - --tls-key=/etc/pi0/tls/tls.key
            {{- end }}
            {{- if $v.tls.clientCaSecret }}
            - --tls-client-ca=/etc/pi0/client-ca/ca.crt
            {{- end }}
            {{- if $v.openpi }}
            - --openpi-port=8000
            {{- end }}
            - --drain-seconds={{ int $v.drainSeconds }}
            - --log-format=json
            {{- range $v.extraArgs }}
            - {{ include "pi0.argument" . }}
            {{- end }}
          env: {{ toJson $v.env }}
          {{- pick $v "envFrom" | include "pi0.fields" | indent 10 }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
            {{- if $v.openpi }}
            - {name: openpi, containerPort: 8000}
            {{- end }}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: {{ div $v.startupSeconds 2 }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{ include "pi0.resources" . }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{ include "pi0.overridden" (list $defaults.container $v.securityContext) }}
          # Never by subPath, which would hide later changes to a Secret or ConfigMap.
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: tokens, mountPath: /etc/pi0/tokens, readOnly: true}
            - {name: operators, mountPath: /etc/pi0/operators, readOnly: true}
            {{- if not $v.checkpoint }}
            - {name: policies, mountPath: /etc/pi0/policies, readOnly: true}
            {{- end }}
            {{- if $v.recipe }}
            - {name: recipe, mountPath: /etc/pi0/recipe, readOnly: true}
            {{- end }}
            {{- if $v.tls.secret }}
            - {name: tls, mountPath: /etc/pi0/tls, readOnly: true}
            {{- end }}
            {{- if $v.tls.clientCaSecret }}
            - {name: client-ca, mountPath: /etc/pi0/client-ca, readOnly: true}
            {{- end }}
            {{- if $v.checkpointClaim }}
            - {name: checkpoints, mountPath: /checkpoints, readOnly: true}
            {{- end }}
            {{- range $v.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- range $v.extraContainers }}
        - {{ toJson . }}
        {{- end }}
      volumes:
        - name: cache
          {{- if $v.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ quote $v.cacheClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: tmp
          emptyDir: {}
        {{- range $name, $secret := dict "tokens" (include "pi0.tokenSecret" .) "operators" (include "pi0.operatorSecret" .) "tls" $v.tls.secret "client-ca" $v.tls.clientCaSecret }}
        {{- if $secret }}
        - name: {{ $name }}
          secret: {secretName: {{ quote $secret }}, defaultMode: 0440}
        {{- end }}
        {{- end }}
        {{- if not $v.checkpoint }}
        - name: policies
          configMap: {name: {{ include "pi0.name" . }}-policies}
        {{- end }}
        {{- if $v.recipe }}
        - name: recipe
          configMap: {name: {{ include "pi0.name" . }}-recipe}
        {{- end }}
        {{- with $v.checkpointClaim }}
        - name: checkpoints
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
        {{- end }}
        {{- range $v.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
