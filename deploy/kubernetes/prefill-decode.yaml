# A prefill engine and a decode engine in one pod, and so on one node, with the pool of
# daemonset.yaml as the only link between them. The router's image has `pip install vllm-router`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-prefill-decode
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: vllm-prefill-decode}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm-prefill-decode}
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
        - &engine
          name: prefill
          image: registry.example.com/vllm-shmcache:0.2.0
          command: [vllm, serve, Qwen/Qwen3-8B, --host=127.0.0.1, --port=8001]
          env:
            - {name: SHMCACHE_POOL, value: /pool/shmcache.default}
            - {name: SHMCACHE_VLLM, value: "1"}
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: pool, mountPath: /pool}
            - {name: home, mountPath: /home/vllm}
            - {name: shm, mountPath: /dev/shm}
        - <<: *engine
          name: decode
          command: [vllm, serve, Qwen/Qwen3-8B, --host=127.0.0.1, --port=8002]
        - name: router
          image: registry.example.com/vllm-router:0.1.17
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --vllm-pd-disaggregation
            - --prefill
            - http://127.0.0.1:8001
            - --decode
            - http://127.0.0.1:8002
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext: *unprivileged
      volumes:
        - name: home
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
        - name: pool
          hostPath: {path: /dev/shm, type: Directory}
