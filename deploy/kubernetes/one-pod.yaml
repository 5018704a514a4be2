# For clusters that forbid hostPath: the pool lives and dies with one pod. It outlives restarts of
# the containers, and every engine added to the pod shares it. Needs Kubernetes 1.29 or later.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-shmcache
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: vllm-shmcache}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm-shmcache}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: shmcache
          image: registry.example.com/shmcache:0.2.0
          restartPolicy: Always  # a sidecar
          args: [daemon, --size=64GiB, "--metrics=0.0.0.0:9464"]
          env:
            - {name: SHMCACHE_POOL, value: /pool/shmcache.default}
          ports:
            - {name: metrics, containerPort: 9464}
          # No readiness probe: trouble with the cache must not take the engine out of service.
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          resources:
            # The pool, 0.5% for the kernel's tables, and the daemon.
            requests: {cpu: 100m, memory: 65Gi}
            limits: {memory: 65Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: pool, mountPath: /pool}
      containers:
        - name: vllm
          image: registry.example.com/vllm-shmcache:0.2.0
          command: [vllm, serve, Qwen/Qwen3-8B]
          env:
            - {name: SHMCACHE_POOL, value: /pool/shmcache.default}
            - {name: SHMCACHE_VLLM, value: "1"}
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            # The engine alone: the pool is charged to the daemon that allocated it.
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: pool, mountPath: /pool}
            - {name: home, mountPath: /home/vllm}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: home
          emptyDir: {}
        - name: shm  # vLLM's own, for talk between its processes
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: pool
          emptyDir: {medium: Memory, sizeLimit: 65Gi}
