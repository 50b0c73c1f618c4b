# Serves what KServe's TorchServe runtime serves. A predictor chooses it with `runtime: stoker`.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: stoker
  annotations:
    # So that KServe sets TS_SERVICE_ENVELOPE for the service's protocol. With a KServe that does
    # not read this, give the predictor that variable: kserve for v1, or kservev2.
    serving.kserve.io/server-type: torchserve
spec:
  supportedModelFormats:
    - {name: pytorch, version: "1", autoSelect: false}
  protocolVersions: [v1, v2, grpc-v2]
  annotations:
    prometheus.kserve.io/port: "8082"
    prometheus.kserve.io/path: /metrics
  containers:
    - name: kserve-container
      # Replace this with the address of your `./build_and_push.sh --torchserve`.
      image: registry.invalid/stoker:torchserve-gpu
      args:
        - torchserve
        - --start
        - --foreground
        - --model-store=/mnt/models/model-store
        - --ts-config=/mnt/models/config/config.properties
        # KServe's callers send none.
        - --disable-token-auth
      env:
        # A runtime cannot set the grace period, so the preStop wait and the drain fit the usual 30 s.
        - {name: STOKER_DRAIN_S, value: "19"}
        - {name: STOKER_MAX_CONNECTION_S, value: "3"}
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "1", memory: 2Gi}
      startupProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 900
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 2
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      lifecycle:
        preStop:
          exec: {command: [sleep, "9"]}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: stoker-tmp, mountPath: /tmp}
        - {name: stoker-shm, mountPath: /dev/shm}
  volumes:
    - {name: stoker-tmp, emptyDir: {}}
    - {name: stoker-shm, emptyDir: {medium: Memory}}
