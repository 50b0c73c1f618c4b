# Required. `stoker build --push` prints an image's address.
image: ""
imagePullSecrets: []

# With neither a claim nor a source, the model is the one in the image.
model:
  claim: "" # A PersistentVolumeClaim, which is mounted read-only at /opt/ml/model.
  subPath: "" # The model's folder within that volume.
  source: "" # What to give `stoker serve`, such as an s3:// address.

# Stoker's settings, by name, such as `deadline_s: 20`. Unless given here, drain_s is the deadline,
# and max_connection_s is a third of preStopS.
settings: {}
# Other variables, as a container has them. STOKER_API_KEY belongs here, from a Secret.
env: []

replicas: 2
gpus: 1
resources:
  requests: {cpu: 1, memory: 8Gi}
  limits: {memory: 8Gi}

# Replaces `replicas`. The cluster must offer stoker_active_requests as a custom metric of pods.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  activeRequests: 4 # For each pod, on average.

# The longest start: by default 900 s each to download, to install requirements and to load.
startupS: 2700
# How long a pod that is going keeps serving, while the cluster stops sending it callers.
preStopS: 15

serviceType: ClusterIP
serviceAccountName: ""
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
