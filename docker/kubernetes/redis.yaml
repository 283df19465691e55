---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchwell-redis
  labels: &labels {app.kubernetes.io/name: batchwell, app.kubernetes.io/component: redis}
spec:
  replicas: 1
  # Two at once would part the gateways from the workers. Nothing in Redis needs to survive.
  strategy: {type: Recreate}
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.4-alpine
          command: [redis-server]
          args:
            - --save
            - ""
            - --appendonly
            - "no"
            - --maxmemory
            - 8gb  # twice the budgets of as many gateways as the autoscaler may start
            - --maxmemory-policy
            - noeviction
            - --requirepass
            - $(REDIS_PASSWORD)
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: batchwell, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          livenessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 10
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources:
            requests: {cpu: "1", memory: 3Gi}
            limits: {memory: 10Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: batchwell-redis
  labels: &labels {app.kubernetes.io/name: batchwell, app.kubernetes.io/component: redis}
spec:
  selector: *labels
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
# Whoever can write to Redis can alter batches.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: batchwell-redis
  labels: &labels {app.kubernetes.io/name: batchwell, app.kubernetes.io/component: redis}
spec:
  podSelector:
    matchLabels: *labels
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: batchwell}
      ports:
        - {port: 6379}
