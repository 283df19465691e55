---
# Further workers, for machines that trainers cannot reach. Their batches travel through Redis.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchwell-worker
  labels: &labels {app.kubernetes.io/name: batchwell, app.kubernetes.io/component: worker}
spec:
  # No replicas here, or each apply would undo the autoscaler's choice.
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      # Or a service's name would become variables that begin with BATCHWELL_, as flags do.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35  # a worker may take 25 s to finish its tasks
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: batchwell.invalid/batchwell
          args: [worker, /etc/batchwell/pipelines.yaml]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: batchwell, key: redis-password}
            - {name: BATCHWELL_REDIS, value: "redis://:$(REDIS_PASSWORD)@batchwell-redis:6379"}
            - {name: BATCHWELL_INDEX_STORE, value: /indexes}
            # One process for each requested core, so that a busy pod is at 100%.
            - name: BATCHWELL_WORKERS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            - {name: BATCHWELL_PROBE_HOST, value: 0.0.0.0}  # of IPv4 and IPv6
            - {name: BATCHWELL_PROBE_PORT, value: "8080"}
          ports:
            - {name: probes, containerPort: 8080}
          # /healthz answers during a scan, so no scan is too long for these.
          startupProbe:
            httpGet: {path: /healthz, port: probes}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: probes}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 3
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/batchwell, readOnly: true}
            - {name: data, mountPath: /data, readOnly: true}
            - {name: indexes, mountPath: /indexes}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: batchwell}}
        # For your own data: {name: data, persistentVolumeClaim: {claimName: NAME, readOnly: true}}
        - {name: data, emptyDir: {}}
        # So that one pod scans for all: {name: indexes, persistentVolumeClaim: {claimName: NAME}}
        - {name: indexes, emptyDir: {}}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
# Workers make only what trainers are about to take, so their CPU follows the demand.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: batchwell-worker
  labels: {app.kubernetes.io/name: batchwell, app.kubernetes.io/component: worker}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: batchwell-worker}
  minReplicas: 1
  maxReplicas: 8  # about as much pose data as one Redis carries
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 65}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 900  # so that a pause for validation loses no workers
      policies:
        - {type: Percent, value: 25, periodSeconds: 60}
