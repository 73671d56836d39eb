"""Starting a program that can neither outlive us nor be hit by the Ctrl+C that was meant for us."""

import os
import signal
import sys
from collections.abc import Sequence

# Runs in the child, and then becomes the program. A `preexec_fn` would be unsafe in a process with threads.
_TETHER = """
import ctypes, os, sys
os.setsid()
os.umask(0o077)
if sys.platform == "linux":
    ctypes.CDLL(None).prctl(1, int(sys.argv[2]))  # PR_SET_PDEATHSIG
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[3], sys.argv[3:])
"""


def tethered(argv: Sequence[str], on_parent_death: signal.Signals) -> list[str]:
    """Start the result from the main thread: the kernel sends the signal when the starting *thread* ends."""
    return [sys.executable, "-I", "-S", "-c", _TETHER, str(os.getpid()), str(on_parent_death.value), *argv]
