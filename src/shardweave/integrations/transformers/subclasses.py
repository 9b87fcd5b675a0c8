"""Puts shardweave's Trainer beneath a subclass of transformers', whose overrides then call it."""

import functools
import importlib
import sys
from collections.abc import Mapping
from typing import Any

import transformers

from shardweave.errors import UsageError
from shardweave.integrations.transformers.trainer import Trainer


@functools.cache
def with_shardweave(cls: type[Any]) -> type[Any]:
    """A subclass of the Trainer class `cls`, which also takes `shardweave={...}`."""
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise UsageError(
            f"with_shardweave takes a subclass of transformers.Trainer, not {cls!r}. Call it on "
            "the class, as in with_shardweave(SFTTrainer)(model, ...)."
        )
    base: type[Any] = Trainer
    if "trl" in sys.modules:
        base = importlib.import_module(f"{__package__}.trl").base_for(cls)

    def __init__(
        self: Trainer, *args: Any, shardweave: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self.shardweave = shardweave  # `cls` would not pass it on.
        super(derived, self).__init__(*args, **kwargs)

    bases = (base,) if issubclass(base, cls) else (cls,) if issubclass(cls, base) else (cls, base)
    members = {"__init__": __init__, "__module__": cls.__module__, "__doc__": cls.__doc__}
    derived: Any = type(cls.__name__, bases, members)
    return derived  # type: ignore[no-any-return]
