"""A sharded model that gains, loses or replaces parameters is sharded anew, or refused by name."""

import contextlib
from collections.abc import Iterator

from shardweave import _torch
from shardweave.errors import UsageError, listing
from shardweave.state.materialize import materialize
from shardweave.state.sharding import Sharding, refuse_unfit_parameter

_OCCASION = "sharding the parameters that the model has gained"


def is_needed(sharding: Sharding) -> bool:
    if not sharding.stored or sharding.census.holds() or _torch.in_backward():
        return False
    if _torch.is_in_functional_call():
        return False
    changed = sharding.changes()
    if changed and sharding.mesh.layout.pipeline > 1:
        raise UsageError(
            f"The model has gained, lost or replaced {listing(changed)}, but the pipeline's stages "
            "are fixed. Change the model before parallelize(), or load full_state_dict(model) into "
            "an unsharded copy and change that."
        )
    if not changed and not sharding.census.is_void:  # Only buffers or bare modules differ.
        sharding.survey_buffers()
        return False
    return True


@contextlib.contextmanager
def adopting(sharding: Sharding) -> Iterator[None]:
    """The block runs once all ranks have stored the same new parameters."""
    control, changed = sharding.mesh.control, sharding.changes()
    known = {id(parameter.tensor) for parameter in sharding.parameters}
    with control.together(_OCCASION):
        for name, tensor in sharding.model.named_parameters():
            if name in changed and id(tensor) not in known:
                refuse_unfit_parameter(name, tensor)
                if _torch.is_in_use(tensor) or tensor.grad is not None:
                    raise UsageError(
                        f"{name} was added to a sharded model, and used before the model could "
                        "shard it. Add it before sharding, or first call the model itself once."
                    )
    try:
        with control.together(_OCCASION):
            sharding.survey()
        control.agree(_OCCASION, sharding.facts())
        materialize(sharding, None)
    except BaseException:
        sharding.census.is_void = True  # So that the next use tries again.
        raise
    yield
