"""Keeps a sharding up to date with a model that gains, loses or replaces parameters.

New parameters are sharded ("adopted") at the model's next use. A change that cannot be followed is
refused, with the parameter's name.
"""

from torch import nn

from shardweave import _torch
from shardweave.errors import UsageError, listing
from shardweave.state.materialize import materialize
from shardweave.state.sharding import Sharding, refuse_unfit_parameter, shardings_in
from shardweave.state.tensors import copies

_OCCASION = "sharding the parameters that the model has gained"


def current_shardings(model: nn.Module) -> list[Sharding]:
    """The shardings of the model, or of the sharded models inside it, each refreshed."""
    shardings = shardings_in(model)
    for sharding in shardings:
        refresh(sharding)
    return shardings


def refresh(sharding: Sharding) -> None:
    """Follow what has changed in the model since its last use. If parameters have, it is collective."""
    copies.refuse_lost_edits()
    if not sharding.stored or sharding.census.holds():
        return
    if _torch.in_backward() or _torch.is_in_functional_call():
        return
    changed = sharding.changes()
    if changed and sharding.mesh.layout.pipeline > 1:
        raise UsageError(
            f"The model has gained, lost or replaced {listing(changed)}, but the pipeline's stages "
            "are fixed. Change the model before parallelize(), or load full_state_dict(model) into "
            "an unsharded copy and change that."
        )
    if changed or sharding.census.is_stale:
        _adopt(sharding, changed)
    else:  # Only buffers, or modules without parameters, differ.
        sharding.survey_buffers()


def _adopt(sharding: Sharding, changed: list[str]) -> None:
    control = sharding.mesh.control
    with control.together(_OCCASION):
        _refuse_unfit_additions(sharding, changed)
    try:
        with control.together(_OCCASION):
            sharding.survey()
        control.agree(_OCCASION, sharding.facts())
        materialize(sharding, None)
    except BaseException:
        sharding.census.is_stale = True  # So that the next use tries again.
        raise
    sharding.rebind(sharding)


def _refuse_unfit_additions(sharding: Sharding, changed: list[str]) -> None:
    known = {id(parameter.tensor) for parameter in sharding.parameters}
    for name, tensor in sharding.model.named_parameters():
        if name in changed and id(tensor) not in known:
            refuse_unfit_parameter(name, tensor)
            if _torch.is_in_use(tensor) or tensor.grad is not None:
                raise UsageError(
                    f"{name} was added to a sharded model, and used before the model could "
                    "shard it. Add it before sharding, or first call the model itself once."
                )
