{{/* Those that name a part take (list $ "gateway") or (list $ "watch"). */}}
{{/* `helm upgrade --reuse-values` keeps an older chart's defaults, so a newer value may be absent. */}}

{{- define "kvfence.name" -}}
{{ (first .).Release.Name }}-{{ last . }}
{{- end }}

{{- define "kvfence.selector" -}}
app.kubernetes.io/name: kvfence
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
kvfence: {{ last . }}
{{- end }}

{{- define "kvfence.metadata" -}}
name: {{ include "kvfence.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "kvfence.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "kvfence.pod" -}}
{{- $values := (first .).Values -}}
{{- $part := get $values (last .) -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  {{- $user := $values.userId | default 65532 }}
  {{- if not (kindIs "string" $user) }}
  runAsUser: {{ int64 $user }}
  runAsGroup: {{ int64 $user }}
  fsGroup: {{ int64 $user }}
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
nodeSelector: {{ toJson $part.nodeSelector }}
tolerations: {{ toJson $part.tolerations }}
{{- with $part.affinity }}
affinity: {{ toJson . }}
{{- end }}
{{- with $part.topologySpreadConstraints }}
{{- $own := dict "labelSelector" (dict "matchLabels" (include "kvfence.selector" $ | fromYaml)) }}
topologySpreadConstraints:
  {{- range . }}
  - {{ ternary . (merge (dict) . $own) (hasKey . "labelSelector") | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A NetworkPolicy's peer, from (list NAMESPACE LABELS). In one item, so that both must match. */}}
{{- define "kvfence.peer" -}}
- namespaceSelector:
    matchLabels:
      kubernetes.io/metadata.name: {{ first . | quote }}
  podSelector:
    matchLabels: {{ last . | toJson }}
{{- end }}

{{- define "kvfence.container" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{ toJson (get $root.Values (last .)).resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* One value as TOML. toToml would write the values' integers as floats, which kvfence refuses. */}}
{{- define "kvfence.toml" -}}
{{- $items := list -}}
{{- if kindIs "map" . -}}
  {{- range $key, $value := . -}}
    {{- if not (kindIs "invalid" $value) -}}
      {{- $items = append $items (printf "%s = %s" (toJson $key) (include "kvfence.toml" $value)) -}}
    {{- end -}}
  {{- end -}}
  {{- printf "{ %s }" (join ", " $items) -}}
{{- else if kindIs "slice" . -}}
  {{- range . -}}
    {{- $items = append $items (include "kvfence.toml" .) -}}
  {{- end -}}
  {{- printf "[%s]" (join ", " $items) -}}
{{- else -}}
  {{- toJson . -}}
{{- end -}}
{{- end }}

{{- define "kvfence.gatewayConfig" -}}
{{- $gateway := .Values.gateway -}}
version = 1
listen = "0.0.0.0:8080"
metrics_listen = "0.0.0.0:9464"
secret_file = "secret"
{{- if $gateway.previousSecret }}
previous_secret_file = "previous-secret"
{{- end }}
{{- if $gateway.tlsSecret }}
tls = { cert_file = "tls.crt", key_file = "tls.key" }
{{- end }}
{{- range $key, $value := $gateway.config }}
{{ $key }} = {{ include "kvfence.toml" $value }}
{{- end }}
{{- end }}
