{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "trailcast.metadata" (dict "root" $ "component" "ingress") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "trailcast.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ int .Values.ports.worker }}}]
      from:
        - podSelector:
            matchLabels:
              {{- include "trailcast.selectorLabels" . | nindent 14 }}
    {{- /* A rule with an empty `from` would allow every source. */}}
    {{- with .Values.networkPolicy.httpPeers }}
    - ports: [{port: {{ int $.Values.ports.http }}}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
