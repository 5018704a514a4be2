{{/*
The daemon's memory. The template cannot know a node's cores, so each tier counts with the most
threads that it ever has. `TierConfig.memory_bytes` has the same terms.
*/}}
{{- define "shmcache.memory" -}}
{{- $mib := 1048576 -}}
{{- $size := include "shmcache.bytes" (list "size" .Values.size) | int64 -}}
{{- /* The pool, the kernel's tables for it, and the daemon with room for a command beside it. */ -}}
{{- $bytes := add $size (div $size 200) (mul 256 $mib) -}}
{{- if .Values.disk.size -}}
{{- $records := div (include "shmcache.bytes" (list "disk.size" .Values.disk.size)) 524288 | max 65536 | min 4194304 -}}
{{- $drives := len .Values.disk.hostPaths | max 1 -}}
{{- $bytes = add $bytes (mul 16 $mib) (mul $drives (add (mul 192 $mib) (mul 224 $records))) -}}
{{- end -}}
{{- if .Values.remote.url -}}
{{- $bytes = add $bytes (mul 206 $mib) -}}
{{- end -}}
{{- div $bytes $mib | add1 }}Mi
{{- end }}

{{/* Each drive's volume, with its place on the node. A name follows from the place, so that the drives may be reordered. */}}
{{- define "shmcache.drives" -}}
{{- range .Values.disk.hostPaths }}
disk-{{ clean . | sha256sum | trunc 8 }}: {{ clean . | quote }}
{{- else }}
{{- if .Values.disk.size }}
disk: ""
{{- end }}
{{- end }}
{{- end }}

{{/* Each Secret's volume, with the Secret's name. */}}
{{- define "shmcache.secrets" -}}
{{- range $kind := list "password" "ca" "client" }}
{{- with get $.Values.remote (print $kind "Secret") }}
remote-{{ $kind }}: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "shmcache.remoteUrl" -}}
{{- $settings := list -}}
{{- if .passwordSecret }}{{ $settings = append $settings "password_file=/remote-password/password" }}{{ end -}}
{{- if .caSecret }}{{ $settings = append $settings "ssl_ca_certs=/remote-ca/ca.crt" }}{{ end -}}
{{- if .clientSecret }}{{ $settings = append $settings "ssl_certfile=/remote-client/tls.crt&ssl_keyfile=/remote-client/tls.key" }}{{ end -}}
{{- trim .url }}{{ if $settings }}{{ contains "?" .url | ternary "&" "?" }}{{ join "&" $settings }}{{ end -}}
{{- end }}

{{- define "shmcache.scrapeAnnotations" -}}
prometheus.io/scrape: "true"
prometheus.io/port: "9464"
{{- end }}

{{/* The daemon's container, in the DaemonSet or as a sidecar. */}}
{{- define "shmcache.daemon" -}}
{{- $drives := include "shmcache.drives" . | fromYaml -}}
name: shmcache
{{ include "shmcache.image" . }}
args:
  - daemon
  - --size={{ include "shmcache.size" (list "size" .Values.size) }}
  - --group=10001
  {{- /* The pod's own address is right for IPv4 and for IPv6. */}}
  - --metrics=[$(POD_IP)]:9464
  {{- if not .Values.pool.keep }}
  - --rm
  {{- end }}
  {{- range $volume, $_ := $drives }}
  - --disk=/{{ $volume }}/tier
  {{- end }}
  {{- with .Values.disk.size }}
  - --disk-size={{ include "shmcache.size" (list "disk.size" .) }}
  {{- end }}
  {{- if .Values.remote.url }}
  - {{ print "--remote=" (include "shmcache.remoteUrl" .Values.remote) | quote }}
  {{- end }}
  {{- with .Values.tenants.quota }}
  - --tenant-quota={{ include "shmcache.size" (list "tenants.quota" .) }}
  {{- end }}
  {{- with .Values.tenants.maxAge }}
  - --max-age={{ . | toString | lower | nospace }}
  {{- end }}
  {{- range $glob, $size := .Values.quotas }}
  - {{ printf "--quota=%s=%s" $glob (include "shmcache.size" (list (print "the quota of " $glob) $size)) | quote }}
  {{- end }}
  {{- range .Values.daemon.args }}
  - {{ quote . }}
  {{- end }}
env:
  - {name: SHMCACHE_POOL, value: /pool/shmcache.default}
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
ports:
  - {name: metrics, containerPort: 9464}
livenessProbe:
  httpGet: {path: /livez, port: metrics}
  initialDelaySeconds: 10
  timeoutSeconds: 5
resources:
  requests:
    cpu: {{ quote .Values.daemon.cpu }}
    {{- /* A pod that adopts the pool seems to use none of this. The request still reserves it. */}}
    memory: {{ include "shmcache.memory" . }}
    {{- if and .Values.disk.size (eq .Values.scope "pod") }}
    ephemeral-storage: {{ include "shmcache.bytes" (list "disk.size" .Values.disk.size) | quote }}
    {{- end }}
  limits: {memory: {{ include "shmcache.memory" . }}}
securityContext:
  runAsUser: 10001
  runAsGroup: 10001
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL], add: {{ toJson .Values.daemon.capabilities }}}
  readOnlyRootFilesystem: true
volumeMounts:
  - {name: pool, mountPath: /pool}
  {{- range $volume, $_ := $drives }}
  - {name: {{ $volume }}, mountPath: /{{ $volume }}}
  {{- end }}
  {{- range $volume, $_ := include "shmcache.secrets" . | fromYaml }}
  - {name: {{ $volume }}, mountPath: /{{ $volume }}, readOnly: true}
  {{- end }}
{{- end }}

{{- define "shmcache.poolVolume" -}}
- name: pool
  {{- if eq .Values.scope "node" }}
  persistentVolumeClaim: {claimName: {{ include "shmcache.name" . }}}
  {{- else }}
  emptyDir: {medium: Memory, sizeLimit: {{ include "shmcache.memory" . }}}
  {{- end }}
{{- end }}

{{- define "shmcache.daemonVolumes" -}}
{{ include "shmcache.poolVolume" . }}
{{- range $volume, $place := include "shmcache.drives" . | fromYaml }}
- name: {{ $volume }}
  {{- if $place }}
  persistentVolumeClaim: {claimName: {{ include "shmcache.name" $ }}-{{ $volume }}}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- end }}
{{- range $volume, $secret := include "shmcache.secrets" . | fromYaml }}
- {name: {{ $volume }}, secret: {secretName: {{ quote $secret }}}}
{{- end }}
{{- end }}
