"""Checking a partner's share before it is averaged in, so that one poisoned replica cannot wreck a stage."""

from collections.abc import Collection
from statistics import median_low

import torch
from torch import Tensor

from protocol.likeness import FOREIGN, distance

_RADIUS = 3.0
_SMOOTHING = 0.25
_MIN_VALUES = 64
"""A kind of parameter with fewer values in a part is too noisy to judge by."""


def foreignness(theirs: Tensor, ours: Tensor, kinds: Tensor) -> float:
    """At 1 or more, some kind of parameter in their share has too little in common with ours to be the same model."""
    masks = [mask for kind in kinds.unique() if (mask := kinds == kind).sum() >= _MIN_VALUES]
    pairs = [(theirs, ours), *((theirs[mask], ours[mask]) for mask in masks)]
    return max(distance(a.numpy(), b.numpy()) for a, b in pairs) / FOREIGN


class Leash:
    """Limits how far one round can pull the weights, to a few times what the median partner usually does."""

    def __init__(self) -> None:
        self._usual: dict[str, float] = {}

    def keep(self, partners: Collection[str]) -> None:
        self._usual = {peer: size for peer, size in self._usual.items() if peer in partners}

    def limit(self, peer: str, pull: Tensor, ours: Tensor, kinds: Tensor) -> tuple[Tensor, bool]:
        """The pull, and whether it had to be shortened. Each kind of parameter is measured against its own size."""
        counts = torch.bincount(kinds).clamp(min=1)
        scales = (torch.bincount(kinds, ours.square()) / counts).sqrt().clamp(min=1e-12)[kinds]
        relative = (pull / scales).clamp(-_RADIUS, _RADIUS)
        size = float(relative.square().mean().sqrt())
        radius = _RADIUS * median_low(self._usual.values()) if self._usual else size
        self._usual[peer] = self._usual.get(peer, size) * (1 - _SMOOTHING) + _SMOOTHING * size
        return relative * scales * (radius / size if size > radius else 1.0), size > radius
