"""Module names and globs, matched by component: `layers.1` is not a prefix of `layers.10`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from shardweave.errors import UsageError, suggest


def is_within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


def ancestors(name: str) -> list[str]:
    """`name` and all above it, innermost first, down to the root's empty name."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def find(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that `pattern` matches in full or, failing that, at their end."""
    known, wanted = list(names), pattern.split(".")

    def matches_end(name: str) -> bool:
        parts = name.split(".")[-len(wanted) :]
        return bool(name) and len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))

    found = list(filter(matches_end, known))
    if not found:
        raise UsageError(f"No module matches {pattern!r}. {suggest(pattern, filter(None, known))}")
    return [name for name in found if name.count(".") + 1 == len(wanted)] or found
