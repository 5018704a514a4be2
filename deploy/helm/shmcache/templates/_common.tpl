{{/* The start of every name. It leaves room for the suffixes of a StatefulSet's labels. */}}
{{- define "shmcache.name" -}}
{{- $name := contains "shmcache" .Release.Name | ternary .Release.Name (print .Release.Name "-shmcache") | replace "." "-" -}}
{{- if gt (len $name) 44 -}}
{{- $name = print (trunc 35 $name) "-" (sha256sum $name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "shmcache.selector" -}}
app.kubernetes.io/name: shmcache
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The metadata of the daemon's, the engines' or the router's objects. Takes (list $ COMPONENT). */}}
{{- define "shmcache.metadata" -}}
name: {{ include "shmcache.name" (first .) }}{{ if ne (last .) "daemon" }}-{{ last . }}{{ end }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "shmcache.selector" . | nindent 2 }}
{{- end }}

{{/* A value as the user typed it. Go would print a long number with an exponent, and a blank as <nil>. */}}
{{- define "shmcache.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else if not (kindIs "invalid" .) }}{{ toJson . }}{{ end -}}
{{- end }}

{{- define "shmcache.image" -}}
{{- $repository := required "Set image.repository to where you pushed the image of deploy/Dockerfile." .Values.image.repository -}}
{{- if regexMatch "[:@][^/]*$" $repository -}}
{{- fail (printf "image.repository is %q. Give its tag in image.tag instead." $repository) -}}
{{- end -}}
image: {{ printf "%s:%v" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What every pod has. Takes (list $ USER). The group 10001 shares the pool. */}}
{{- define "shmcache.pod" -}}
automountServiceAccountToken: false
{{- /* A Service named shmcache would otherwise fill the environment with SHMCACHE_* variables. */}}
enableServiceLinks: false
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ last . }}
  runAsGroup: {{ last . }}
  supplementalGroups: [10001]
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "shmcache.nodes" -}}
nodeSelector:
  {{- range $label, $value := .Values.nodeSelector | default (dict "nvidia.com/gpu.present" true) }}
  {{ quote $label }}: {{ include "shmcache.text" $value | quote }}
  {{- end }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{- define "shmcache.unprivileged" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{/* An init container's. */}}
{{- define "shmcache.smallResources" -}}
resources:
  requests: {cpu: 10m, memory: 64Mi}
  limits: {memory: 64Mi}
{{- end }}

{{/* The bytes in a size, as the daemon reads it. Takes (list NAME SIZE). */}}
{{- define "shmcache.bytes" -}}
{{- $text := last . | toString | lower | nospace -}}
{{- if not (regexMatch `^[0-9]+(\.[0-9]+)?[kmgt]i?b?$` $text) -}}
{{- fail (printf "%s is %q, which is not a size with a unit. Write it like 64GiB, 64Gi or 1.5TB." (first .) (last . | toString)) -}}
{{- end -}}
{{- $bytes := regexFind "^[0-9.]+" $text | float64 -}}
{{- range until (get (dict "k" 1 "m" 2 "g" 3 "t" 4) (regexFind "[kmgt]" $text)) -}}
{{- $bytes = mulf $bytes (contains "i" $text | ternary 1024 1000) -}}
{{- end -}}
{{- int64 $bytes -}}
{{- end }}

{{/* A size for a flag, once it is known to be one. Takes (list NAME SIZE). */}}
{{- define "shmcache.size" -}}
{{- $_ := include "shmcache.bytes" . -}}
{{- last . | nospace -}}
{{- end }}
