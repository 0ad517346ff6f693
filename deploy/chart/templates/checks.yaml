{{- /* What the schema cannot say, or would say obscurely. */}}
{{- $values := .Values }}
{{- $hasFronts := eq $values.mode "fronts" }}
{{- $replicas := (get $values (include "standfast.publicComponent" .)).replicas | int }}
{{- $areSeveral := or (gt $replicas 1) (and $values.autoscaling.enabled (not $hasFronts)) }}
{{- if or (gt (len .Release.Name) 45) (not (regexMatch "^[a-z][-a-z0-9]*$" .Release.Name)) }}
{{- fail "the release's name must begin with a letter, have no dot, and have at most 45 characters" }}
{{- end }}
{{- if and $areSeveral (not $values.secrets.store) (not $values.noAuth) }}
{{- fail "set secrets.store, or each pod would have keys, limits and usage of its own" }}
{{- end }}
{{- if not (or $values.tenants $values.noAuth) }}
{{- fail "list some tenants, or set noAuth to serve anyone" }}
{{- end }}
{{- if and $hasFronts (not $values.secrets.nodeToken) }}
{{- fail "fronts need secrets.nodeToken" }}
{{- end }}
{{- if and (or $values.autoscaling.enabled $values.podMonitor.enabled) (not $values.secrets.metricsToken) }}
{{- fail "autoscaling and podMonitor need secrets.metricsToken" }}
{{- end }}
{{- if gt (int $values.autoscaling.minReplicas) (int $values.autoscaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above maxReplicas" }}
{{- end }}
{{- if or ($values.limits).drain_timeout ($values.front.limits).drain_timeout }}
{{- fail "set drain.timeoutSeconds instead of limits.drain_timeout, so that the pods' grace follows it" }}
{{- end }}
{{- if and $values.inferencePool.enabled $hasFronts }}
{{- fail "an inferencePool needs mode `servers`, since fronts choose the worker themselves" }}
{{- end }}
{{- if and $values.inferencePool.enabled (not $values.inferencePool.picker.name) }}
{{- fail "set inferencePool.picker.name to the Service of your endpoint picker" }}
{{- end }}
{{- $takesSecrets := or (not $values.noAuth) $values.secrets.metricsToken }}
{{- if and $takesSecrets (not $values.secrets.tls) (not $values.plainHttp) }}
{{- fail "keys or the metrics token would reach the pods in the clear; set secrets.tls, or plainHttp if a mesh or the network encrypts them" }}
{{- end }}
{{- if and $values.podMonitor.enabled $values.secrets.tls (not $values.podMonitor.serverName) }}
{{- fail "set podMonitor.serverName to a name in the certificate of secrets.tls" }}
{{- end }}
