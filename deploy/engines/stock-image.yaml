# Puts kvfence into an engine's stock image, for sglang.yaml or vllm.yaml to turn on. Set the
# container's name, kvfence's image and the path of kvfence.pth to yours:
#   kubectl patch deployment NAME --patch-file deploy/engines/stock-image.yaml
spec:
  template:
    spec:
      volumes:
        - {name: kvfence, emptyDir: {}}
      initContainers:
        - name: copy-kvfence
          image: registry.example/kvfence:0.1.0
          command: [python, -m, kvfence.guard.bundle, /kvfence]
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {cpu: "1", memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: kvfence, mountPath: /kvfence}
      containers:
        - name: sglang
          volumeMounts:
            - {name: kvfence, mountPath: /kvfence, readOnly: true} # the same path as above
            - {name: kvfence, subPath: kvfence, mountPath: /usr/local/bin/kvfence, readOnly: true}
            - name: kvfence
              subPath: kvfence.pth
              # In the folder that this prints in the engine's container:
              #   python3 -c 'import site; print(site.getsitepackages()[0])'
              mountPath: /usr/local/lib/python3.12/dist-packages/kvfence.pth
              readOnly: true
