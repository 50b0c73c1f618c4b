apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "stoker.metadata" . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "stoker.labels" . | nindent 6 }}
