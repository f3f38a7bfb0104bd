{{- if .Values.backup.enabled }}
{{- $context := dict "root" $ "component" "backup" }}
{{- if lt (int .Values.backup.retentionDays) 1 }}
{{- fail "backup.retentionDays must be at least 1" }}
{{- end }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "trailcast.metadata" $context | nindent 2 }}
spec:
  schedule: {{ quote .Values.backup.schedule }}
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        metadata:
          labels:
            {{- include "trailcast.componentLabels" $context | nindent 12 }}
        spec:
          restartPolicy: Never
          {{- include "trailcast.podSpec" . | nindent 10 }}
            - {name: data, emptyDir: {}}
            - name: backups
              persistentVolumeClaim:
                claimName: {{ .Values.backup.existingClaim | default (print (include "trailcast.name" .) "-backup") | quote }}
          containers:
            - name: backup
              workingDir: /backups
              command:
                - sh
                - -ec
                - |
                  trailcast backup --out "trailcast-$(date -u +%Y%m%dT%H%M%SZ)"
                  find . -maxdepth 1 -name 'trailcast-*T*Z' -mmin +{{ mul 1440 .Values.backup.retentionDays }} -exec rm -r {} +
              resources: {{ toJson .Values.backup.resources }}
              {{- include "trailcast.container" (dict "root" $ "image" "serving") | nindent 14 }}
                - {name: backups, mountPath: /backups}
{{- if not .Values.backup.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "trailcast.metadata" $context | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  {{- include "trailcast.claimSpec" .Values.backup | nindent 2 }}
{{- end }}
{{- end }}
