# Engines that share the pool of daemonset.yaml with the other engines on their node.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10002
        runAsGroup: 10002
        supplementalGroups: [10001]  # the daemon's --group
        seccompProfile: {type: RuntimeDefault}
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
          hostPath: {path: /dev/shm, type: Directory}
