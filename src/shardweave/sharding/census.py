"""Notices, in microseconds, that a model's modules or parameters are no longer those that it had."""

import operator
from itertools import chain
from typing import Any

from torch import nn

from shardweave import _torch


class Census:
    def __init__(self, model: nn.Module) -> None:
        self._tables: list[dict[str, Any]] = [
            table
            for module in model.modules()
            for table in (_torch.module_slots(module), _torch.parameter_slots(module))
        ]
        self._members = self._current()
        self.is_void = False  # Set by a change that leaves every object in its place.

    def _current(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def holds(self) -> bool:
        current = self._current()
        is_same = len(current) == len(self._members) and all(
            map(operator.is_, current, self._members)
        )
        return is_same and not self.is_void
