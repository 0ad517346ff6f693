{{- $it := dict "root" . "component" (include "standfast.publicComponent" .) }}
{{- $storage := (get .Values $it.component).storage }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "standfast.labels" $it | nindent 4 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "standfast.labels" $it | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
# Bills wait in a pod's state directory while the store is down, so its volume outlives it.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "standfast.metadata" $it | nindent 2 }}
spec:
  {{- include "standfast.replicas" $it | nindent 2 }}
  serviceName: {{ .Release.Name }}-{{ $it.component }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "standfast.labels" $it | nindent 6 }}
  template: {{- include "standfast.pod" $it | nindent 4 }}
  volumeClaimTemplates:
    - metadata: {name: home}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $storage.size }}}
