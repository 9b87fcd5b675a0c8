"""Merges LoRA adapters into the base weights of a checkpoint, as PEFT's `merge_and_unload` does.

The tensors do not tell an adapter's scale or layout, so `describe` notes those when it is saved.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor, nn

from shardweave.state import wrappers
from shardweave.state.wrappers import Located, joined

# How B·A lies in the base tensor. Experts have an A and a B each, stored side by side.
Layout = Literal["plain", "transposed", "experts", "transposed experts"]


class Update(TypedDict):
    """What one adapter adds to one tensor. Tensors are given by their names in the checkpoint."""

    a: str | None  # None where `b` is a bias.
    b: str
    scale: float
    layout: Layout
    magnitude: str | None  # DoRA's.


class Adapters(TypedDict):
    """How to make a model without adapters from a checkpoint's tensors."""

    names: dict[str, str]  # From each name in the merged model to the one in the checkpoint.
    updates: dict[str, list[Update]]  # By the name in the merged model.
    obstacles: list[str]  # Why it cannot be merged, if it cannot.


def _saved(*parts: str) -> str:
    """The name in a checkpoint, which leaves out torch's wrappers."""
    return joined(*(p for p in joined(*parts).split(".") if p not in wrappers.TORCH_WRAPPED))


def describe(model: nn.Module, saved_names: Collection[str]) -> Adapters | None:
    """None for a model without PEFT. It reads no tensor, since other stages' are not here."""
    modules = [each for each in wrappers.walk(model) if each.is_active]
    if not any(wrappers.is_peft(each.module) for each in modules):
        return None
    adapters = Adapters(names={}, updates={}, obstacles=[])
    for each in modules:
        if each.is_base:
            for attribute in each.tensor_attributes():
                if (name := _saved(each.path, attribute)) in saved_names:
                    adapters["names"][joined(each.base_path, attribute)] = name
        elif each.base_path is not None:
            if obstacle := _obstacle(each.module):
                adapters["obstacles"].append(f"{each.base_path or 'The model'} {obstacle}")
            elif hasattr(type(each.module), "get_base_layer"):
                _add_updates(each, adapters["updates"])
    return adapters


def _unmerged(layer: Any) -> list[str]:
    own = {*layer.lora_A, *layer.lora_embedding_A}
    return [name for name in layer.active_adapters if name in own - set(layer.merged_adapters)]


def _obstacle(wrapper: Any) -> str | None:
    """Only what is known to merge rightly is accepted, since PEFT keeps gaining methods."""
    kind = type(wrapper)
    if not hasattr(kind, "get_base_layer"):  # It wraps a model, or a module to save.
        for config in getattr(wrapper, "peft_config", {}).values():
            if config.peft_type != "LORA":
                return f"has adapters of the type {config.peft_type.value}"
            if config.layer_replication:
                return "has layer_replication"
        return None
    kinds = ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper")
    if kind.__module__ != "peft.tuners.lora.layer" or kind.__name__ not in kinds:
        return f"is a {kind.__module__}.{kind.__name__}"
    if getattr(wrapper.get_base_layer(), "groups", 1) > 1:
        return "is a grouped convolution"
    for adapter in _unmerged(wrapper):
        variant = getattr(wrapper, "lora_variant", {}).get(adapter)
        if variant is None:
            continue
        if type(variant).__name__ != "DoraLinearVariant":
            return f"uses {type(variant).__name__}"
        if len(_unmerged(wrapper)) + len(wrapper.merged_adapters) > 1:
            return "uses DoRA together with another adapter"
        if wrapper.lora_bias[adapter]:
            return "uses DoRA together with lora_bias"
    return None


def _layout(layer: Any) -> Layout:
    if getattr(layer, "num_experts", 1) > 1:
        is_swapped = getattr(layer, "_did_swap_in_out_features", False)
        return "experts" if is_swapped else "transposed experts"
    is_transposed = layer.lora_embedding_A or getattr(layer, "fan_in_fan_out", False)
    return "transposed" if is_transposed else "plain"


def _add_updates(located: Located, updates: dict[str, list[Update]]) -> None:
    layer: Any = located.module
    weight = joined(located.base_path, vars(layer).get("parameter_name", "weight"))
    for adapter in _unmerged(layer):
        if adapter in layer.lora_A:
            a, b = (_saved(located.path, f"lora_{x}", adapter, "weight") for x in "AB")
        else:
            a, b = (_saved(located.path, f"lora_embedding_{x}", adapter) for x in "AB")
        magnitude = None
        if adapter in layer.lora_magnitude_vector:
            magnitude = _saved(located.path, "lora_magnitude_vector", adapter, "weight")
        scale = float(layer.scaling[adapter])
        update = Update(a=a, b=b, scale=scale, layout=_layout(layer), magnitude=magnitude)
        updates.setdefault(weight, []).append(update)
        if adapter in layer.lora_A and layer.lora_bias.get(adapter):
            bias = _saved(located.path, "lora_B", adapter, "bias")
            update = Update(a=None, b=bias, scale=scale, layout="plain", magnitude=None)
            updates.setdefault(joined(located.base_path, "bias"), []).append(update)


def merge(base: Tensor, updates: Sequence[Update], read: Callable[[str], Tensor]) -> Tensor:
    """Apply the updates to `base`, in place."""
    for update in updates:
        delta = _delta(update, read, base.shape)
        if update["magnitude"] is None:
            base += delta
            continue
        # DoRA gives each output's weights a trained length.
        direction = base + delta
        inputs = 0 if update["layout"] == "transposed" else 1
        length = torch.linalg.vector_norm(direction, dim=inputs, keepdim=True)
        base.copy_(read(update["magnitude"]).view_as(length) / length * direction)
    return base


def _delta(update: Update, read: Callable[[str], Tensor], shape: torch.Size) -> Tensor:
    b = read(update["b"])
    if update["a"] is None:
        return b * update["scale"]
    dtype, layout = b.dtype, update["layout"]
    exact = torch.promote_types(dtype, torch.float32)
    a, b = read(update["a"]).to(exact), b.to(exact)
    product: Tensor
    if layout in ("experts", "transposed experts"):
        # A's rows go expert by expert, and B's columns rank by rank.
        product = b.unflatten(1, (-1, shape[0])).permute(2, 0, 1) @ a.unflatten(0, (shape[0], -1))
    else:
        product = b.flatten(1) @ a.flatten(1)  # A convolution's kernel is all in A.
    if layout in ("transposed", "transposed experts"):
        product = product.mT
    return product.mul_(update["scale"]).to(dtype).reshape(shape)
