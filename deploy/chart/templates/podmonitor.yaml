{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- merge (include "standfast.releaseLabels" . | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "standfast.releaseLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
      interval: {{ .Values.podMonitor.interval }}
      {{- with .Values.secrets.tls }}
      scheme: https
      tlsConfig:
        serverName: {{ quote $.Values.podMonitor.serverName }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
      {{- end }}
      authorization:
        credentials: {name: {{ quote .Values.secrets.metricsToken }}, key: token}
      # The dashboard and the alerts rely on these two.
      relabelings:
        - {targetLabel: job, replacement: standfast}
        - {targetLabel: component, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]}
{{- end }}
