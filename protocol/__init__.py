"""What every peer says and computes. Nothing here touches a socket, a file, a clock or global random state."""
