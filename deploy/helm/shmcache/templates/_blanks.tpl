{{/*
Helm drops a key that has no value, as when all the lines under it are commented out, and drops its
default with it. Each template begins with this, which puts back the defaults that mean "none".
Any other blank is refused, since it would silently change what is installed.
*/}}
{{- define "shmcache.fillBlanks" -}}
{{- $values := .Values -}}
{{- $needed := list "size" "scope" "pool.hostPath" "pool.keep" "daemon.cpu" "daemon.maxUnavailable" -}}
{{- if (.Values.vllm).model -}}
{{- $needed = concat $needed (list "vllm.image" "vllm.replicas" "vllm.host") -}}
{{- end -}}
{{- if eq ((.Values.router).mode | toString) "kv-aware" -}}
{{- $needed = append $needed "router.blockSize" -}}
{{- end -}}
{{- range $needed -}}
{{- $place := $values -}}
{{- $path := list -}}
{{- range splitList "." . -}}
{{- $path = append $path . -}}
{{- $place = index $place . -}}
{{- if or (kindIs "invalid" $place) (eq (toString $place) "") -}}
{{- fail (printf "%s is blank. Give it a value, or remove its line to get the default." (join "." $path)) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- $none := `
image: {}
pool: {namespaces: []}
disk: {hostPaths: []}
remote: {url: ""}
tenants: {}
monitoring: {}
vllm: {args: []}
router: {mode: none}
` -}}
{{- range $section, $defaults := fromYaml $none -}}
{{- $_ := set $values $section (merge (index $values $section | default dict) $defaults) -}}
{{- end -}}
{{- end }}
