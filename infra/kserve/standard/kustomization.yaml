resources: [runtime.yaml]
