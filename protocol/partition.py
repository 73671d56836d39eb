"""A seeded split of a stage's parameters into parts, so that an averaging round sends values and no indices."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from protocol.layout import Param
from protocol.seeds import derive_seed
from protocol.weights import views


class Partition:
    """A part takes every n-th value of each tensor, or every n-th row of a projection, so that it can be rotated."""

    def __init__(self, params: Sequence[Param], parts: int, seed: int) -> None:
        self._params, self._parts = params, parts
        self._starts = [random.Random(derive_seed(seed, "part", p.name)).sample(range(parts), parts) for p in params]
        shapes_only = torch.empty(sum(param.size for param in params), device="meta")
        self.sizes = [sum(piece.numel() for piece in self._pieces(shapes_only, part)) for part in range(parts)]

    def gather(self, flat: Tensor, part: int) -> Tensor:
        return torch.cat([piece.reshape(-1) for piece in self._pieces(flat, part)])

    def scatter(self, flat: Tensor, part: int, values: Tensor) -> None:
        pieces = self._pieces(flat, part)
        for piece, chunk in zip(pieces, values.split([piece.numel() for piece in pieces]), strict=True):
            piece.copy_(chunk.view(piece.shape))

    def _pieces(self, flat: Tensor, part: int) -> list[Tensor]:
        return [
            (view if param.role == "projection" else view.view(-1))[starts[part] :: self._parts]
            for param, view, starts in zip(self._params, views(flat, self._params).values(), self._starts, strict=True)
        ]
