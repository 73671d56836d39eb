"""Generating text through the swarm."""

MAX_SESSIONS = 4
"""Generations that one node takes part in at once. Each has a key-value cache."""
