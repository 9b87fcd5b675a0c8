"""Takes back what a filler batch leaves behind, so that no row is counted twice.

A rank with a filler must run the user's hooks, as they contain collectives. Those hooks keep their
results in torchmetrics, in lists and in running totals.
"""

import copy
import functools
from contextlib import ExitStack
from numbers import Number
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

_PLAIN = (Number, np.ndarray, Tensor, str, list, type(None))


def remember_metrics(owners: list[object], undo: ExitStack) -> None:
    """Closing `undo` takes back the updates of the metrics in these modules or callbacks."""
    held = [each for owner in owners for each in (owner, *vars(owner).values())]
    modules = (each for root in held if isinstance(root, nn.Module) for each in root.modules())
    for metric in {id(each): each for each in modules if isinstance(each, Metric)}.values():
        for name, state in metric.metric_state.items():
            if isinstance(state, Tensor):
                undo.callback(setattr, metric, name, state.clone())
            else:
                undo.callback(_empty_new_entries, metric, name, len(state))


def _empty_new_entries(metric: Metric, name: str, known: int) -> None:
    """Tensors stay, without rows: torchmetrics gathers only what all ranks have, in one dtype."""
    entries = getattr(metric, name)
    new = [each for each in entries[known:] if isinstance(each, Tensor)]
    entries[known:] = [torch.atleast_1d(each)[:0] for each in new]


def remember(module: LightningModule, callbacks: list[Any], undo: ExitStack) -> None:
    """Closing `undo` takes back what the module and the user's callbacks have collected since."""
    users = [each for each in callbacks if not type(each).__module__.startswith("lightning.")]
    remember_metrics([module, *users], undo)
    # A number that changes in training may steer it, as a count of steps does, so it must stay.
    with_totals = not module.trainer.training
    names = [name for name in vars(module) if name not in _own_attributes() or name == "_buffers"]
    _remember_entries(vars(module), names, with_totals, undo)
    for callback in users:
        _remember_entries(vars(callback), list(vars(callback)), False, undo)


@functools.cache
def _own_attributes() -> frozenset[str]:
    return frozenset(vars(LightningModule()))


def _remember_entries(
    table: dict[Any, Any], keys: list[Any], with_totals: bool, undo: ExitStack
) -> None:
    for key in keys:
        value = table[key]
        if isinstance(value, list):
            undo.callback(value.__delitem__, slice(len(value), None))
        elif isinstance(value, dict):
            _remember_entries(value, list(value), with_totals, undo)
            undo.callback(_clear_new_lists, value, set(value))
        elif with_totals and type(value) is Tensor:
            undo.callback(table.__setitem__, key, value.clone())
        elif with_totals and isinstance(value, Number | np.ndarray):
            undo.callback(table.__setitem__, key, copy.copy(value))
        elif _is_meter(value):
            _remember_entries(vars(value), list(vars(value)), with_totals, undo)


def _is_meter(value: object) -> bool:
    """Whether it is an object that holds nothing but numbers, as a running average does."""
    held = () if callable(value) else getattr(value, "__dict__", {}).values()
    return bool(held) and all(isinstance(each, _PLAIN) for each in held)


def _clear_new_lists(table: dict[Any, Any], known: set[Any]) -> None:
    for key in table.keys() - known:
        if isinstance(table[key], list):
            table[key].clear()
