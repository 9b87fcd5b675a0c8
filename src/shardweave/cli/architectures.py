"""What the command must know of how a transformers model is built."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import torch
import transformers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def layer_kinds(config: PreTrainedConfig) -> list[str]:
    layers = getattr(config, "num_hidden_layers", 0)
    return getattr(config, "layer_types", None) or ["full_attention"] * layers


def longest_sequence(config: PreTrainedConfig) -> int | None:
    """The most tokens in a row that `train` accepts, if the model sets a limit."""
    return getattr(config, "max_position_embeddings", None)


def short_rope_limit(config: PreTrainedConfig) -> int | None:
    """LongRoPE switches to other frequencies for a whole batch, once a position is past this."""
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):  # There may be one set for each kind of layer.
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return int(each["original_max_position_embeddings"])
    return None


def routers(model: torch.nn.Module) -> list[str]:
    """The subclasses of `Linear` that return more than a product, which an adapter cannot add to."""
    found = []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and hasattr(module, "top_k"):
            with torch.no_grad():
                result = module(module.weight.new_zeros(1, module.in_features))
            if not isinstance(result, torch.Tensor):
                found.append(name)
    return found


def may_pack(model: Any) -> bool:
    """Whether it is built so that `position_ids` could keep the sequences of one row apart.

    A trial alone would not do: with new weights, what leaks through a convolution is lost in rounding.
    """
    base = model.get_base_model() if hasattr(model, "peft_config") else model
    return (
        "position_ids" in inspect.signature(base.forward).parameters
        and set(layer_kinds(base.config.get_text_config()))
        <= {"full_attention", "sliding_attention"}
        and type(base.config)
        not in transformers.MODEL_FOR_MASKED_LM_MAPPING  # RoBERTa counts from 2.
        and not any(isinstance(module, torch.nn.Conv1d) for module in base.get_decoder().modules())
    )
