{{- include "shmcache.fillBlanks" . }}
{{- /*
Pods reach the release's folders on a node through claims. So they see nothing else of the node,
and need no hostPath of their own, which the pod security standards forbid.
*/ -}}
{{- if eq .Values.scope "node" }}
{{- $name := include "shmcache.name" . }}
{{- /* With a dot, the folder could take a pool's name, such as /dev/shm/shmcache.default. */}}
{{- $folder := print $name "_" .Release.Namespace }}
{{- $claims := list }}
{{- range prepend .Values.pool.namespaces .Release.Namespace | uniq }}
{{- $claims = append $claims (dict "name" $name "namespace" . "place" $.Values.pool.hostPath) }}
{{- end }}
{{- range $volume, $place := include "shmcache.drives" . | fromYaml }}
{{- $claims = append $claims (dict "name" (print $name "-" $volume) "namespace" $.Release.Namespace "place" $place) }}
{{- end }}
{{- range $claims }}
{{- $volume := printf "%s.%s.%s" .name $.Release.Namespace .namespace }}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ $volume }}
  labels: {{- include "shmcache.selector" (list $ "daemon") | nindent 4 }}
spec:
  {{- /* With no node affinity, this is the folder of whichever node runs the pod. */}}
  hostPath: {path: {{ printf "%s/%s" .place $folder | clean | quote }}, type: DirectoryOrCreate}
  claimRef: {namespace: {{ quote .namespace }}, name: {{ .name }}}
  accessModes: [ReadWriteMany]
  persistentVolumeReclaimPolicy: Retain
  {{- /* Nothing enforces this figure, and a claim's could not follow a new size. */}}
  capacity: {storage: 1Mi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .name }}
  namespace: {{ quote .namespace }}
  labels: {{- include "shmcache.selector" (list $ "daemon") | nindent 4 }}
spec:
  volumeName: {{ $volume }}
  storageClassName: ""
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Mi}}
{{- end }}
{{- end }}
