"""Activation checkpointing for a module that runs eagerly, which leaves no trace of the rerun."""

import contextlib
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from shardweave import _torch
from shardweave.errors import UsageError


class _State:
    """What a forward pass may change besides torch's generators, which checkpointing restores."""

    def __init__(self, module: nn.Module) -> None:
        self._slots = [_torch.buffer_slots(each) for each in module.modules()]
        self._buffers = [dict(slots) for slots in self._slots]
        self._python_random, self._numpy_random = random.getstate(), np.random.get_state()

    def copy_buffers(self) -> None:
        for buffers in self._buffers:
            buffers.update({name: b.clone() for name, b in buffers.items() if b is not None})

    def restore(self) -> None:
        for slots, buffers in zip(self._slots, self._buffers):
            slots.update(buffers)
        random.setstate(self._python_random)
        np.random.set_state(self._numpy_random)


class _AsBefore:
    """The context of each rerun: the module's state as its first run found it."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._before = module, _State(module)
        self._before.copy_buffers()

    def __enter__(self) -> None:
        self._now = _State(self._module)
        self._before.restore()
        self._before.copy_buffers()  # For a backward that runs twice.

    def __exit__(self, *_: object) -> None:
        self._now.restore()


def recomputed(
    run: Callable[..., object], module: nn.Module, /, *args: object, **kwargs: Any
) -> object:
    """`run(module, ...)`, which keeps no activations and runs again in backward."""
    if not torch.compiler.is_compiling():
        contexts = contextlib.nullcontext(), _AsBefore(module)
        kwargs["context_fn"] = lambda: contexts
    return checkpoint(run, module, *args, use_reentrant=False, **kwargs)


def audited(
    name: str, run: Callable[..., object], module: nn.Module, /, *args: object, **kwargs: object
) -> object:
    """As `recomputed`, but a rerun must give the first run's result."""
    first: list[Tensor] | None = None

    def compared(*args: object, **kwargs: object) -> object:
        nonlocal first
        result = run(*args, **kwargs)
        leaves = _torch.pytree.tree_leaves(result)
        outputs = [each.detach() for each in leaves if isinstance(each, Tensor) and each.grad_fn]
        if first is None:
            first = [output.clone() for output in outputs]
        elif any(map(_differ, first, outputs)):
            raise UsageError(
                f"Recomputing {name} gives another result than its first run, so its gradients "
                "would be wrong. It may draw from a generator of its own, or change Python state. "
                "Draw from torch's global generator, or do not recompute it."
            )
        return result

    with set_checkpoint_early_stop(False):
        return recomputed(compared, module, *args, **kwargs)


def _differ(first: Tensor, again: Tensor) -> bool:
    """Whether they differ by more than a kernel that sums in no fixed order could."""
    tolerance = torch.finfo(first.dtype).eps ** 0.5
    return first.shape != again.shape or bool((first - again).norm() > tolerance * first.norm())
