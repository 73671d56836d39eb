"""What rotation costs, and what it is worth. docs/rotation.md explains each figure."""
