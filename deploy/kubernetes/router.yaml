# Engines that share the pools of daemonset.yaml and publish KV events, and a router that sends each
# prompt to an engine whose GPU or pool holds it. The router's image has `pip install vllm-router`.
apiVersion: v1
kind: Service
metadata:
  name: vllm-routed
spec:
  clusterIP: None  # This gives each engine a name of its own.
  selector: {app.kubernetes.io/name: vllm-routed}
  ports:
    - {name: http, port: 8000}
    - {name: events, port: 5557}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vllm-routed
spec:
  replicas: 2  # The router's flags list each of them.
  serviceName: vllm-routed
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: vllm-routed}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm-routed}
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
          args:
            # Events carry the prompts' tokens, so let only the router reach this port.
            - --kv-events-config
            - '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557"}'
            - --block-size=64
          env:
            - {name: SHMCACHE_POOL, value: /pool/shmcache.default}
            - {name: SHMCACHE_VLLM, value: "1"}
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm}
          ports:
            - {name: http, containerPort: 8000}
            - {name: events, containerPort: 5557}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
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
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: pool
          hostPath: {path: /dev/shm, type: Directory}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-router
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: vllm-router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm-router}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10003
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: registry.example.com/vllm-router:0.1.17
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port=30000
            - --policy=kv_aware
            - --kv-event-model=Qwen/Qwen3-8B
            - --kv-event-block-size=64  # the engines' --block-size
            - --kv-event-source=http://vllm-routed-0.vllm-routed:8000=tcp://vllm-routed-0.vllm-routed:5557
            - --kv-event-source=http://vllm-routed-1.vllm-routed:8000=tcp://vllm-routed-1.vllm-routed:5557
            - --worker-urls
            - http://vllm-routed-0.vllm-routed:8000
            - http://vllm-routed-1.vllm-routed:8000
          ports:
            - {name: http, containerPort: 30000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
