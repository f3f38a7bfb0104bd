{{- $secrets := omit .Values.secrets "existingSecret" "filesSecret" }}
{{- $_ := required "settings.broker is required: HOST:PORT of your Kafka cluster" .Values.settings.broker }}
{{- $derived := dict "http" (printf "0.0.0.0:%d" (int .Values.ports.http)) "worker_port" .Values.ports.worker "data_dir" "/data" }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "trailcast.metadata" (dict "root" $ "component" "settings") | nindent 2 }}
data:
  {{- range $key, $value := merge $derived .Values.settings }}
  {{- $name := replace "-" "_" $key }}
  {{- if hasKey $secrets $name }}
  {{- fail (printf "settings.%s is a secret: set secrets.%s, or use secrets.existingSecret" $key $name) }}
  {{- end }}
  TRAILCAST_{{ upper $name }}:
    {{- if kindIs "slice" $value }} {{ join "," $value | quote }}
    {{- else if kindIs "string" $value }} {{ quote $value }}
    {{- else }} {{ toJson $value | quote }}
    {{- end }}
  {{- end }}
{{- if not .Values.secrets.existingSecret }}
{{- $_ := required "secrets.api_token or secrets.existingSecret is required" .Values.secrets.api_token }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "trailcast.metadata" (dict "root" $ "component" "secrets") | nindent 2 }}
data:
  {{- range $name, $value := $secrets }}
  {{- if $value }}
  TRAILCAST_{{ upper $name }}: {{ toString $value | b64enc | quote }}
  {{- end }}
  {{- end }}
{{- end }}
