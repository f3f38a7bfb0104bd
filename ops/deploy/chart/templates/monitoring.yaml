{{- if .Values.monitoring.enabled }}
{{- $metadata := include "trailcast.metadata" (dict "root" $ "component" "monitoring") | fromYaml }}
{{- $metadata = merge $metadata (dict "labels" .Values.monitoring.labels) }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "trailcast.componentLabels" (dict "root" $ "component" "pods") | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.monitoring.interval }}
      # The alerts and the dashboard expect this job name.
      relabelings:
        - {action: replace, targetLabel: job, replacement: trailcast}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}
