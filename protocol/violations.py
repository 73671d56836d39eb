"""What stands against each peer. It adds up, and is forgiven as steps pass."""

from dataclasses import dataclass, field

_FORGOTTEN = 0.01


@dataclass
class Violations:
    half_life_steps: float
    counts: dict[str, float] = field(default_factory=dict)

    def of(self, peer: str) -> float:
        return self.counts.get(peer, 0.0)

    def add(self, peer: str, amount: float = 1.0) -> None:
        self.counts[peer] = max(0.0, self.of(peer) + amount)

    def forgive(self, steps: float) -> None:
        kept = 0.5 ** (steps / self.half_life_steps)
        self.counts = {peer: count * kept for peer, count in self.counts.items() if count > _FORGOTTEN}
