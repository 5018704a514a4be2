{{- include "shmcache.fillBlanks" . }}
{{- if eq .Values.scope "node" }}
{{- $component := list . "daemon" }}
{{- $folders := include "shmcache.drives" . | fromYaml | keys | sortAlpha | concat (list "pool") }}
{{- $priority := print (include "shmcache.name" .) "." .Release.Namespace }}
{{- if not .Values.daemon.priorityClassName }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ $priority }}
  labels: {{- include "shmcache.selector" $component | nindent 4 }}
value: 1000000000
description: A pool outlives its daemon's pod, so the next pod must get the pool's memory request back.
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "shmcache.metadata" $component | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "shmcache.selector" $component | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    {{- /* A pool has one daemon, so the old pod must leave before the new one starts. */}}
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ .Values.daemon.maxUnavailable }}}
  template:
    metadata:
      labels: {{- include "shmcache.selector" $component | nindent 8 }}
      annotations: {{- include "shmcache.scrapeAnnotations" . | nindent 8 }}
    spec:
      {{- include "shmcache.pod" (list . 10001) | nindent 6 }}
      {{- include "shmcache.nodes" . | nindent 6 }}
      priorityClassName: {{ .Values.daemon.priorityClassName | default $priority | quote }}
      terminationGracePeriodSeconds: 10
      initContainers:
        {{- /* The kubelet makes each folder for root. A folder that somebody else made is not taken. */}}
        - name: own-folders
          {{- include "shmcache.image" . | nindent 10 }}
          command:
            - sh
            - -euc
            - |
              for folder in{{ range $folders }} /{{ . }}{{ end }}; do
                owner=$(stat -c %u $folder)
                if [ $owner = 0 ] && [ -z "$(ls -A $folder)" ]; then
                  chmod 750 $folder
                  chown 10001:10001 $folder
                elif [ $owner != 10001 ]; then
                  echo "error: the node's folder for $folder is not new, and belongs to user $owner." >&2
                  echo "  Remove it, or give it to user 10001." >&2
                  exit 1
                fi
              done
          {{- include "shmcache.smallResources" . | nindent 10 }}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
            readOnlyRootFilesystem: true
          volumeMounts:
            {{- range $folders }}
            - {name: {{ . }}, mountPath: /{{ . }}}
            {{- end }}
      containers:
        - {{ include "shmcache.daemon" . | indent 10 | trim }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
      volumes: {{- include "shmcache.daemonVolumes" . | nindent 8 }}
{{- end }}
