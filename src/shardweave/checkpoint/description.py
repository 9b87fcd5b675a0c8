"""What `export` needs to know of a model, beyond its tensors. `save` stores it in the manifest."""

import contextlib
from collections.abc import Collection
from typing import TypedDict

from torch import nn

from shardweave.checkpoint import lora
from shardweave.state import conversions
from shardweave.state.sharding import shardings_in


class Description(TypedDict):
    transformers: conversions.SavedFormat | None  # Of a transformers model, wrapped or not.
    adapters: lora.Adapters | None
    quantised: list[str]  # The parameters that are stored as their bytes.


def describe(model: nn.Module, saved_names: Collection[str]) -> Description:
    """`saved_names` are those of all the tensors in the model's checkpoint."""
    roots = [each.module for each in conversions.outermost_models(model) if not each.base_path]
    return Description(
        transformers=conversions.saved_format(roots[0]) if roots else None,
        adapters=lora.describe(model, saved_names),
        quantised=[p.name for each in shardings_in(model) for p in each.parameters if p.encoding],
    )


def describe_if_possible(model: nn.Module, saved_names: Collection[str]) -> Description | None:
    """A release of transformers or PEFT that has changed inside must not cost a run its save."""
    with contextlib.suppress(Exception):
        return describe(model, saved_names)
    return None
