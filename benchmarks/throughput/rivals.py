"""Starting and watching the contenders that are not swarms: the two rivals, and the limit."""

import json
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.cluster import Daemon, Machine, python_with_benchmarks
from benchmarks.forks import ForkServer
from benchmarks.throughput.dense import TRAINER, Job
from benchmarks.throughput.links import LOCAL, LinkKind
from benchmarks.throughput.race import Mark, Race, speed_of, tokens_to_loss
from benchmarks.throughput.turns import READ_S, Contender

_SILENCE_S = 300.0
_MIN_STEPS = 4


@dataclass(frozen=True)
class Rivals:
    race: Race
    forks: ForkServer

    @contextmanager
    def running(self, module: str, variant: str, link: LinkKind, eval_steps: int = 0) -> Iterator[Contender]:
        stages, data = self.race.manifest.stages, list(map(str, self.race.data))
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            machines = stack.enter_context(link.machines(stages))
            ips, daemons = [machine.ip for machine in machines], []
            for stage in [*range(stages), *([TRAINER] if module == "experts" else [])]:
                job = Job(self.race.settings(), data, stage, ips, folder, variant, eval_steps)
                daemons.append(self._start(module, job, machines[0 if stage == TRAINER else stage]))
                stack.callback(_end, daemons[-1])
            yield Contender(daemons, partial(_read, daemons, daemons if module == "limit" else daemons[-1:]))

    def speed(self, module: str, variant: str, link: LinkKind) -> float:
        """With the machine to itself. The first step does not count, since it starts from an empty pipe."""
        step_tokens = self.race.manifest.pipeline.tokens_per_step
        with self.running(module, variant, link) as contender:
            contender.wait_for(step_tokens)
            time.sleep(self.race.seconds)
            contender.wait_for((1 + _MIN_STEPS) * step_tokens)
            return min(speed_of([mark for mark in marks if mark.tokens >= step_tokens]) for marks in contender.read())

    def tokens_to_loss(self, module: str, variant: str, target: float, eval_steps: int, most: int) -> float | None:
        with self.running(module, variant, LOCAL, eval_steps) as contender:
            while True:
                (marks,) = contender.read()
                if (tokens := tokens_to_loss(marks, target)) is not None or (marks and marks[-1].tokens >= most):
                    return tokens
                time.sleep(READ_S)

    def _start(self, module: str, job: Job, machine: Machine) -> Daemon:
        program = f"import runpy; runpy.run_module('benchmarks.throughput.{module}', run_name='__main__')"
        argv = [*machine.prefix, *python_with_benchmarks(program), job.to_json()]
        return Daemon(argv, Path(job.folder), Path(job.folder, f"{job.stage}.log"), machine, self.forks)


def _read(daemons: Sequence[Daemon], reporting: Sequence[Daemon]) -> list[list[Mark]]:
    lines = [
        [line for line in each.log.splitlines() if line.startswith("{") and line.endswith("}")] for each in reporting
    ]
    marks = [[Mark(**json.loads(line)) for line in each] for each in lines]
    heard_at = max((each[-1].time for each in marks if each), default=daemons[0].started_at)
    if any(daemon.process.poll() is not None for daemon in daemons) or time.monotonic() - heard_at > _SILENCE_S:
        raise RuntimeError("a contender has failed:\n" + "\n".join(daemon.log[-3000:] for daemon in daemons))
    return marks


def _end(daemon: Daemon) -> None:
    """It leads a process group, which holds all that hivemind has forked."""
    with suppress(ProcessLookupError):
        os.killpg(daemon.process.pid, signal.SIGKILL)
    daemon.kill()
