"""Every error that shardweave raises on purpose, and helpers for their messages."""

import difflib
import functools
import importlib
import os
from collections.abc import Iterable, Sequence
from traceback import FrameSummary
from types import ModuleType


class ShardweaveError(Exception):
    """Base of every error raised on purpose."""


class UsageError(ShardweaveError, ValueError):
    """An argument, option or file that cannot be used as given."""


class PlanError(ShardweaveError):
    """A schedule or plan that is faulty, or a memory budget that none can meet."""


class CaptureError(ShardweaveError):
    """A training step that cannot be captured as a graph."""


class CheckpointError(ShardweaveError):
    """A checkpoint that is damaged, does not fit the model, or could not be written."""


class RankError(ShardweaveError):
    """Another rank died, raised, stalled or disagrees with this one."""


class ShardweaveWarning(UserWarning):
    """Training goes on, but on a slower path, or with something that you should check."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the names nearest to a misspelt one."""
    names = sorted(set(known))
    if near := difflib.get_close_matches(word, names, n=3, cutoff=0.5):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"Known names: {listing(names, 12)}."


def listing(names: Iterable[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    items = list(names)
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"This needs {error.name}, which comes with shardweave's '{extra}' extra. "
            f"In a checkout of shardweave, run: pip install '.[{extra}]'"
        ) from error


_LIBRARIES = tuple(
    f"{os.sep}{name}{os.sep}" for name in ("torch", "contextlib.py", "threading.py", "concurrent")
)
_HERE = os.path.dirname(__file__) + os.sep


@functools.cache
def is_users_file(path: str) -> bool:
    """Whether a source file belongs to neither torch nor shardweave."""
    is_library = any(part in path + os.sep for part in _LIBRARIES)
    return not is_library and not path.startswith((_HERE, "<frozen"))


def user_line(stack: Sequence[FrameSummary]) -> str:
    """The innermost line of a stack that belongs to neither torch nor shardweave."""
    for frame in reversed(stack):
        if is_users_file(frame.filename):
            place = f"{frame.filename}:{frame.lineno}"
            return f"{place} (`{frame.line}`)" if frame.line else place
    return "an unknown line"


def divisors_of(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if not number % each]


def divisors(number: int, name: str) -> str:
    """The sizes that would work, as in "expert=1, 2 or 4"."""
    *smaller, largest = map(str, divisors_of(number))
    return f"{name}={', '.join(smaller)} or {largest}" if smaller else f"{name}={largest}"
