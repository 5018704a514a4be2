{{- include "shmcache.fillBlanks" . }}
{{- /* This renders nothing. It refuses values that would fail later, or that would be ignored. */ -}}
{{- with .Values }}
{{- $size := include "shmcache.bytes" (list "size" .size) | int64 }}
{{- if or (lt $size 16777216) (gt $size 4398046511104) }}
{{- fail (printf "size is %v, but a pool has from 16MiB to 4TiB." .size) }}
{{- end }}
{{- if and .disk.hostPaths (not .disk.size) }}
{{- fail "disk.hostPaths needs disk.size, such as 500GiB." }}
{{- end }}
{{- if and .disk.size (not .disk.hostPaths) (eq .scope "node") }}
{{- fail "disk.size needs disk.hostPaths, which says where the nodes' drives are mounted." }}
{{- end }}
{{- if and (eq .scope "pod") (or .disk.hostPaths .pool.namespaces) }}
{{- fail "disk.hostPaths and pool.namespaces need scope=node." }}
{{- end }}
{{- if and (not .vllm.model) (or (eq .scope "pod") (ne .router.mode "none")) }}
{{- fail "scope=pod and router.mode need engines. Set vllm.model." }}
{{- end }}
{{- if and (eq .router.mode "kv-aware") (contains ":" .vllm.host) }}
{{- fail "router.mode=kv-aware needs an IPv4 vllm.host, since vLLM publishes its events only on IPv4." }}
{{- end }}
{{- if and .remote.url (not (regexMatch `(?i)^\s*(valkey|redis)s?://` .remote.url)) }}
{{- fail "remote.url must start with valkey://, valkeys://, redis:// or rediss://." }}
{{- end }}
{{- /* Some clients take a lone word before the @ for the password, and some a setting in the query. */}}
{{- if or (regexMatch `(?i)://[^@]*:.*@|[?&]\w*password=` .remote.url) (and (contains "@" .remote.url) (not .remote.passwordSecret)) }}
{{- fail "remote.url holds a password, which every reader of the pod would see, or a user with none. Use remote.passwordSecret." }}
{{- end }}
{{- if and (include "shmcache.secrets" $) (not .remote.url) }}
{{- fail "The Secrets of remote need remote.url." }}
{{- end }}
{{- if and (or .remote.caSecret .remote.clientSecret) (not (regexMatch `(?i)s://` .remote.url)) }}
{{- fail "remote.caSecret and remote.clientSecret are for TLS, so remote.url must start with valkeys://." }}
{{- end }}
{{- if and .tenants.maxAge (not (regexMatch `^([0-9]+(\.[0-9]+)?([smhdw]|(sec|second|min|minute|hr|hour|day|week)s?))+$` (.tenants.maxAge | toString | lower | nospace))) }}
{{- fail (printf "tenants.maxAge is %q, which is not a time with a unit. Write it like 90m, 24h or 7d." (toString .tenants.maxAge)) }}
{{- end }}
{{- range .daemon.args }}
{{- if regexMatch "^--(size|disk|disk-size|remote|pool|group|metrics)(=|$)" . }}
{{- fail (printf "daemon.args has %s, but the chart sets that flag. See values.yaml." (splitList "=" . | first)) }}
{{- end }}
{{- end }}
{{- /* The last of two flags would win, and the probes or the router would not know of it. */}}
{{- $ours := eq .router.mode "kv-aware" | ternary "host|port|block[-_]size|kv[-_]events[-_]config" "host|port" }}
{{- range .vllm.args }}
{{- with regexFind (printf "^--(%s)([= ]|$)" $ours) (toString .) }}
{{- fail (printf "vllm.args has %s, but the chart sets that flag. See values.yaml." (trimAll "= " .)) }}
{{- end }}
{{- end }}
{{- end }}
