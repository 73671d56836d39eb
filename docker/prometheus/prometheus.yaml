global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  # The coordinator serves the whole fleet's figures. Volunteers are not scraped.
  - job_name: swarm
    static_configs:
      - targets: ["coordinator:9470"]
