{{- $engines := .Values.networkPolicy.engines | default dict }}
{{- $namespace := $engines.namespace | default .Release.Namespace }}
{{- if and $engines.pods (not (and .Values.networkPolicy.enabled .Values.gateway.enabled)) }}
  {{- fail "networkPolicy.engines needs networkPolicy.enabled and gateway.enabled" }}
{{- end }}
{{- if and (or $engines.namespace $engines.admit) (not $engines.pods) }}
  {{- fail "set networkPolicy.engines.pods to the labels of the engines and their routers" }}
{{- end }}
{{- $gateway := include "kvfence.selector" (list . "gateway") | fromYaml }}
{{- range $index, $labels := $engines.pods }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-engines-{{ $index }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "kvfence.selector" (list $ "engines") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{ toJson $labels }}
  policyTypes: [Ingress]
  ingress:
    # On every port: a KV transfer picks its own.
    - from:
        {{- include "kvfence.peer" (list $.Release.Namespace $gateway) | nindent 8 }}
        {{- range $engines.pods }}
        {{- include "kvfence.peer" (list $namespace .) | nindent 8 }}
        {{- end }}
        {{- range $engines.admit }}
        {{- include "kvfence.peer" (list .namespace .labels) | nindent 8 }}
        {{- end }}
{{- end }}
