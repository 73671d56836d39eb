"""What an operator asks of the coordinator."""
