"""The memory limits of Linux control groups, which containers and Slurm jobs run in."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class _Files(NamedTuple):
    """Where one version of control groups keeps its figures."""

    mount: str
    limit: str
    usage: str
    cache: str  # The line of memory.stat for the page cache that the kernel drops first.


_VERSION_2 = _Files("", "memory.max", "memory.current", "inactive_file")
_VERSION_1 = _Files(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
)


def free_bytes(system: Path = Path("/")) -> Iterator[int]:
    """What is left under the limit of this process's group, and of each group around it."""
    membership = system / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _VERSION_1 if controllers else _VERSION_2
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            folder = system / "sys/fs/cgroup" / files.mount / level
            if (left := _left_in(folder, files)) is not None:
                yield left


def _left_in(folder: Path, files: _Files) -> int | None:
    """None if the group has no limit."""
    if not (folder / files.limit).exists():
        return None
    limit = (folder / files.limit).read_text().strip()
    if limit == "max":
        return None
    report = folder / "memory.stat"
    counts = dict(map(str.split, report.read_text().splitlines())) if report.exists() else {}
    used = int((folder / files.usage).read_text()) - int(counts.get(files.cache, 0))
    return max(0, int(limit) - used)
