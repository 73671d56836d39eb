apiVersion: 1
providers:
  - name: swarm-train
    type: file
    options:
      path: /etc/grafana/dashboards
