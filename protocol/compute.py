"""Where a node computes, and in what precision. Each node chooses for itself; master weights are always fp32."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype = torch.float32

    def autocast(self) -> torch.autocast:
        enabled = self.dtype is torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


CPU = Compute(torch.device("cpu"))
