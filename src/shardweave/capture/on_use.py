"""Objects of which the guards watch only the attributes that a trace has used.

A framework's trainer holds the loss function, but also step counters, logs and datasets. Watched
whole, it would be captured anew at every step.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

_USED = "_shardweave_used"
_tracing = contextvars.ContextVar("tracing", default=False)


class NewlyWatched(BaseException):
    """Ends a trace, which must start again so that the journal can save one more attribute.

    It is no `Exception`, so that the user's code does not catch it.
    """


class WatchedOnUse:
    """A base class. No trace gets past an attribute that the guards have not seen."""

    _watched_from_the_start: ClassVar[tuple[str, ...]] = ()  # Each of these saves a new start.

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            if _tracing.get() and name in object.__getattribute__(self, "__dict__"):
                _note_use(self, name)
            return super().__getattribute__(name)

        def __setattr__(self, name: str, value: object) -> None:
            if _tracing.get():
                _note_use(self, name)
            super().__setattr__(name, value)


def _used_names(item: WatchedOnUse) -> list[str]:
    names: list[str] = vars(item).setdefault(_USED, list(type(item)._watched_from_the_start))
    return names


def _note_use(item: WatchedOnUse, name: str) -> None:
    if name not in (used := _used_names(item)):
        used.append(name)
        raise NewlyWatched


def watched_attributes(item: WatchedOnUse) -> list[tuple[object, object]]:
    state = vars(item)
    return [(name, state[name]) for name in _used_names(item) if name in state]


def is_tracing() -> bool:
    return _tracing.get()


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    token = _tracing.set(True)
    try:
        yield
    finally:
        _tracing.reset(token)
