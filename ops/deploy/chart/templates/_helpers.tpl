{{/* The prefix of resource names. It leaves room for a suffix within a CronJob's limit of 52 characters. */}}
{{- define "trailcast.name" -}}
{{- contains "trailcast" .Release.Name | ternary .Release.Name (print .Release.Name "-trailcast") | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{- define "trailcast.selectorLabels" -}}
app.kubernetes.io/name: trailcast
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes a dictionary of `root` and `component`. */}}
{{- define "trailcast.componentLabels" -}}
{{ include "trailcast.selectorLabels" .root }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{/* Takes the same dictionary. The component is the suffix of the name. */}}
{{- define "trailcast.metadata" -}}
name: {{ include "trailcast.name" .root }}-{{ .component }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "trailcast.componentLabels" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{/* The fields of a pod's spec that the roles and the backup share. `volumes` is last, so that callers can extend it. */}}
{{- define "trailcast.podSpec" -}}
automountServiceAccountToken: false
{{- /* Service links would define variables such as TRAILCAST_API_PORT, in the namespace of the settings. */}}
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.images.pullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
volumes:
  - {name: tmp, emptyDir: {}}
  {{- with .Values.secrets.filesSecret }}
  - {name: files, secret: {secretName: {{ quote . }}, defaultMode: 288}}
  {{- end }}
{{- end }}

{{/* The shared fields of a container, with `volumeMounts` last. Takes a dictionary of `root` and `image`. */}}
{{- define "trailcast.container" -}}
{{- $values := .root.Values -}}
image: {{ get $values.images .image | required (printf "images.%s is required: build the Dockerfile's target of that name" .image) | quote }}
imagePullPolicy: {{ $values.images.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
envFrom:
  - configMapRef: {name: {{ include "trailcast.name" .root }}-settings}
  - secretRef: {name: {{ $values.secrets.existingSecret | default (print (include "trailcast.name" .root) "-secrets") | quote }}}
volumeMounts:
  - {name: data, mountPath: /data}
  - {name: tmp, mountPath: /tmp}
  {{- if $values.secrets.filesSecret }}
  - {name: files, mountPath: /etc/trailcast, readOnly: true}
  {{- end }}
{{- end }}

{{/* Takes values with `size` and `storageClassName`. */}}
{{- define "trailcast.claimSpec" -}}
accessModes: [ReadWriteOnce]
resources:
  requests: {storage: {{ quote .size }}}
{{- with .storageClassName }}
storageClassName: {{ quote . }}
{{- end }}
{{- end }}
