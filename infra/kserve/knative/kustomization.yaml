# Knative refuses a container's hooks. It has a preStop of its own, and balances each request.
resources: [../standard]
patches:
  - target: {kind: ServingRuntime}
    patch: |
      - {op: remove, path: /spec/containers/0/lifecycle}
      - {op: remove, path: /spec/containers/0/env}
