{{/* One engine's container. Takes (list $ NAME FLAGS). */}}
{{- define "shmcache.engine" -}}
{{- $vllm := (first .).Values.vllm -}}
{{- $env := dict -}}
{{- range $name, $value := dict "SHMCACHE_VLLM" "1" "SHMCACHE_POOL" "/pool/shmcache.default" "PYTHONPATH" "/shmcache/bundle" "HOME" "/home/vllm" "USER" "vllm" -}}
{{- $_ := set $env $name (dict "name" $name "value" $value) -}}
{{- end -}}
{{- /* A name may appear only once. The user's variables keep their order, since one may refer to another. */ -}}
{{- $theirs := list -}}
{{- range $vllm.env -}}
{{- $variable := deepCopy . -}}
{{- if eq .name "PYTHONPATH" -}}
{{- $_ := required "In vllm.env, PYTHONPATH needs a value, to which the chart adds shmcache." .value | print "/shmcache/bundle:" | set $variable "value" -}}
{{- else if hasKey . "value" -}}
{{- $_ := set $variable "value" (include "shmcache.text" .value) -}}
{{- end -}}
{{- $theirs = append $theirs $variable -}}
{{- $_ := unset $env .name -}}
{{- end -}}
name: {{ index . 1 }}
image: {{ quote $vllm.image }}
command: [vllm, serve, {{ quote $vllm.model }}]
args:
  {{- range concat (last .) $vllm.args }}
  - {{ include "shmcache.text" . | quote }}
  {{- end }}
env:
  {{- range $env }}
  - {{ toJson . }}
  {{- end }}
  {{- range $theirs }}
  - {{ toJson . }}
  {{- end }}
resources: {{ toJson $vllm.resources }}
securityContext: {{- include "shmcache.unprivileged" . | nindent 2 }}
volumeMounts:
  - {name: pool, mountPath: /pool}
  - {name: shmcache, mountPath: /shmcache, readOnly: true}
  - {name: home, mountPath: /home/vllm}
  - {name: shm, mountPath: /dev/shm}
  {{- range $vllm.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* The router's container. Takes (list $ FLAGS). */}}
{{- define "shmcache.router" -}}
{{- $values := (first .).Values -}}
name: router
image: {{ required "Set router.image to an image that has `pip install vllm-router`." $values.router.image | quote }}
command: [vllm-router]
args: {{- concat (list (print "--host=" $values.vllm.host) "--port=8000") (last .) | toYaml | nindent 2 }}
resources: {{ toJson $values.router.resources }}
securityContext: {{- include "shmcache.unprivileged" . | nindent 2 }}
{{ include "shmcache.servesHttp" . }}
{{- end }}

{{- define "shmcache.servesHttp" -}}
ports:
  - {name: http, containerPort: 8000}
readinessProbe:
  httpGet: {path: /health, port: http}
{{- end }}
