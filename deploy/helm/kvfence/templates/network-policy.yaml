{{- range $name := list "gateway" "watch" }}
{{- if and $.Values.networkPolicy.enabled (get $.Values $name).enabled }}
{{- $part := list $ $name }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvfence.metadata" $part | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvfence.selector" $part | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: metrics}]
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote $.Values.networkPolicy.monitoringNamespace }}
    {{- if eq $name "gateway" }}
    - ports: [{port: http}]
    {{- end }}
{{- end }}
{{- end }}
