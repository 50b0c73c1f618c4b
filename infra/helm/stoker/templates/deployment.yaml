{{- $defaults := dict
  "port" 8080
  "drain_s" (.Values.settings.deadline_s | default 58)
  "max_connection_s" (divf .Values.preStopS 3) }}
{{- $settings := mergeOverwrite $defaults .Values.settings }}
{{- range .Values.env }}
{{- if has .name (list "STOKER_PORT" "STOKER_DRAIN_S" "STOKER_DEADLINE_S" "STOKER_MAX_CONNECTION_S") }}
{{- fail (printf "Give %s as settings.%s, since the chart depends on it." .name (trimPrefix "STOKER_" .name | lower)) }}
{{- end }}
{{- end }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpus }}
{{- $_ := merge $resources (dict "limits" (dict "nvidia.com/gpu" .Values.gpus)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "stoker.metadata" . }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupS 600 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "stoker.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "stoker.labels" . | nindent 8 }}
      {{- $scraping := dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString $settings.port) }}
      annotations: {{ mergeOverwrite $scraping .Values.podAnnotations | toJson }}
    spec:
      terminationGracePeriodSeconds: {{ addf .Values.preStopS $settings.drain_s 5 | ceil | int }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      serviceAccountName: {{ .Values.serviceAccountName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: stoker
          image: {{ required "Give the image's address: --set image=ADDRESS" .Values.image | quote }}
          args:
            - serve
            {{- with .Values.model.source }}
            - {{ include "stoker.text" . }}
            {{- end }}
          env:
            {{- range $name, $value := $settings }}
            - name: STOKER_{{ upper $name }}
              value: {{ include "stoker.text" $value }}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $settings.port }}}
          resources: {{ toJson $resources }}
          startupProbe:
            httpGet: {path: /ping, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .Values.startupS 2 }}
          readinessProbe:
            httpGet: {path: /ping, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # Patient, since Stoker replaces its own workers and front sooner than a pod restarts.
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ .Values.preStopS | quote }}]}
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- if .Values.model.claim }}
            - name: model
              mountPath: /opt/ml/model
              subPath: {{ .Values.model.subPath | quote }}
              readOnly: true
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
        {{- with .Values.model.claim }}
        - name: model
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
        {{- end }}
