"""One record of a data file, with the place that an error about it names."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from shardweave.errors import UsageError, listing

_SURROGATE = re.compile("[\ud800-\udfff]")


def find_name(names: Collection[str], wanted: Iterable[str]) -> str | None:
    """The first of `wanted` that is among `names`, in any letter case, as `names` spells it."""
    folded = {name.strip().casefold(): name for name in names}
    for name in wanted:
        found = name if name in names else folded.get(name.strip().casefold())
        if found is not None:
            return found
    return None


class Row(NamedTuple):
    content: object  # A dict of columns, or a bare value such as a string in a JSON array.
    where: str
    repeated: Collection[str] = ()  # The names that two columns of a table share.

    @property
    def columns(self) -> dict[str, object]:
        return self.content if isinstance(self.content, dict) else {}

    def fault(self, cause: str) -> UsageError:
        return UsageError(f"{self.where}: {cause}")

    def get(self, column: str) -> object:
        """None if there is no such column."""
        name = find_name(self.columns, [column])
        if name in self.repeated:
            raise self.fault(f"two columns are called {name!r}. Rename one.")
        return None if name is None else self.columns[name]

    def cell(self, column: str) -> object:
        if find_name(self.columns, [column]) is None:
            names = listing(map(repr, self.columns), 12) or "none"
            raise self.fault(
                f"there is no column {column!r}. Add it, or pass --column with one of: {names}."
            )
        return self.get(column)

    def as_text(self, value: object, remedy: str) -> str:
        """Null is empty. Any other value that is not text is an error, which ends in `remedy`."""
        if not isinstance(value, str | None):
            raise self.fault(f"expected text, found {type(value).__name__}. {remedy}")
        if value and not value.isascii() and _SURROGATE.search(value):
            raise self.fault("the text has half of a surrogate pair. Remove or complete it.")
        return value or ""
