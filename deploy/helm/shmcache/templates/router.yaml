{{- include "shmcache.fillBlanks" . }}
{{- if eq .Values.router.mode "kv-aware" }}
{{- $name := include "shmcache.name" . }}
{{- $component := list . "router" }}
{{- $engines := list . "vllm" }}
{{- $flags := list "--policy=kv_aware" (print "--kv-event-model=" .Values.vllm.model) (print "--kv-event-block-size=" .Values.router.blockSize) }}
{{- $workers := list "--worker-urls" }}
{{- range until (int .Values.vllm.replicas) }}
{{- $host := printf "%s-vllm-%d.%s-engines" $name . $name }}
{{- $flags = append $flags (printf "--kv-event-source=http://%s:8000=tcp://%s:5557" $host $host) }}
{{- $workers = append $workers (printf "http://%s:8000" $host) }}
{{- end }}
{{- /* Clients use the same Service with a router as without one. */}}
apiVersion: v1
kind: Service
metadata: {{- include "shmcache.metadata" $engines | nindent 2 }}
spec:
  selector: {{- include "shmcache.selector" $component | nindent 4 }}
  ports:
    - {name: http, port: 8000}
---
apiVersion: v1
kind: Service
metadata: {{- include "shmcache.metadata" (list . "engines") | nindent 2 }}
spec:
  {{- /* This gives each engine a name of its own. */}}
  clusterIP: None
  selector: {{- include "shmcache.selector" $engines | nindent 4 }}
  ports:
    - {name: http, port: 8000}
    - {name: events, port: 5557}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "shmcache.metadata" $engines | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "shmcache.selector" $engines | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 9464}]
    {{- /* Events carry the prompts' tokens, so only the router may read them. */}}
    - ports: [{port: 5557}]
      from:
        - podSelector:
            matchLabels: {{- include "shmcache.selector" $component | nindent 14 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "shmcache.metadata" $component | nindent 2 }}
spec:
  replicas: {{ min 1 .Values.vllm.replicas }}
  selector:
    matchLabels: {{- include "shmcache.selector" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "shmcache.selector" $component | nindent 8 }}
    spec:
      {{- include "shmcache.pod" (list . 10003) | nindent 6 }}
      containers:
        - {{ include "shmcache.router" (list . (concat $flags $workers)) | indent 10 | trim }}
{{- end }}
