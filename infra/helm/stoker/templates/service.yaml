apiVersion: v1
kind: Service
{{ include "stoker.metadata" . }}
spec:
  type: {{ .Values.serviceType }}
  selector: {{- include "stoker.labels" . | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
