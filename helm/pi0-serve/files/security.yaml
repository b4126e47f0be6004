# The security contexts that podSecurityContext and securityContext change. They are not in
# values.yaml, because `helm upgrade --reuse-values` ignores a newer chart's defaults there.
pod:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
container:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
