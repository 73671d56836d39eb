"""The programs: the worker, the coordinator and the command line."""
