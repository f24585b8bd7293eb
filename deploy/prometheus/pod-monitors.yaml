# For the Prometheus Operator. Both copy the pods' `kvfence` label, which the alerts select on.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kvfence
spec:
  selector:
    matchExpressions:
      - {key: kvfence, operator: In, values: [gateway, watch]}
  podTargetLabels: [kvfence]
  podMetricsEndpoints:
    - port: metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kvfence-guard
spec:
  selector:
    matchLabels: {kvfence: guard}
  podTargetLabels: [kvfence]
  podMetricsEndpoints:
    - port: http
