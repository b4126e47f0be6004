"""The host's memory. Linux kills a process that takes too much, so start-up looks first."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from pi0_model.errors import NotEnoughMemoryError

_ROOT = Path("/")
# By the controller's name in /proc/self/cgroup, which is empty for version 2: its folder, the
# files of its limit and its use, and how its statistics for a whole subtree begin.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)  # glibc only


def require_memory(needed: int) -> None:
    if (available := available_memory()) < needed:
        raise NotEnoughMemoryError(
            f"too little memory: going on takes at least {needed / 2**20:.0f} MiB, and the "
            f"machine or its container has {max(available, 0) / 2**20:.0f} MiB left"
        )


def available_memory() -> float:
    """In bytes, with the file cache and without swap. Infinite where there is no /proc."""
    try:
        machine = 1024 * _table(_ROOT / "proc/meminfo")["MemAvailable:"]
        return min([machine, *_left_in_cgroups()])
    except (OSError, KeyError):
        return math.inf


def trim_heap() -> None:
    """Freed weights would otherwise stay resident: 1 GiB at full size."""
    _malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    """On the host or on a GPU. torch's allocator has a type for it; CUDA and cuBLAS have not."""
    if isinstance(error, NotEnoughMemoryError | MemoryError | torch.OutOfMemoryError):
        return True
    signs = "out of memory", "ALLOC_FAILED", "can't allocate memory"
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def _left_in_cgroups() -> Iterator[int]:
    """Under each limit from the process's own group upward. A container sees only the last."""
    for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit_file, use_file, prefix = _CGROUPS[controller]
        own = Path(group.lstrip("/"))
        for folder in (_ROOT / mount / level for level in (own, *own.parents)):
            with suppress(OSError, KeyError, ValueError):  # no such group here, or no limit
                limit, used = (int((folder / f).read_text()) for f in (limit_file, use_file))
                counts = _table(folder / "memory.stat")
                cached = counts[f"{prefix}active_file"] + counts[f"{prefix}inactive_file"]
                yield limit - used + cached


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
