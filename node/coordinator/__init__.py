"""The daemon that holds the run key. It is never on the path of a microbatch."""
