"""Changes that last for one run, where Lightning has no hook."""

import functools
import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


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
