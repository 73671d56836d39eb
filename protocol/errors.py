"""The errors that cross module boundaries."""


class SwarmError(Exception):
    """Something the user can fix. The command line prints the message as one line, so it names cause and remedy."""

    exit_code = 1


class Banned(SwarmError):
    """So that a service manager can tell that starting again will not help."""

    exit_code = 3


class BadFrame(Exception):
    """Bytes from a peer break the protocol. `reason` comes from a small fixed set, since it labels a metric."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
