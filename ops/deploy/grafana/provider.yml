apiVersion: 1
providers:
  - name: Trailcast
    type: file
    options: {path: /etc/grafana/dashboards}
