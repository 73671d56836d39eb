"""The check of the simulator: the same manifest, trained by real daemons."""

import json
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cluster import ENVIRONMENT, SWARM
from benchmarks.convergence.trials import Settings
from protocol.errors import SwarmError
from swarm.child import tethered


def real_loss(paths: Sequence[Path], settings: Settings, replicas: int) -> float:
    options = [word for path in paths for word in ("--data", str(path))]
    options += [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    with tempfile.TemporaryDirectory() as folder:
        argv = [*SWARM, "local", *options, "--replicas", str(replicas), "--dir", f"{folder}/run", "--json"]
        done = subprocess.run(tethered(argv, signal.SIGKILL), env=ENVIRONMENT, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise SwarmError(f"swarm local failed with exit code {done.returncode}; its output is above.")
    return float(json.loads(done.stdout)["val_loss"])
