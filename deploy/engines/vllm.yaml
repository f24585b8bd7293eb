# Adds the guard and the start-up gate to a vLLM Deployment or StatefulSet. Set the container's
# name, image and port to yours, and let prefill roll out before you patch decode:
#   kubectl patch deployment NAME --patch-file deploy/engines/vllm.yaml
spec:
  template:
    metadata:
      labels:
        kvfence: guard # tells the alerts to expect the guard's metrics
    spec:
      # A Service named kvfence-guard would add variables that the guard refuses as unknown.
      enableServiceLinks: false
      containers:
        - name: vllm
          image: vllm-kvfence:0.33.0 # built with deploy/engines/Dockerfile. Remove after stock-image.yaml
          ports:
            # This renames the port: if a Service targets it by another name, use that here and below.
            - {name: http, containerPort: 8000}
          env:
            # If you set VLLM_PLUGINS, add kvfence to it.
            - {name: KVFENCE_GUARD, value: enforce} # try observe first, to look for false alarms
            - name: KVFENCE_GUARD_KEY # the same on prefill and decode
              valueFrom:
                secretKeyRef: {name: kvfence-guard, key: key}
            - {name: KVFENCE_GUARD_REQUIRE_SALT, value: "0"} # "1" once the gateway salts all traffic
          startupProbe:
            # A probe may have one handler, so null removes any other.
            httpGet: null
            tcpSocket: null
            exec:
              # Add --key-env VAR if the node has an API key. On prefill, add --context-length N
              # if decode's context is larger.
              command: [kvfence, gate, "http://127.0.0.1:8000", --wait, "0"]
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 90 # 30 minutes to load
          # A draining node fails /health, finishes its requests and exits by itself. A liveness
          # probe on /health would cut those requests short.
          readinessProbe:
            exec: null
            tcpSocket: null
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
