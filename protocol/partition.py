"""A seeded split of a stage's parameters into parts, so that an averaging round sends values and no indices."""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from protocol.layout import Param
from protocol.references import Side
from protocol.seeds import derive_seed
from protocol.weights import views

ROLES = ("matrix", "table", "gain", "projection")


class Partition:
    """A part takes every n-th value of each tensor, or every n-th row of a projection, so that it can be rotated."""

    def __init__(self, params: Sequence[Param], parts: int, seed: int) -> None:
        self._params, self._parts = params, parts
        self._starts = [random.Random(derive_seed(seed, "part", p.name)).sample(range(parts), parts) for p in params]
        self._shapes = torch.empty(sum(param.size for param in params), device="meta")
        self._piece_sizes = [[piece.numel() for piece in self._pieces(self._shapes, part)] for part in range(parts)]
        self.sizes = list(map(sum, self._piece_sizes))

    def gather(self, flat: Tensor, part: int) -> Tensor:
        return torch.cat([piece.reshape(-1) for piece in self._pieces(flat, part)])

    def scatter(self, flat: Tensor, part: int, values: Tensor) -> None:
        pieces = self._pieces(flat, part)
        for piece, chunk in zip(pieces, values.split([piece.numel() for piece in pieces]), strict=True):
            piece.copy_(chunk.view(piece.shape))

    def kinds(self, part: int) -> Tensor:
        """For each value of the part, a number that stands for its parameter's role."""
        sizes = torch.tensor(self._piece_sizes[part])
        return torch.tensor([ROLES.index(param.role) for param in self._params]).repeat_interleave(sizes)

    def turn(self, values: Tensor, part: int, convert: Callable[[Side, Tensor], Tensor]) -> Tensor:
        """A part's values, with the rows of its projections in another basis."""
        pieces = self._pieces(self._shapes, part)
        chunks = values.split([piece.numel() for piece in pieces])
        return torch.cat(
            [
                chunk if param.side is None else convert(param.side, chunk.view(piece.shape)).flatten()
                for param, piece, chunk in zip(self._params, pieces, chunks, strict=True)
            ]
        )

    def _pieces(self, flat: Tensor, part: int) -> list[Tensor]:
        return [
            (view if param.role == "projection" else view.view(-1))[starts[part] :: self._parts]
            for param, view, starts in zip(self._params, views(flat, self._params).values(), self._starts, strict=True)
        ]
