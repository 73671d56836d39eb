"""Telling a dead peer from a slow link."""

BEAT_S = 0.5
MIN_SILENCE_S = 3.0
MAX_SILENCE_S = 30.0
_HALF_LIFE_S = 60.0


class Patience:
    """A peer is dead after three times the longest silence that it has lately come back from."""

    def __init__(self, now: float) -> None:
        self.heard_at = now
        self._longest_s = 0.0

    @property
    def limit_s(self) -> float:
        return min(max(MIN_SILENCE_S, 3 * self._longest_s), MAX_SILENCE_S)

    def heard(self, now: float) -> None:
        silence_s = now - self.heard_at
        # A peer that was away for long had stopped, which says nothing of its link.
        remembered_s = self._longest_s * 0.5 ** (silence_s / _HALF_LIFE_S)
        self._longest_s = max(remembered_s, silence_s if silence_s < MAX_SILENCE_S else 0.0)
        self.heard_at = now

    def excuse(self, now: float) -> None:
        """Start counting afresh, because we were not listening."""
        self.heard_at = now

    def has_run_out(self, now: float) -> bool:
        return now - self.heard_at > self.limit_s
