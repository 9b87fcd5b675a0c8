"""Model FLOPs: the matrix arithmetic that a step needs, whatever the plan then adds or saves.

They are counted as in the PaLM paper, so recomputation and padding lower the utilisation.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from shardweave.cli.architectures import layer_kinds

_WITHOUT_ATTENTION = ("linear_attention", "conv", "mlp", "moe")


class Work(NamedTuple):
    """The FLOPs of a forward and a backward pass."""

    per_token: float
    per_pair: float  # Of tokens in one sequence, for attention. Masked pairs count too.

    def flops(self, lengths: Sequence[int]) -> float:
        return sum(self.per_token * length + self.per_pair * length**2 for length in lengths)


def _first_of(config: Any, *names: str) -> int:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), 0)


def _attention_width(layer: Any) -> int:
    heads = _first_of(layer, "num_attention_heads")
    return heads and (heads * _first_of(layer, "head_dim") or _first_of(layer, "hidden_size"))


def _routed_share(layer: Any) -> float:
    """Of the experts, those that one token goes through."""
    experts = _first_of(layer, "num_local_experts", "n_routed_experts", "num_experts")
    chosen = _first_of(layer, "num_experts_per_tok", "top_k_experts", "moe_topk")
    return chosen / experts if experts and chosen else 1


def work_of(model: Any) -> Work:
    """Of a transformers model, or of PEFT's wrapper around one."""
    config = model.config.get_text_config()
    kinds = layer_kinds(config)
    # Where layers differ in their sizes, the model's own configuration refuses to give those.
    is_mixed = getattr(config, "is_heterogeneous", False)
    layers = list(config.per_layer_config) if is_mixed else [config] * len(kinds)
    routed_share = min(map(_routed_share, layers), default=1)
    per_token = 0.0
    for path, module in model.named_modules():
        if isinstance(module, nn.Embedding):  # A head that is tied to one is a module of its own.
            continue
        share = routed_share if "experts" in path.split(".") else 1
        for weight in module.parameters(recurse=False):
            if weight.dim() > 1:
                # Forward, the input's gradient, and if it is trained the weight's own.
                products = 3 if weight.requires_grad else 2
                per_token += 2 * products * weight.numel() * share
    attending = (layer for layer, kind in zip(layers, kinds) if kind not in _WITHOUT_ATTENTION)
    return Work(per_token, per_pair=12 * sum(map(_attention_width, attending)))
