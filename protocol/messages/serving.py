"""Generating text through the swarm."""
