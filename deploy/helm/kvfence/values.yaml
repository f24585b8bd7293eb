# No value holds a secret. {name, key} names a Secret of yours and one of its keys.
image:
  repository: "" # required: where you pushed the image
  tag: "" # the chart's appVersion if empty. May end in @sha256:DIGEST
  pullPolicy: IfNotPresent
  pullSecrets: [] # names of Secrets

userId: 65532 # also the group. `platform` sets neither, for a cluster that assigns them, as OpenShift does

gateway:
  enabled: true
  replicas: 2 # of one worker each
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 8, cpuPercent: 70} # in place of replicas
  secret: {} # required {name, key}: the secret behind all salts
  previousSecret: {} # {name, key}: the one before it, during a rotation
  tlsSecret: "" # a Secret of type kubernetes.io/tls. If set, the gateway serves HTTPS
  secretEnv: {} # VARIABLE: {name, key}, for an upstream's key_env
  # The settings of docs/reference/gateway-settings.md, as YAML. The chart sets the addresses, the workers,
  # the secrets and TLS.
  config: {}
  service: {type: ClusterIP, port: 8080, annotations: {}}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  volumes: [] # for a tokenizer, ca_file or jwks_file
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: [] # one with no labelSelector gets the gateway's
  annotations: {} # of the Deployment
  podAnnotations: {}

watch:
  enabled: false
  url: "" # this release's gateway if empty. Required with no gateway, or with TLS
  keys: [] # {name, key} for each account, of different tenants
  every: 6h
  dailyBudget: 5000000
  extraArgs: [] # further options of `kvfence watch`, such as --route=chat
  historyClaim: "" # a PersistentVolumeClaim to keep histories on
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {} # of the Deployment
  podAnnotations: {}

# The metrics ports have no authentication, and say where an endpoint is weak.
networkPolicy:
  enabled: true
  monitoringNamespace: monitoring # only its pods may reach them
  # Lets only the gateway, these pods themselves and those in `admit` reach the engines.
  engines:
    pods: [] # the labels of each kind of engine and router, such as [{app: sglang}, {app: router}]
    namespace: "" # theirs. The release's if empty
    admit: [] # {namespace, labels} of other pods that must reach them, such as a metrics scraper
