{{- include "shmcache.fillBlanks" . }}
{{- if .Values.vllm.model }}
{{- $component := list . "vllm" }}
{{- $routed := eq .Values.router.mode "kv-aware" }}
{{- $sidecar := eq .Values.scope "pod" }}
{{- $flags := list (print "--host=" .Values.vllm.host) "--port=8000" }}
{{- if $routed }}
{{- $events := `--kv-events-config={"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557"}` }}
{{- $flags = concat $flags (list $events (print "--block-size=" .Values.router.blockSize)) }}
{{- end }}
{{- if not $routed }}
apiVersion: v1
kind: Service
metadata: {{- include "shmcache.metadata" $component | nindent 2 }}
spec:
  selector: {{- include "shmcache.selector" $component | nindent 4 }}
  ports:
    - {name: http, port: 8000}
{{- end }}
---
apiVersion: apps/v1
kind: {{ $routed | ternary "StatefulSet" "Deployment" }}
metadata: {{- include "shmcache.metadata" $component | nindent 2 }}
spec:
  replicas: {{ .Values.vllm.replicas }}
  {{- if $routed }}
  serviceName: {{ include "shmcache.name" . }}-engines
  podManagementPolicy: Parallel
  {{- end }}
  selector:
    matchLabels: {{- include "shmcache.selector" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "shmcache.selector" $component | nindent 8 }}
      {{- if $sidecar }}
      annotations: {{- include "shmcache.scrapeAnnotations" . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "shmcache.pod" (list . 10002) | nindent 6 }}
      {{- include "shmcache.nodes" . | nindent 6 }}
      initContainers:
        - name: add-shmcache
          {{- include "shmcache.image" . | nindent 10 }}
          command: [cp, -R, /bundle, /shmcache]
          {{- include "shmcache.smallResources" . | nindent 10 }}
          securityContext: {{- include "shmcache.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: shmcache, mountPath: /shmcache}
        {{- if $sidecar }}
        {{- /* It has no readiness probe: trouble with the cache must not take the engine out of service. */}}
        - {{ include "shmcache.daemon" . | indent 10 | trim }}
          restartPolicy: Always
        {{- end }}
      containers:
        {{- if eq .Values.router.mode "prefill-decode" }}
        {{- range $role, $port := dict "prefill" 8001 "decode" 8002 }}
        - {{ include "shmcache.engine" (list $ $role (list "--host=127.0.0.1" (print "--port=" $port))) | indent 10 | trim }}
        {{- end }}
        - {{ include "shmcache.router" (list . (splitList " " "--vllm-pd-disaggregation --prefill http://127.0.0.1:8001 --decode http://127.0.0.1:8002")) | indent 10 | trim }}
        {{- else }}
        - {{ include "shmcache.engine" (list . "vllm" $flags) | indent 10 | trim }}
          {{- include "shmcache.servesHttp" . | nindent 10 }}
        {{- end }}
      volumes:
        {{- include ($sidecar | ternary "shmcache.daemonVolumes" "shmcache.poolVolume") . | nindent 8 }}
        - {name: shmcache, emptyDir: {}}
        - {name: home, emptyDir: {}}
        {{- /* This one is vLLM's own, for talk between its processes. */}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
        {{- range .Values.vllm.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
