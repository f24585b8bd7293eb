# A gateway in front of a prefill and decode pair, and a watch that audits through it.
image:
  repository: registry.example/kvfence

gateway:
  secret: {name: kvfence-gateway, key: secret}
  config:
    upstream:
      - url: http://router:30000
        nodes: [http://prefill:30000, http://decode:30000]
    # Each hash comes from `kvfence gateway key`. The gateway refuses to start with these stand-ins.
    tenant:
      - {id: acme, key_sha256: [HASH_OF_ACME]}
      - {id: watch-a, key_sha256: [HASH_OF_WATCH_A]}
      - {id: watch-b, key_sha256: [HASH_OF_WATCH_B]}

watch:
  enabled: true
  keys:
    - {name: kvfence-watch, key: a}
    - {name: kvfence-watch, key: b}

# Put in the labels of your own pods: a policy that selects none protects none.
# networkPolicy:
#   engines:
#     pods: [{app: router}, {app: prefill}, {app: decode}]
#     admit: [{namespace: monitoring, labels: {app.kubernetes.io/name: prometheus}}]
