"""One node's copy of a stage: the trainer, with the pipeline and averaging around it.

The daemon and the simulator both drive this object. They hand it frames and the time, and deliver what it puts out.
"""

import torch
from torch import Tensor

from protocol.averaging import Averager
from protocol.compute import Compute
from protocol.framing import Frame, Lane
from protocol.manifest import Manifest
from protocol.messages import Progress
from protocol.model import DecoderStage
from protocol.pipeline import Pipeline, Work
from protocol.snapshot import Snapshot
from protocol.trainer import Trainer
from protocol.weights import initial_weights

WORK_SHARE: dict[Work, float] = {"forward": 1 / 3, "backward": 2 / 3, "both": 1.0, "step": 0.0}
"""How much of a microbatch each piece of work is, for pacing and for virtual time."""


class Replica:
    def __init__(
        self, manifest: Manifest, stage: int, compute: Compute, seed: int, start: Snapshot | None = None
    ) -> None:
        """`seed` is this node's own. With no `start`, the weights are the run's initial ones."""
        self.stage = stage
        model = DecoderStage(manifest, stage, compute.device)
        weights = initial_weights(model.params, manifest.seed) if start is None else start.tensors["weights"]
        self.trainer = Trainer(manifest, stage, model, torch.as_tensor(weights), compute)
        self.pipeline = Pipeline(manifest, stage, self.trainer, seed)
        self.averager = Averager(manifest, self.trainer, seed, newcomer=start is not None)
        if start is not None:
            for name, tensor in self._state().items():
                tensor.copy_(torch.as_tensor(start.tensors[name]))
            self.trainer.run_tokens = start.progress.run_tokens
            self.trainer.optimizer.steps = start.progress.steps
            self.averager.rounds = start.progress.rounds

    def receive(self, lane: Lane, peer: str, frame: Frame, now: float) -> None:
        (self.pipeline if lane is Lane.PIPE else self.averager).receive(peer, frame, now)

    def lost(self, lane: Lane, peer: str, now: float) -> None:
        if lane is Lane.PIPE:
            self.pipeline.lost(peer, now)
        else:
            self.averager.lost(peer)

    def tick(self, now: float) -> None:
        self.pipeline.tick(now)
        self.averager.tick(now)

    def work(self, now: float) -> Work | None:
        done = self.pipeline.work(now)
        if done == "step":
            self.averager.stepped(now)
        return done

    def take_frames(self) -> list[tuple[Lane, str, Frame]]:
        outboxes = {Lane.PIPE: self.pipeline.outbox, Lane.AVERAGE: self.averager.outbox}
        frames = [(lane, peer, frame) for lane, outbox in outboxes.items() for peer, frame in outbox]
        for outbox in outboxes.values():
            outbox.clear()
        return frames

    def snapshot(self, now: float) -> Snapshot:
        progress = Progress(
            stage=self.stage,
            run_tokens=self.trainer.run_tokens,
            steps=self.trainer.optimizer.steps,
            rounds=self.averager.rounds,
            weight=self.averager.weight(now),
        )
        return Snapshot(progress, {name: t.to("cpu", copy=True).numpy() for name, t in self._state().items()})

    def replace_weights(self, weights: Tensor) -> None:
        self.trainer.weights.copy_(weights)
        self.trainer.weights_changed()

    def _state(self) -> dict[str, Tensor]:
        optimizer = self.trainer.optimizer
        return {"weights": self.trainer.weights, "momentum": optimizer.momentum, "variance": optimizer.variance}
