{{- range $role, $values := .Values.roles }}
{{- $context := dict "root" $ "component" $role }}
{{- $isWorker := eq $role "worker" }}
---
apiVersion: apps/v1
kind: {{ ternary "StatefulSet" "Deployment" $isWorker }}
metadata:
  {{- include "trailcast.metadata" $context | nindent 2 }}
spec:
  replicas: {{ int $values.replicas }}
  # The consumer group finishes one rebalance before the next pod is replaced.
  minReadySeconds: 15
  selector:
    matchLabels:
      {{- include "trailcast.componentLabels" $context | nindent 6 }}
  {{- if $isWorker }}
  serviceName: {{ include "trailcast.name" $ }}-pods
  podManagementPolicy: Parallel
  # No erasure reaches a volume that has no worker. Kafka holds everything that is needed to rebuild it.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Delete}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        {{- include "trailcast.claimSpec" $.Values.workerVolume | nindent 8 }}
  {{- end }}
  template:
    metadata:
      labels:
        {{- include "trailcast.componentLabels" $context | nindent 8 }}
      annotations:
        checksum/settings: {{ include (print $.Template.BasePath "/settings.yaml") $ | sha256sum | quote }}
        {{- with $values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      terminationGracePeriodSeconds: {{ add 45 (ceil $.Values.settings.drain_delay) }}
      {{- with pick $values "nodeSelector" "tolerations" "affinity" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "trailcast.componentLabels" $context | nindent 14 }}
      {{- include "trailcast.podSpec" $ | nindent 6 }}
        {{- if not $isWorker }}
        - {name: data, emptyDir: {}}
        {{- end }}
      containers:
        - name: {{ $role }}
          command: [trailcast, run, --role, {{ $role }}]
          env:
            - name: TRAILCAST_ADVERTISE
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: {{ int $.Values.ports.http }}}
            {{- if $isWorker }}
            - {name: worker, containerPort: {{ int $.Values.ports.worker }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          resources: {{ toJson $values.resources }}
          {{- $image := has $role (list "learner" "aggregator") | ternary "training" "serving" }}
          {{- include "trailcast.container" (dict "root" $ "image" $image) | nindent 10 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "trailcast.metadata" $context | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "trailcast.componentLabels" $context | nindent 6 }}
{{- end }}
