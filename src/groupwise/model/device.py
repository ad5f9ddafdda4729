"""What depends on the device: choosing it, its precision and its memory."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch

from groupwise.errors import RunError, UsageError

_CGROUP = Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Device:
    place: torch.device
    dtype: torch.dtype  # of the arithmetic; the weights are always fp32

    @classmethod
    def choose(cls, name: str, dtype: str, local_rank: int | None = None) -> Self:
        """Under torchrun, each process takes the GPU of its `local_rank`."""
        counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
        present = [kind for kind, count in counts.items() if count]
        device = torch.device(present[0] if name == "auto" else name)
        if local_rank is not None and counts[device.type]:
            device = _for_rank(device, name, local_rank)
        if (device.index or 0) >= counts[device.type]:
            raise UsageError(
                f'model.device is "{name}", which this machine lacks. It has: {", ".join(present)}.'
            )
        if dtype == "auto":
            dtype = "bfloat16" if _has_bfloat16(device) else "float32"
        return cls(device, getattr(torch, dtype))

    def select(self) -> None:
        """Compiled kernels and NCCL use the current GPU, wherever their tensors lie."""
        if self.place.type == "cuda" and self.place.index is not None:
            torch.cuda.set_device(self.place)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.place.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def free_bytes(self) -> int:
        if self.place.type == "cuda":
            idle = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
            return torch.cuda.mem_get_info(self.place)[0] + idle
        if self.place.type == "mps":
            return int(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
        free: int = psutil.virtual_memory().available
        with suppress(OSError, ValueError):  # no container, or one without a limit
            free = min(free, int((_CGROUP / "memory.max").read_text()) - psutil.Process().memory_info().rss)
        return free


CPU = Device(torch.device("cpu"), torch.float32)


def _for_rank(device: torch.device, name: str, local_rank: int) -> torch.device:
    if device.index is not None or name == "mps":
        raise UsageError(f'model.device: under torchrun it should be "auto", "cuda" or "cpu", not "{name}".')
    if device.type == "cuda" and local_rank >= (count := torch.cuda.device_count()):
        raise UsageError(f"There are more processes than the {count} GPUs here. Lower --nproc-per-node.")
    return torch.device("cuda", local_rank) if device.type == "cuda" else torch.device("cpu")


@contextmanager
def enough_memory(work: str, advice: str) -> Iterator[None]:
    """Turns running out of memory into an error with `advice`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = "out of memory", "can't allocate memory"  # MPS and the CPU have no error type for it
        is_ours = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if isinstance(error, RunError) or not (is_ours or any(sign in str(error) for sign in signs)):
            raise
        raise RunError(f"Out of memory while {work}. {advice}") from None


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "mps" and bool(torch.backends.mps.is_macos_or_newer(14, 0))


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it returns each to the system, to be faulted in again."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
