"""This machine: the device that it computes on, and the stages that fit it."""

import ctypes
import gc
import shutil
from contextlib import suppress

import psutil
import torch

from node.needs import checkpoints_bytes, disk_bytes, least_cache_bytes
from node.units import size_text
from node.worker.settings import WorkerSettings
from protocol.compute import Compute
from protocol.errors import SwarmError
from protocol.layout import frozen_memory_bytes, memory_bytes
from protocol.manifest import Manifest

_DEFAULT_CACHE_BYTES = 2**30


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError):
        raise SwarmError(f"The device {name!r} is not available. Use --device auto, cpu, cuda or cuda:N.") from None
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def choose_compute(settings: WorkerSettings) -> Compute:
    device = find_device(settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if settings.limits.memory_bytes:
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, settings.limits.memory_bytes / total), device)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    bf16 = native if settings.precision == "auto" else settings.precision == "bf16"
    return Compute(device, torch.bfloat16 if bf16 else torch.float32)


def usable_memory_bytes(settings: WorkerSettings, compute: Compute) -> int:
    on_gpu = compute.device.type == "cuda"
    memory = torch.cuda.mem_get_info(compute.device)[0] if on_gpu else psutil.virtual_memory().available
    return min(memory, settings.limits.memory_bytes or memory)


def stages_that_fit(
    manifest: Manifest, settings: WorkerSettings, compute: Compute, *, frozen: bool = False
) -> set[int]:
    needs = frozen_memory_bytes if frozen else memory_bytes
    stages, limits = range(manifest.stages), settings.limits
    memory = usable_memory_bytes(settings, compute)
    fitting = {stage for stage in stages if needs(manifest, stage) <= memory}
    if not fitting:
        needed = min(needs(manifest, stage) for stage in stages)
        raise SwarmError(
            f"The smallest stage needs about {size_text(needed)} of memory, and {size_text(memory)} may be used. "
            "Raise --max-memory, close other programs, or use a larger device."
        )
    # A full disk only costs checkpoints, so it is no reason to stay out. A cap is a promise to the volunteer.
    on_disk = {stage for stage in fitting if disk_bytes(manifest, stage) <= (limits.disk_bytes or 2**63)}
    if not on_disk:
        needed = min(disk_bytes(manifest, stage) for stage in fitting)
        raise SwarmError(f"The smallest stage needs {size_text(needed)} of disk. Raise --max-disk.")
    return on_disk


def cache_bytes(manifest: Manifest, settings: WorkerSettings) -> int:
    """The room for shards that the first stage's checkpoints leave."""
    cap = settings.limits.disk_bytes
    free = shutil.disk_usage(settings.folder).free // 2
    room = min(_DEFAULT_CACHE_BYTES, free) if cap is None else cap - checkpoints_bytes(manifest, 0)
    return max(room, least_cache_bytes(manifest))


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def out_of_memory(manifest: Manifest, stage: int) -> SwarmError:
    return SwarmError(
        f"Out of memory on stage {stage}, which needs about {size_text(memory_bytes(manifest, stage))}. Close other "
        "programs, set --max-memory below that to get a smaller stage, or ask the coordinator to lower pipeline.window."
    )


def release_memory() -> None:
    """Hand what a stage used back to the system. Neither torch nor glibc would do so unasked."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def gpu_memory_bytes() -> int:
    return torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0
