apiVersion: 1
providers:
  - name: Shotcaller
    folder: Shotcaller
    options:
      path: /etc/grafana/dashboards
