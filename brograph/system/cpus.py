"""How many cores this process may really use."""

import ctypes
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

if sys.platform == "win32":
    from brograph.system import windows


def available_cores() -> int:
    """The cores in the affinity mask, limited by the cgroup's quota. It reads several files, so keep the answer.

    A core's hyperthreads count once, since one of them keeps its multipliers busy.
    """
    cores, quota = _cores_in_mask() or os.cpu_count() or 1, cpu_quota()
    # Rounded down, because a process that overdraws its quota has all its threads stopped for the rest of the period.
    return cores if quota is None else max(1, min(cores, math.floor(quota)))


def _cores_in_mask() -> int | None:
    if sys.platform == "win32":
        return windows.usable_cores()
    if sys.platform == "darwin":
        count, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        arguments = ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0)
        ctypes.CDLL(None).sysctlbyname(b"hw.physicalcpu", *arguments)
        return count.value
    return cores_of(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


def cores_of(cpus: Iterable[int], system: Path = Path("/sys/devices/system/cpu")) -> int:
    """How many cores these of Linux's CPUs lie on."""

    def siblings(cpu: int) -> bytes | int:
        try:
            return (system / f"cpu{cpu}/topology/thread_siblings_list").read_bytes()
        except OSError:
            return cpu

    return len(set(map(siblings, cpus)))


def cpu_quota(process: Path = Path("/proc/self")) -> float | None:
    """The tightest limit, in CPUs, on the process's cgroup and those above it, or None if there is none."""
    try:
        folders = list(_cgroup_folders(process))
    except (OSError, ValueError):
        return None
    return min((quota for quota in map(_quota, folders) if quota is not None), default=None)


def _cgroup_folders(process: Path) -> Iterator[Path]:
    groups = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif "cpu" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)
    for line in _lines(process / "mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind not in groups or (kind == "cgroup" and "cpu" not in options.split(",")):
            continue
        root, point = map(_unescaped, mount.split(" ")[3:5])
        # In a container the mount may show only a subtree, whose top is then the nearest limit that can be read.
        inside = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else PurePosixPath()
        for group in (inside, *inside.parents):
            yield Path(point, group)


def _quota(folder: Path) -> float | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = (int(word) for name in names for word in (folder / name).read_bytes().split())
        except (OSError, ValueError):  # Absent, or "max".
            continue
        if quota > 0 and period > 0:
            return quota / period
    return None


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines()


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
