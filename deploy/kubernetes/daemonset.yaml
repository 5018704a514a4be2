# One pool on each GPU node, in the node's /dev/shm. vllm.yaml attaches engines to it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: shmcache
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: shmcache}
  updateStrategy:
    type: RollingUpdate
    # A pool has one daemon, so the old pod must leave before the new one starts.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: shmcache}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      # A Service named shmcache would otherwise fill the environment with SHMCACHE_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: shmcache
          image: registry.example.com/shmcache:0.2.0
          args: [daemon, --size=64GiB, --group=10001, "--metrics=0.0.0.0:9464"]
          env:
            - {name: SHMCACHE_POOL, value: /pool/shmcache.default}
          ports:
            - {name: metrics, containerPort: 9464}
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources:
            # The pool, 0.5% for the kernel's tables, and the daemon. Keep the request although a
            # replacement pod seems to use none of it: it is what reserves the pool's memory.
            requests: {cpu: 100m, memory: 65Gi}
            limits: {memory: 65Gi}
          securityContext:
            allowPrivilegeEscalation: false
            # With SYS_NICE, the default seccomp profile allows the NUMA policy that spreads the pool.
            capabilities: {drop: [ALL], add: [SYS_NICE]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: pool, mountPath: /pool}
      volumes:
        - name: pool
          hostPath: {path: /dev/shm, type: Directory}
