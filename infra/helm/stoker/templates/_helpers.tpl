{{- define "stoker.labels" -}}
app.kubernetes.io/name: stoker
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "stoker.metadata" -}}
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "stoker.labels" . | nindent 4 }}
{{- end }}

{{/*
A value as the text of an argument or a variable. Kubernetes would expand $(NAME), YAML reads `off`
as false, and Helm would print a million as 1e+06.
*/}}
{{- define "stoker.text" -}}
{{- if kindIs "bool" . }}{{ ternary "on" "off" . | quote }}
{{- else if kindIs "string" . }}{{ replace "$" "$$" . | quote }}
{{- else }}{{ toJson . | quote }}
{{- end }}
{{- end }}
