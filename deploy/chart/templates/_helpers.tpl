{{/* Those that take a `component` speak of `server`, `front` or `worker`, and get the chart's context as `root`. */}}

{{- define "standfast.publicComponent" -}}
{{ ternary "front" "server" (eq .Values.mode "fronts") }}
{{- end }}

{{- define "standfast.computer" -}}
{{ ternary "worker" "server" (eq .Values.mode "fronts") }}
{{- end }}

{{- define "standfast.components" -}}
{{ ternary "front worker" "server" (eq .Values.mode "fronts") }}
{{- end }}

{{- define "standfast.releaseLabels" -}}
app.kubernetes.io/name: standfast
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "standfast.labels" -}}
{{ include "standfast.releaseLabels" .root }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{- define "standfast.metadata" -}}
name: {{ .root.Release.Name }}-{{ .component }}
labels: {{- include "standfast.labels" . | nindent 2 }}
{{- end }}

{{/* Left to the autoscaler if there is one, or each upgrade would undo its work. */}}
{{- define "standfast.replicas" -}}
{{- if or (eq .component "front") (not .root.Values.autoscaling.enabled) -}}
replicas: {{ (get .root.Values .component).replicas }}
{{- end }}
{{- end }}

{{/* JSON's strings, numbers and lists are TOML too. `toToml` would write 64 as 64.0. */}}
{{- define "standfast.table" -}}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{ toJson $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "standfast.config" -}}
{{- $values := .root.Values -}}
[limits]
drain_timeout = "{{ int $values.drain.timeoutSeconds }}s"
{{- $own := (get $values .component).limits | default dict }}
{{- include "standfast.table" (mergeOverwrite (deepCopy ($values.limits | default dict)) $own) }}
{{- range $values.models }}

[[models]]
{{- include "standfast.table" . }}
{{- end }}
{{- range $values.tenants }}
{{- if ne $.component "worker" }}

[[tenants]]
{{- include "standfast.table" . }}
{{- else if .dedicated }}

[[tenants]]
{{- include "standfast.table" (pick . "name" "dedicated" "models" "kv_memory" "gpu_share") }}
{{- end }}
{{- end }}
{{- end }}
