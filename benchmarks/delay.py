"""A router that holds every packet for a while, for kernels that have no netem.

It reads from a TUN device, and writes each packet back to it later. Run it by path, inside the router's namespace.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF = 0x400454CA
_TUN_WITHOUT_HEADERS = 0x1001
_TICK_S = 0.001
"""Packets that are due within this time leave together, which costs less processor time."""


def hold_packets(device: str, delay_s: float) -> None:
    tun = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", device.encode(), _TUN_WITHOUT_HEADERS))
    print("ready", flush=True)
    held: deque[tuple[float, bytes]] = deque()
    while True:
        select.select([tun], [], [], max(0.0, held[0][0] - time.monotonic()) if held else None)
        with suppress(BlockingIOError):
            while True:
                held.append((time.monotonic() + delay_s, os.read(tun, 2**16)))
        while held and held[0][0] <= time.monotonic() + _TICK_S / 2:
            os.write(tun, held.popleft()[1])


if __name__ == "__main__":
    hold_packets(sys.argv[1], float(sys.argv[2]))
