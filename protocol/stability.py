"""Settings that are valid and yet would waste a run. docs/convergence.md has the measurements behind each limit."""

from protocol.errors import SwarmError
from protocol.manifest import Manifest

MAX_MUON_STALENESS = 4


def check(manifest: Manifest) -> None:
    """Raises SwarmError, with the reason and the remedy, if training would diverge or learn next to nothing."""
    staleness = manifest.staleness_of(0)
    if manifest.optimizer.kind == "muon" and staleness > MAX_MUON_STALENESS:
        raise SwarmError(
            f"Muon learns badly from gradients that are {staleness} steps stale. Set pipeline.staleness to at most "
            f"{MAX_MUON_STALENESS}, and raise pipeline.tokens_per_step to keep the pipeline full."
        )
