"""The daemon that a volunteer runs."""
