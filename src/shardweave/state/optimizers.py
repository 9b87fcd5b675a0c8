"""Hooks on every optimizer's step, which catch the ways of silently training the wrong thing.

They refuse parameters from before sharding, swap in the shards of adopted ones, shard state that
was loaded unsharded, and refuse optimizers that need all of a pipeline's stages.
"""

import functools
import warnings
import weakref
from typing import NamedTuple

from torch import Tensor
from torch.nn import Parameter
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardweave import _torch
from shardweave.errors import ShardweaveWarning, UsageError
from shardweave.state.tensors import layout, stages
from shardweave.state.tensors.kinds import Sharded
from shardweave.state.tensors.superseded import Superseded, successor_of

_REPLACED = "_shardweave_replaced"


class _Before(NamedTuple):
    """A pipelined model's optimizer, as its step began."""

    numbers_read: int
    settings: list[dict[str, float]]


_stepping: weakref.WeakKeyDictionary[Optimizer, _Before] = weakref.WeakKeyDictionary()
_checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def retire(old: Tensor, name: str) -> None:
    """Mark a parameter that its shard has replaced, so that training it is an error."""

    def refuse(_: Tensor) -> None:
        raise UsageError(
            f"The loss uses {name} as it was before sharding, through a reference that was kept. "
            "Read it from its module, or take the reference after shard() or parallelize()."
        )

    setattr(old, _REPLACED, name)
    if old.requires_grad:
        old.register_hook(refuse)
    _install_hooks()


def is_retired(tensor: Tensor) -> bool:
    return _REPLACED in vars(tensor)


def follow_successors(optimizer: Optimizer) -> None:
    """Give the optimizer the shards of parameters that the model has adopted since it was built."""
    for group in optimizer.param_groups:
        for at, tensor in enumerate(group["params"]):
            if isinstance(tensor, Superseded):
                group["params"][at] = successor_of(tensor)
                if tensor in optimizer.state:
                    optimizer.state[successor_of(tensor)] = optimizer.state.pop(tensor)


def _settings(optimizer: Optimizer) -> list[dict[str, float]]:
    groups = optimizer.param_groups
    return [{k: v for k, v in group.items() if isinstance(v, float)} for group in groups]


def _before_step(optimizer: Optimizer, *_: object) -> None:
    is_pipelined = False
    follow_successors(optimizer)
    for group in optimizer.param_groups:
        for tensor in group["params"]:
            if name := vars(tensor).get(_REPLACED):
                raise UsageError(
                    f"This optimizer holds {name} as it was before sharding, and would not train "
                    "it. Build the optimizer after shard() or parallelize()."
                )
            if home := layout.home_of(tensor):
                is_pipelined |= home.mesh.layout.pipeline > 1
                _shard_state(optimizer.state.get(tensor, {}), tensor, home)
    if optimizer not in _checked:
        _checked.add(optimizer)
        _warn_of_unaveraged_gradients(optimizer)
    if is_pipelined and isinstance(optimizer, LBFGS):
        raise _sums_over_stages(optimizer)
    if is_pipelined:
        _stepping[optimizer] = _Before(stages.numbers_read, _settings(optimizer))


def _warn_of_unaveraged_gradients(optimizer: Optimizer) -> None:
    """Nothing averages the gradient of a head or a temperature that is outside the model."""
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    home = next(filter(None, map(layout.home_of, tensors)), None)
    plain = [each for each in tensors if type(each) in (Tensor, Parameter) and each.requires_grad]
    if home is None or not plain or home.mesh.layout.pipeline > 1:
        return
    gradients = [each.grad.to_dense() for each in plain if each.grad is not None]
    if not layout.are_same(gradients, home.mesh, "comparing unsharded parameters' gradients"):
        warnings.warn(
            "This optimizer also trains parameters that are in no sharded model, and their "
            "gradients differ between ranks. Make them part of the model, or shard their module too.",
            ShardweaveWarning,
            stacklevel=1,
        )


def _shard_state(state: dict[str, object], parameter: Tensor, home: layout.Home) -> None:
    """State that `load_state_dict` was given unsharded would stay so, and be slow."""
    if not isinstance(parameter, Sharded):
        return
    for key, value in state.items():
        if type(value) is Tensor and value.dim() and value.shape == parameter.shape:
            with _torch.without_torch_function():
                part = layout.own_part(value, parameter, home).clone()
                state[key] = layout.stored_like(part, parameter)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    """Refuse an optimizer that read scalars and then changed its own options, as Prodigy does."""
    before = _stepping.pop(optimizer, None)
    if before is None or before.numbers_read == stages.numbers_read:
        return
    if before.settings != _settings(optimizer):
        raise _sums_over_stages(optimizer)


def _sums_over_stages(optimizer: Optimizer) -> UsageError:
    return UsageError(
        f"{type(optimizer).__name__} takes its step size from all parameters together, but in a "
        "pipeline each rank has only its own stages. Use another optimizer, or pipeline=1."
    )


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
