apiVersion: v1
kind: Service
metadata:
  {{- include "trailcast.metadata" (dict "root" $ "component" "api") | nindent 2 }}
spec:
  # Any instance can serve the API. Intake pods have no state, so they are replaced fastest.
  selector:
    {{- include "trailcast.componentLabels" (dict "root" $ "component" "intake") | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.ports.http }}, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "trailcast.metadata" (dict "root" $ "component" "pods") | nindent 2 }}
spec:
  # Lists every role's pods for Prometheus, including those that are not ready.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "trailcast.selectorLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.ports.http }}, targetPort: http}
