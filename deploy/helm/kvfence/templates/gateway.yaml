{{- if .Values.gateway.enabled }}
{{- $gateway := .Values.gateway }}
{{- $part := list . "gateway" }}
{{- $config := include "kvfence.gatewayConfig" . }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $gateway.tlsSecret) }}
{{- $scaling := $gateway.autoscaling | default dict }}
{{- $least := int ($scaling.minReplicas | default 2) }}
{{- $most := int (ternary ($scaling.maxReplicas | default 8) $gateway.replicas (not (empty $scaling.enabled))) }}
{{- if and $scaling.enabled (gt $least $most) }}
  {{- fail "gateway.autoscaling.minReplicas is above maxReplicas" }}
{{- end }}
{{- if not $gateway.secret }}
  {{- fail "set gateway.secret to the {name, key} of the Secret that salts are derived from" }}
{{- end }}
{{- if not $gateway.config.upstream }}
  {{- fail "set gateway.config.upstream to a list with the url of an engine or router" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvfence.metadata" $part | nindent 2 }}
data:
  kvfence.toml: |
    {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvfence.metadata" $part | nindent 2 }}
  {{- with $gateway.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- if not $scaling.enabled }}
  replicas: {{ $gateway.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "kvfence.selector" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvfence.selector" $part | nindent 8 }}
      annotations: {{ merge (dict "checksum/config" (sha256sum $config)) ($gateway.podAnnotations | default dict) | toJson }}
    spec:
      {{- include "kvfence.pod" $part | nindent 6 }}
      terminationGracePeriodSeconds: {{ add 15 (dig "limits" "shutdown_seconds" 30 $gateway.config) }}
      containers:
        - name: gateway
          {{- include "kvfence.container" $part | nindent 10 }}
          args: [gateway, --config, /etc/kvfence/kvfence.toml]
          {{- with $gateway.secretEnv }}
          env:
            {{- range $name, $reference := . }}
            - name: {{ quote $name }}
              valueFrom:
                secretKeyRef: {{ toJson $reference }}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # SIGTERM closes the port at once, and the Service takes a moment to forget the pod.
            preStop:
              exec:
                command: [sleep, "5"]
          volumeMounts:
            - {name: config, mountPath: /etc/kvfence, readOnly: true}
            {{- range $gateway.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          projected:
            defaultMode: 288 # 0440
            sources:
              - configMap:
                  name: {{ include "kvfence.name" $part }}
              {{- range $path, $reference := dict "secret" $gateway.secret "previous-secret" $gateway.previousSecret }}
              {{- with $reference }}
              - secret:
                  name: {{ quote .name }}
                  items:
                    - {key: {{ quote .key }}, path: {{ $path }}}
              {{- end }}
              {{- end }}
              {{- with $gateway.tlsSecret }}
              - secret:
                  name: {{ quote . }}
                  items:
                    - {key: tls.crt, path: tls.crt}
                    - {key: tls.key, path: tls.key}
              {{- end }}
        {{- range $gateway.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvfence.metadata" $part | nindent 2 }}
  {{- with $gateway.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $gateway.service.type }}
  selector:
    {{- include "kvfence.selector" $part | nindent 4 }}
  ports:
    - {name: {{ lower $scheme }}, port: {{ $gateway.service.port }}, targetPort: http}
{{- if $scaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "kvfence.metadata" $part | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "kvfence.name" $part }}}
  minReplicas: {{ $least }}
  maxReplicas: {{ $most }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $scaling.cpuPercent | default 70 }}}
{{- end }}
{{- if gt $most 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvfence.metadata" $part | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "kvfence.selector" $part | nindent 6 }}
{{- end }}
{{- end }}
