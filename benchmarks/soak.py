"""Memory and file descriptors of a coordinator, four workers and their p2pds, while visitors come and vanish."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.cluster import Cluster
from benchmarks.command import parser_for, print_figures
from benchmarks.faults import Disturber

_SAMPLE_S = 5.0


def measure(root: Path, data: Sequence[Path], minutes: float, speed: float) -> dict[str, float]:
    options = ("--max-speed", str(speed))
    with Cluster(root, {"tokens": 10**9, "eval_tokens": 4096}, data) as cluster:
        stayers = [cluster.coordinator("--wait-for", "4"), *(cluster.worker(*options) for _ in range(4))]
        cluster.wait(lambda: cluster.status().tokens, "training to begin")
        processes = [(kind, p) for d in stayers for kind, p in zip(("daemon", "p2pd"), d.family(), strict=True)]
        disturber = Disturber(cluster, options, interval_s=30, seed=0)
        samples: list[list[tuple[int, int]]] = []
        for _ in range(round(60 * minutes / _SAMPLE_S)):
            disturber.tick(spared=stayers)
            samples.append([(process.memory_info().rss, process.num_fds()) for _, process in processes])
            time.sleep(_SAMPLE_S)
        figures: dict[str, float] = {"faults": disturber.faults, "tokens": cluster.status().tokens}
    # The second sixth against the last: the first is left out, as allocators and caches are still filling.
    sixth = len(samples) // 6
    for kind in ("daemon", "p2pd"):
        columns = [index for index, (its_kind, _) in enumerate(processes) if its_kind == kind]
        early, late = (
            [[median(sample[column][what] for sample in span) for column in columns] for what in range(2)]
            for span in (samples[sixth : 2 * sixth], samples[-sixth:])
        )
        figures[f"{kind}_memory_mb"] = max(late[0]) / 1e6
        figures[f"{kind}_memory_growth_mb"] = max(b - a for a, b in zip(early[0], late[0], strict=True)) / 1e6
        figures[f"{kind}_descriptors"] = max(late[1])
        figures[f"{kind}_descriptor_growth"] = max(b - a for a, b in zip(early[1], late[1], strict=True))
    return figures


def main() -> None:
    parser = parser_for("soak", __doc__)
    parser.add_argument("--minutes", type=int, default=30)
    parser.add_argument("--speed", type=float, default=300, help="tokens a second for each worker")
    parser.add_argument("--dir", type=Path, help="keep the run and its logs here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(arguments.dir or Path(scratch), arguments.data, arguments.minutes, arguments.speed)
    print_figures(figures, as_json=arguments.json)


if __name__ == "__main__":
    main()
