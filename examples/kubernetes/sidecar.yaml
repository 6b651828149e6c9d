# An application with the sidecar beside it. Set the two images, apply role.yaml, and make the token first:
#   kubectl create secret generic asyncrunner --from-literal=token=$(openssl rand -hex 32)
apiVersion: v1
kind: ConfigMap
metadata: {name: asyncrunner}
data:
  asyncrunner.yaml: |
    backends:
      cluster: {type: kubernetes, image: "debian:12"}
    destinations:
      standard: {cores: 1, memory: 2G, limits: {memory: 64G}}
    retention: 30d
---
# A StatefulSet, since the state must outlive the Pod and have one runner at a time.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: application}
spec:
  serviceName: application
  replicas: 1
  selector: {matchLabels: {app: application}}
  template:
    metadata: {labels: {app: application}}
    spec:
      serviceAccountName: asyncrunner
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      initContainers:
        # With this restart policy, it starts before the application and stops after it.
        - name: asyncrunner
          restartPolicy: Always
          image: asyncrunner
          # On loopback, which only this Pod's containers and `kubectl port-forward` can reach.
          args: [serve, --config, /config/asyncrunner.yaml, --state, /data/state, --listen, "127.0.0.1:8642", --json]
          env:
            - &token {name: ASYNCRUNNER_TOKEN, valueFrom: {secretKeyRef: {name: asyncrunner, key: token}}}
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: data, mountPath: /data}
          # Not httpGet, which comes from outside the Pod.
          startupProbe:
            exec: &healthy
              command: [python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8642/healthz')"]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe: {exec: *healthy, periodSeconds: 30, timeoutSeconds: 10}
          resources: {requests: {cpu: 100m, memory: 256Mi}}
      containers:
        - name: application
          image: application
          env:
            - {name: ASYNCRUNNER_URL, value: "http://127.0.0.1:8642"}
            - *token
      volumes:
        - {name: config, configMap: {name: asyncrunner}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
