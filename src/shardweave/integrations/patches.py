"""Changes to a framework's objects that are undone again, for where it has no hook."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def setting(owner: object, **attributes: object) -> Iterator[None]:
    """In here `owner` has these values."""
    with ExitStack() as undo:
        for name, value in attributes.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def replace(undo: ExitStack, owner: object, name: str, method: Callable[..., Any]) -> None:
    """Until `undo` is closed, `method` gets the original, and then the arguments of each call."""
    original, attributes = getattr(owner, name), vars(owner)

    @functools.wraps(original)  # Lightning reads the signatures of hooks.
    def replacement(*args: object, **kwargs: object) -> object:
        return method(original, *args, **kwargs)

    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = replacement


def follow(undo: ExitStack, owner: object, name: str, action: Callable[[], None]) -> None:
    """Until `undo` is closed, `action` runs after each call of the method."""

    def then_act(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        action()
        return result

    replace(undo, owner, name, then_act)


def silence(undo: ExitStack, start: str) -> None:
    """Drop a warning of Lightning's, by its first words, about something that is taken care of."""
    undo.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", re.escape(start))
