"""What depends on the device: choosing it, its precision and its memory."""

import ctypes
import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch

from groupwise.errors import UsageError

_CGROUP = Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Device:
    place: torch.device
    dtype: torch.dtype  # of the arithmetic; the weights are always fp32

    @classmethod
    def choose(cls, name: str, dtype: str) -> Self:
        counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
        present = [kind for kind, count in counts.items() if count]
        device = torch.device(present[0] if name == "auto" else name)
        if (device.index or 0) >= counts[device.type]:
            raise UsageError(
                f'model.device is "{name}", which this machine lacks. It has: {", ".join(present)}.'
            )
        if dtype == "auto":
            dtype = "bfloat16" if _has_bfloat16(device) else "float32"
        return cls(device, getattr(torch, dtype))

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
