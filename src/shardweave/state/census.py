"""Detects, in microseconds, that a model's modules, parameters or buffers have changed."""

import operator
from itertools import chain

from torch import nn

from shardweave import _torch


class Census:
    """A snapshot of a model's members, cheap enough to check before every forward pass.

    Modules and parameters are compared by name and identity. Buffers are routinely reassigned, so
    they are compared by name only.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._tables: list[dict[str, object]] = [
            *map(_torch.module_slots, modules),
            *map(_torch.parameter_slots, modules),
        ]
        self._named = [*self._tables, *map(_torch.buffer_slots, modules)]
        self._names, self._members = self._current_names(), self._current_members()
        self.is_stale = False  # Set after a change that no comparison shows, such as a resize.

    def _current_names(self) -> list[str]:
        return list(chain.from_iterable(self._named))

    def _current_members(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def holds(self) -> bool:
        """Whether the model is still as the snapshot found it."""
        return (
            not self.is_stale
            and self._current_names() == self._names
            and all(map(operator.is_, self._current_members(), self._members))
        )
