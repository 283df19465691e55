---
# Each pod is a gateway with its own workers, which hand it their batches in shared memory.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchwell-gateway
  labels: &labels {app.kubernetes.io/name: batchwell, app.kubernetes.io/component: gateway}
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
      terminationGracePeriodSeconds: 35  # its workers may take 25 s to finish their tasks
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: batchwell.invalid/batchwell
          args: [serve, /etc/batchwell/pipelines.yaml]
          env:
            - name: BATCHWELL_TOKEN
              valueFrom:
                secretKeyRef: {name: batchwell, key: token}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: batchwell, key: redis-password}
            - {name: BATCHWELL_REDIS, value: "redis://:$(REDIS_PASSWORD)@batchwell-redis:6379"}
            - {name: BATCHWELL_BUDGET, value: 512MiB}
            - {name: BATCHWELL_INDEX_STORE, value: /indexes}
            # One process for each requested core, so that a busy pod is at 100%.
            - name: BATCHWELL_WORKERS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            - {name: BATCHWELL_GATEWAYS, value: "1"}  # raise it with the cores; see docs/sizing.md
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8080}
          # /healthz answers during a scan, so no scan is too long for these.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 5
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {memory: 16Gi}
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
# Headless: its name has the address of every ready pod, and ranks spread over those by themselves.
apiVersion: v1
kind: Service
metadata:
  name: batchwell
  labels: &labels {app.kubernetes.io/name: batchwell, app.kubernetes.io/component: gateway}
spec:
  clusterIP: None
  selector: *labels
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: batchwell-gateway
  labels: &labels {app.kubernetes.io/name: batchwell, app.kubernetes.io/component: gateway}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: *labels
---
# Workers make only what trainers are about to take, so their CPU follows the demand.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: batchwell-gateway
  labels: {app.kubernetes.io/name: batchwell, app.kubernetes.io/component: gateway}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: batchwell-gateway}
  minReplicas: 2
  maxReplicas: 8  # raise Redis's memory with it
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
