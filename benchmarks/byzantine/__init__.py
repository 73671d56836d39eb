"""Attacks on a swarm, and how well SENTINEL stands up to them."""
