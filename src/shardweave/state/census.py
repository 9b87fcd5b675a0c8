"""Notices, in microseconds, that a model's members are no longer those that it had."""

import operator
from itertools import chain
from typing import Any

from torch import nn

from shardweave import _torch


class Census:
    """Modules and parameters count by name and identity. Buffers are reassigned, so only by name."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._tables: list[dict[str, Any]] = [
            *map(_torch.module_slots, modules),
            *map(_torch.parameter_slots, modules),
        ]
        self._named = [*self._tables, *map(_torch.buffer_slots, modules)]
        self._names, self._members = self._current_names(), self._current_members()
        self.is_void = False  # Set by a change that leaves every object in its place.

    def _current_names(self) -> list[str]:
        return list(chain.from_iterable(self._named))

    def _current_members(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def holds(self) -> bool:
        return (
            not self.is_void
            and self._current_names() == self._names
            and all(map(operator.is_, self._current_members(), self._members))
        )
