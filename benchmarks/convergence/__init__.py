"""What compression, asynchrony and sparse averaging cost in loss, measured in the simulator."""
