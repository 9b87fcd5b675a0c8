"""With `SHARDWEAVE_DUMP` set to a folder, each rank writes its graphs and programs there as text."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from shardweave.errors import UsageError

_SWITCH = "SHARDWEAVE_DUMP"
_counters: dict[Path, Iterator[int]] = defaultdict(lambda: itertools.count(1))


class Dump:
    """A folder for the successive forms of one thing, numbered so that they sort in order."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._numbers = folder, itertools.count()

    @classmethod
    def open(cls, kind: str) -> "Dump | None":
        """The next folder of its kind, such as "graph-2". None if the switch is off."""
        if not (root := os.environ.get(_SWITCH)):
            return None
        rank = dist.get_rank() if dist.is_initialized() else 0
        series = Path(root) / f"rank-{rank}" / kind
        number = next(_counters[series])
        if number == 1:
            with _explaining_errors(series.parent):
                # An earlier run's files would pass for this one's.
                for stale in series.parent.glob(f"{kind}-[0-9]*/[0-9][0-9]-*.txt"):
                    stale.unlink()
        return cls(series.with_name(f"{kind}-{number}"))

    def write(self, name: str, content: object) -> None:
        path = self._folder / f"{next(self._numbers):02}-{name}.txt"
        with _explaining_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n", encoding="utf-8")


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Set {_SWITCH} to another folder, or unset it."
        ) from error
