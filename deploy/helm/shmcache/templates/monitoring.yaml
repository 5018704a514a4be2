{{- include "shmcache.fillBlanks" . }}
{{- define "shmcache.monitoringMetadata" -}}
{{ include "shmcache.metadata" (list . "monitoring") }}
  {{- range $label, $value := .Values.monitoring.labels }}
  {{ quote $label }}: {{ include "shmcache.text" $value | quote }}
  {{- end }}
{{- end }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "shmcache.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "shmcache.selector" (list . (eq .Values.scope "node" | ternary "daemon" "vllm")) | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      {{- /* A node's pool outlives its pods, so it is known by the node's name. */}}
      relabelings:
        - action: replace
          sourceLabels: [{{ eq .Values.scope "node" | ternary "__meta_kubernetes_pod_node_name" "__meta_kubernetes_pod_name" }}]
          targetLabel: instance
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "shmcache.monitoringMetadata" . | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "shmcache.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  shmcache.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
