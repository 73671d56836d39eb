"""Kill every process of a swarm at once, again and again at random moments, and see the run through to its end."""

import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cluster import Cluster
from benchmarks.command import parser_for, print_figures

_SETTINGS = {
    "tokens": 150_000,
    "checkpoint_s": 2,
    "eval_tokens": 8192,
    "model.width": 32,
    "model.heads": 2,
    "model.kv_heads": 2,
}


def _wait_for_a_join(cluster: Cluster) -> None:
    def joins() -> int:
        return sum(daemon.log.count("Joined the run") for daemon in cluster.daemons)

    before = joins()
    cluster.wait(lambda: joins() > before, "a worker to join")


def run_with_crashes(root: Path, data: Sequence[Path], crashes: int, seed: int) -> dict[str, float]:
    """The first crash falls while the daemons start up, the last while the run drains, and the rest anywhere."""
    chance = random.Random(seed)
    with Cluster(root, _SETTINGS, data) as cluster:
        cluster.coordinator()
        for _ in range(3):
            cluster.worker("--max-speed", "4000")
        for crash in range(crashes):
            if crash == 0:
                cluster.wait(lambda: cluster.status().peers, "an admission")
            elif crash == crashes - 1:
                cluster.wait(lambda: cluster.status().phase == "draining", "the budget", timeout_s=600)
            else:
                _wait_for_a_join(cluster)
                time.sleep(chance.uniform(0, 6))
            for daemon in cluster.daemons:
                daemon.kill()
            for daemon in chance.sample(cluster.daemons, len(cluster.daemons)):
                daemon.start()
        cluster.wait(lambda: cluster.status().tokens >= cluster.manifest.tokens, "the budget", timeout_s=600)
        status = cluster.wait_for_end()
    ended = status.tokens + status.tokens_dropped + status.tokens_returned
    return {
        "val_loss": status.val_loss or float("nan"),
        "tokens_unaccounted": status.tokens_leased - ended,
        "tokens_rewound": status.tokens_rewound,
    }


def main() -> None:
    parser = parser_for("crash", __doc__)
    parser.add_argument("--crashes", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dir", type=Path, help="keep the runs and their logs here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.dir or Path(scratch)
        figures = run_with_crashes(root / "crashed", arguments.data, arguments.crashes, arguments.seed)
        figures["val_loss_undisturbed"] = run_with_crashes(root / "calm", arguments.data, 0, 0)["val_loss"]
    print_figures({"crashes": arguments.crashes, **figures}, as_json=arguments.json)


if __name__ == "__main__":
    main()
