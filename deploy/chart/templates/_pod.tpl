{{- define "standfast.pod" -}}
{{- $values := .root.Values }}
{{- $own := get $values .component }}
{{- $gpus := $own.gpus | default 0 | int -}}
metadata:
  labels: {{- include "standfast.labels" . | nindent 4 }}
  annotations:
    {{- /* A changed configuration replaces the pods. */}}
    checksum/config: {{ include "standfast.config" . | sha256sum | quote }}
    {{- with $own.pod.annotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- /* After the drain, the keeper gives the gateway 3 s and MPS 15 s, and delivers the last bills. */}}
  terminationGracePeriodSeconds: {{ add $values.drain.noticeSeconds $values.drain.timeoutSeconds 30 }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 999
    runAsGroup: 999
    fsGroup: 999
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "standfast.labels" . | nindent 10 }}
  {{- with $values.imagePullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with omit $own.pod "annotations" "env" "volumes" "volumeMounts" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  containers:
    - name: standfast
      image: {{ $values.image | quote }}
      args: {{- include "standfast.arguments" . | nindent 8 }}
      env:
        {{- /* The state directory and the caches are below it, and commands find the server without flags. */}}
        - {name: HOME, value: /var/lib/standfast}
        - {name: STANDFAST_LOG_FORMAT, value: json}
        {{- if and $values.secrets.store (ne .component "worker") }}
        - name: STANDFAST_STORE
          valueFrom:
            secretKeyRef: {name: {{ quote $values.secrets.store }}, key: url}
        {{- end }}
        {{- with $values.secrets.huggingFace }}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ quote . }}, key: token}
        {{- end }}
        {{- with $own.pod.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports:
        - {name: http, containerPort: 8000}
        {{- if $values.secrets.metricsToken }}
        - {name: admin, containerPort: 8001}
        {{- end }}
      {{- /* Both ask the admin port, which answers while models load, and when clients hold every public connection. */}}
      startupProbe:
        exec:
          command: [standfast, status, --admin-listen, "127.0.0.1:8001"]
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 150
      {{- /* A last resort: the keeper replaces a process in milliseconds, whereas a restart drops every stream. */}}
      livenessProbe:
        exec:
          command: [standfast, status, --admin-listen, "127.0.0.1:8001"]
        periodSeconds: 15
        timeoutSeconds: 10
        failureThreshold: 4
      {{- /* A new pod that lacks a model stops the rollout. One that loses a model later still serves the others. */}}
      readinessProbe:
        httpGet: {path: "/ready?models=all", port: http, scheme: {{ if $values.secrets.tls }}HTTPS{{ else }}HTTP{{ end }}}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 3
      lifecycle:
        preStop:
          sleep: {seconds: {{ int $values.drain.noticeSeconds }}}
      {{- $gpuLimit := ternary (dict "limits" (dict "nvidia.com/gpu" $gpus)) dict (gt $gpus 0) }}
      resources: {{- merge $gpuLimit (deepCopy ($own.resources | default dict)) | toYaml | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: home, mountPath: /var/lib/standfast}
        - {name: config, mountPath: /etc/standfast, readOnly: true}
        {{- /* MPS needs these two. */}}
        - {name: tmp, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        {{- with $own.pod.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    {{- if eq .component "worker" }}
    - {name: home, emptyDir: {}}
    {{- end }}
    - name: config
      projected:
        defaultMode: 0440
        sources:
          - configMap: {name: {{ .root.Release.Name }}-{{ .component }}}
          {{- if ne .component "server" }}
          - secret: {name: {{ quote $values.secrets.nodeToken }}, items: [{key: token, path: node.token}]}
          {{- end }}
          {{- if and $values.secrets.storeCa (ne .component "worker") }}
          - secret: {name: {{ quote $values.secrets.storeCa }}, items: [{key: ca.crt, path: store-ca.crt}]}
          {{- end }}
          {{- with $values.secrets.tls }}
          - secret: {name: {{ quote . }}, items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]}
          {{- end }}
          {{- with $values.secrets.metricsToken }}
          - secret: {name: {{ quote . }}, items: [{key: token, path: metrics.token}]}
          {{- end }}
    - {name: tmp, emptyDir: {}}
    - {name: shm, emptyDir: {medium: Memory}}
    {{- with $own.pod.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}

{{- define "standfast.arguments" -}}
{{- $values := .root.Values -}}
- serve
- --config=/etc/standfast/standfast.toml
- --listen={{ $values.listenHost }}:8000
{{- if $values.secrets.metricsToken }}
- --admin-listen={{ $values.listenHost }}:8001
- --metrics-token-file=/etc/standfast/metrics.token
{{- else }}
- --admin-listen=127.0.0.1:8001
{{- end }}
{{- if $values.secrets.tls }}
- --tls-cert=/etc/standfast/tls.crt
- --tls-key=/etc/standfast/tls.key
{{- end }}
{{- if ne .component "server" }}
- --node-token-file=/etc/standfast/node.token
{{- end }}
{{- if eq .component "front" }}
- --node={{ .root.Release.Name }}-worker:8000
{{- else }}
{{- /* By name, so that a pod whose GPU is unusable fails instead of serving from its CPU. */}}
{{- range until (int (get $values .component).gpus) }}
- --device=cuda:{{ . }}
{{- else }}
- --device=cpu
{{- end }}
{{- end }}
{{- if and $values.noAuth (ne .component "worker") }}
- --no-auth
{{- end }}
{{- if or $values.inferencePool.enabled (get $values .component).publicMetrics }}
- --public-metrics
{{- end }}
{{- end }}
