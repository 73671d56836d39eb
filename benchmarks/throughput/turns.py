"""Timing contenders in short turns, with the others stopped: a machine's speed wanders by more than they differ."""

import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from benchmarks.cluster import Daemon
from benchmarks.throughput.race import Mark, speed_of

READ_S = 0.5
_STOP_S = 15.0
"""For which each is stopped. After much longer, a swarm's claims would expire."""


@dataclass(frozen=True)
class Contender:
    daemons: Sequence[Daemon]
    read: Callable[[], list[list[Mark]]]
    """All marks so far, for each process that reports. It raises if the contender has failed."""

    def wait_for(self, tokens: int) -> None:
        while not all(marks and marks[-1].tokens >= tokens for marks in self.read()):
            time.sleep(READ_S)


def take_turns(contenders: Mapping[str, Contender], is_done: Callable[[float], bool]) -> dict[str, float]:
    """Tokens a second of each, at its slowest process. `is_done` is given the time that each has been timed for.

    The first round is short, and does not count.
    """
    turn_s = _STOP_S / max(len(contenders) - 1, 2)
    processes = {name: [p for daemon in each.daemons for p in daemon.family()] for name, each in contenders.items()}
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    try:
        _signal([process for group in processes.values() for process in group], signal.SIGSTOP)
        rounds = 0
        while rounds < 2 or not is_done((rounds - 1) * turn_s):
            for name, contender in contenders.items():
                _signal(processes[name], signal.SIGCONT)
                began = time.monotonic()
                while (left_s := began + (turn_s if rounds else turn_s / 2) - time.monotonic()) > 0:
                    time.sleep(min(left_s, READ_S))
                    contender.read()
                _signal(processes[name], signal.SIGSTOP)
                turns[name] += [(began, time.monotonic())] if rounds else []
            rounds += 1
    finally:
        _signal([process for group in processes.values() for process in group], signal.SIGCONT)
    return {
        name: min(speed_of(own_time(marks, turns[name])) for marks in each.read()) for name, each in contenders.items()
    }


def own_time(marks: Sequence[Mark], turns: Sequence[tuple[float, float]]) -> list[Mark]:
    """Those that fall within the turns, on a clock that stands still between them."""
    return [
        replace(mark, time=sum(min(end, mark.time) - start for start, end in turns if start <= mark.time))
        for mark in marks
        if any(start <= mark.time <= end for start, end in turns)
    ]


def _signal(processes: Sequence[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
