{{- if .Values.watch.enabled }}
{{- $watch := .Values.watch }}
{{- $gateway := .Values.gateway }}
{{- $part := list . "watch" }}
{{- $own := printf "http://%s:%d" (include "kvfence.name" (list . "gateway")) (int $gateway.service.port) }}
{{- if and (not $watch.url) (or (not $gateway.enabled) $gateway.tlsSecret) }}
  {{- fail "set watch.url: the gateway is off, or serves TLS under a name of yours" }}
{{- end }}
{{- if not (or $watch.url $watch.keys) }}
  {{- fail "set watch.keys: the gateway serves nobody without a key" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvfence.metadata" $part | nindent 2 }}
  {{- with $watch.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  # Two at once would spend the budget twice, and evict each other's prefixes.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "kvfence.selector" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvfence.selector" $part | nindent 8 }}
      {{- with $watch.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "kvfence.pod" $part | nindent 6 }}
      {{- if not $watch.url }}
      # The first run starts at once. If it met no gateway, the next would be a whole interval away.
      initContainers:
        - name: wait-for-gateway
          {{- include "kvfence.container" $part | nindent 10 }}
          command:
            - python
            - -c
            - |
              import sys, time, urllib.request
              while True:
                  try:
                      urllib.request.urlopen(sys.argv[1], timeout=5)
                      break
                  except OSError as error:
                      print(f"the gateway is not ready: {error}")
                      time.sleep(5)
            - {{ $own }}/readyz
      {{- end }}
      containers:
        - name: watch
          {{- include "kvfence.container" $part | nindent 10 }}
          args:
            - watch
            - {{ $watch.url | default (print $own "/v1") | quote }}
            - --listen=0.0.0.0:9464
            - --every={{ $watch.every }}
            - --daily-budget={{ int64 $watch.dailyBudget }}
            {{- range $index, $_ := $watch.keys }}
            - --key-env=ACCOUNT_KEY_{{ $index }}
            {{- end }}
            {{- if $watch.historyClaim }}
            - --history-dir=/histories
            {{- end }}
            {{- range $watch.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with $watch.keys }}
          env:
            {{- range $index, $reference := . }}
            - name: ACCOUNT_KEY_{{ $index }}
              valueFrom:
                secretKeyRef: {{ toJson $reference }}
            {{- end }}
          {{- end }}
          ports:
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
          # Patient, because a restart renews the daily budget and ends a hold.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 10
      {{- with $watch.historyClaim }}
          volumeMounts:
            - {name: histories, mountPath: /histories}
      volumes:
        - name: histories
          persistentVolumeClaim: {claimName: {{ quote . }}}
      {{- end }}
{{- end }}
