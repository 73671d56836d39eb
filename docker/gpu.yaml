# Gives volunteer.yaml's node an NVIDIA card. The host needs NVIDIA's container toolkit.
services:
  node:
    # Named, so that a missing card is an error and not a slow node.
    command: ["join", "--fresh", "--device", "cuda"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${SWARM_GPU:-0}"]
              capabilities: [gpu]
