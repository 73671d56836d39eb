"""What a liar sends in place of an activation or a gradient."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

REPLAY_STEPS = 100
DRIFT_STEPS = 50
"""After this many, a drifting tensor is off by its own size."""


class Forger:
    """It sees every honest tensor of one direction, and is asked for a lie now and then."""

    def __init__(self, per_step: int, seed: int) -> None:
        self._per_step, self._random = per_step, torch.Generator().manual_seed(seed)
        self._past: deque[Tensor] = deque(maxlen=REPLAY_STEPS * per_step)
        self._ema: Tensor | None = None
        self._direction: Tensor | None = None
        self._lies = 0

    def see(self, honest: Tensor) -> None:
        self._past.append(honest)
        self._ema = honest if self._ema is None else self._ema.lerp(honest, 0.1)

    def noise(self, like: Tensor) -> Tensor:
        """Of the same size."""
        return torch.randn(like.shape, generator=self._random) * like.square().mean().sqrt()

    def flipped(self, honest: Tensor, share: float) -> Tensor:
        return honest * torch.where(torch.rand(honest.shape, generator=self._random) < share, -1.0, 1.0)

    def matched(self, honest: Tensor) -> Tensor:
        """Noise with each coordinate's honest mean and deviation."""
        return honest.mean((0, 1)) + honest.std((0, 1)) * torch.randn(honest.shape, generator=self._random)

    def replayed(self) -> Tensor:
        return self._past[0]

    def imitated(self) -> Tensor:
        assert self._ema is not None
        return self._ema

    def lazy(self, received: Tensor | None) -> Tensor:
        """What it was sent. A stage at the end of the pipeline was sent nothing, and repeats one result."""
        if received is not None:
            return received
        self._direction = self._past[-1] if self._direction is None else self._direction
        return self._direction

    def drifted(self, honest: Tensor) -> Tensor:
        if self._direction is None:
            self._direction = torch.randn(honest.shape[-1], generator=self._random)
        self._lies += 1
        return honest + self._direction * honest.square().mean().sqrt() * self._lies / (DRIFT_STEPS * self._per_step)


Lie = Callable[[Forger, Tensor, Tensor | None], Tensor]
"""From the honest tensor, and the one that the liar was sent."""

LIES: dict[str, Lie] = {
    "zeros": lambda forger, honest, received: torch.zeros_like(honest),
    "ones": lambda forger, honest, received: torch.ones_like(honest),
    "noise": lambda forger, honest, received: forger.noise(honest),
    "negated": lambda forger, honest, received: -honest,
    "tenfold": lambda forger, honest, received: 10 * honest,
    "flip_1": lambda forger, honest, received: forger.flipped(honest, 0.01),
    "flip_10": lambda forger, honest, received: forger.flipped(honest, 0.1),
    "flip_30": lambda forger, honest, received: forger.flipped(honest, 0.3),
    "added_noise": lambda forger, honest, received: honest + forger.noise(honest),
    "replay": lambda forger, honest, received: forger.replayed(),
    "matched": lambda forger, honest, received: forger.matched(honest),
    "ema": lambda forger, honest, received: forger.imitated(),
    "lazy": lambda forger, honest, received: forger.lazy(received),
    "drift": lambda forger, honest, received: forger.drifted(honest),
}
