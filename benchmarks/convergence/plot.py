"""The loss curves as a picture."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from benchmarks.convergence.report import Outcome, Outcomes
from benchmarks.convergence.rows import HEADLINE, METHODS, PAPERS

_FIXED = {"dense": "black", "ours": "tab:red", "adamw": "tab:blue"}
_OTHERS = ("tab:green", "tab:olive", "tab:cyan", "tab:orange", "tab:purple", "tab:brown")


def plot(outcomes: Outcomes, file: Path) -> None:
    """Every run of a seed sees the same text in the same order, so the gap between two curves has little noise."""
    whole = [outcomes[row.name] for row in (*HEADLINE, *PAPERS) if row.name in outcomes]
    alone = [outcomes[row.name] for row in (*METHODS, *HEADLINE[1:]) if row.name in outcomes]
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    dense_at, dense = _curve(outcomes["dense"])
    for axes, shown in ((left, whole), (right, alone)):
        for outcome, colour in zip(shown, _colours(shown), strict=True):
            at, losses = _curve(outcome)
            if axes is right:
                losses -= np.interp(at, dense_at, dense)
            width = 2.2 if outcome.row.name in _FIXED else 1.2
            axes.plot(at, losses, color=colour, linewidth=width, label=outcome.row.label.replace("`", ""))
        axes.set_xlabel("Tokens, thousands")
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8.5, loc="upper right")
    left.set(title="Training loss", ylabel="Nats per token", ylim=(dense.min() - 0.05, dense.min() + 1.4))
    right.set(
        title="Each method alone: loss above dense synchronous training", ylabel="Nats per token", ylim=(-0.02, 0.4)
    )
    figure.savefig(file, dpi=110, metadata={"Software": None} if file.suffix == ".png" else None)


def _colours(shown: Sequence[Outcome]) -> list[str]:
    others = iter(_OTHERS)
    return [_FIXED.get(outcome.row.name) or next(others) for outcome in shown]


def _curve(outcome: Outcome) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Thousands of tokens, and the first seed's loss there."""
    losses = np.array(outcome.results[0].curve)
    return np.linspace(0, outcome.manifest.tokens / 1000, 2 * len(losses) + 1)[1::2], losses
