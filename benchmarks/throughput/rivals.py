"""Starting and watching the contenders that are not swarms: the two rivals, and the limit."""

import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cluster import Daemon, Machine
from benchmarks.forks import ForkServer
from benchmarks.throughput.dense import Job
from benchmarks.throughput.links import LINKS, LinkKind
from benchmarks.throughput.race import Mark, Race, speed_of, tokens_to_loss

_ROOT = Path(__file__).parents[2]
_SILENCE_S = 300.0
_MIN_STEPS = 4

Marks = list[list[Mark]]
"""For each process that reports."""


@dataclass(frozen=True)
class Rivals:
    race: Race
    forks: ForkServer

    def speed(self, module: str, variant: str, link: LinkKind) -> float:
        """Of the slowest process that reports. The first step does not count, since it starts from an empty pipe."""
        step_tokens = self.race.manifest.pipeline.tokens_per_step

        def timed(marks: Marks) -> Marks:
            starts = [next((mark.time for mark in each if mark.tokens >= step_tokens), None) for each in marks]
            if None in starts:
                return []
            return [[mark for mark in each if mark.time >= max(filter(None, starts))] for each in marks]

        def is_long_enough(first: Mark, last: Mark) -> bool:
            return (
                last.tokens - first.tokens >= _MIN_STEPS * step_tokens and last.time - first.time >= self.race.seconds
            )

        def is_done(marks: Marks) -> bool:
            spans = timed(marks)
            return bool(spans) and all(span and is_long_enough(span[0], span[-1]) for span in spans)

        return min(map(speed_of, timed(self._run(module, variant, link, 0, is_done))))

    def tokens_to_loss(self, module: str, variant: str, target: float, eval_steps: int, most: int) -> float | None:
        def is_done(marks: Marks) -> bool:
            return any(tokens_to_loss(each, target) or (each and each[-1].tokens >= most) for each in marks)

        (marks,) = self._run(module, variant, LINKS["loopback"], eval_steps, is_done)
        return tokens_to_loss(marks, target)

    def _run(
        self, module: str, variant: str, link: LinkKind, eval_steps: int, is_done: Callable[[Marks], bool]
    ) -> Marks:
        stages, data = self.race.manifest.stages, list(map(str, self.race.data))
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            machines = stack.enter_context(link.machines(stages))
            ips, processes = [machine.ip for machine in machines], []
            for stage in [*range(stages), *([-1] if module == "experts" else [])]:
                job = Job(self.race.settings(), data, stage, ips, str(folder), variant, eval_steps)
                processes.append(self._start(module, job, machines[max(stage, 0)]))
                stack.callback(_end, processes[-1])
            return _watch(processes, processes if module == "limit" else processes[-1:], is_done)

    def _start(self, module: str, job: Job, machine: Machine) -> Daemon:
        setup = f"import runpy, sys, tempfile; sys.path.append({str(_ROOT)!r}); tempfile.tempdir = {job.folder!r}"
        program = f"{setup}; runpy.run_module('benchmarks.throughput.{module}', run_name='__main__')"
        argv = [*machine.prefix, sys.executable, "-P", "-c", program, job.to_json()]
        return Daemon(argv, Path(job.folder), Path(job.folder, f"{job.stage}.log"), machine, self.forks)


def _watch(processes: Sequence[Daemon], reporting: Sequence[Daemon], is_done: Callable[[Marks], bool]) -> Marks:
    began = time.monotonic()
    while not is_done(marks := [_marks_of(process) for process in reporting]):
        heard_at = max((each[-1].time for each in marks if each), default=began)
        if any(process.process.poll() is not None for process in processes) or time.monotonic() - heard_at > _SILENCE_S:
            raise RuntimeError("a contender has failed:\n" + "\n".join(process.log[-3000:] for process in processes))
        time.sleep(0.5)
    return marks


def _marks_of(process: Daemon) -> list[Mark]:
    return [
        Mark(**json.loads(line)) for line in process.log.splitlines() if line.startswith("{") and line.endswith("}")
    ]


def _end(process: Daemon) -> None:
    """It leads a process group, which holds all that hivemind has forked."""
    with suppress(ProcessLookupError):
        os.killpg(process.process.pid, signal.SIGKILL)
    process.kill()
