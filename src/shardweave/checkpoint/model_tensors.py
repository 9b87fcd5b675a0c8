"""The tensors of a checkpoint's model, read one at a time, with or without its adapters merged."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from shardweave.checkpoint import lora, values
from shardweave.checkpoint.description import Description
from shardweave.checkpoint.files import Checkpoint
from shardweave.errors import UsageError, listing

_MERGE_WITH_PEFT = "Load it into the PEFT model, and save or merge that."


class ModelTensors:
    """A model's state dict that stays on disk. Making one refuses what could not be read rightly."""

    def __init__(
        self, checkpoint: Checkpoint, description: Description | None, merge_lora: bool
    ) -> None:
        self._checkpoint, self._aliases = checkpoint, checkpoint.content["aliases"]
        # From each name to the one in the checkpoint.
        self._names = {name: name for name in [*checkpoint.model_keys(), *self._aliases]}
        self._updates: dict[str, list[lora.Update]] = {}
        if description and description["quantised"]:
            raise UsageError(
                f"{checkpoint.path} holds quantised weights: {listing(description['quantised'], 3)}. "
                "They cannot be exported or merged. Load it into the model, and save that."
            )
        adapters = description["adapters"] if description else None
        has_lora = any(".lora_" in name for name in self._names)
        self.has_adapters = adapters is not None and not merge_lora
        if merge_lora and adapters:
            self._merge(adapters)
        elif merge_lora and has_lora:
            raise UsageError(
                f"{checkpoint.path} does not record the scales of its LoRA adapters. Load it into "
                "the PEFT model, save it again, and export that."
            )
        elif merge_lora:
            raise UsageError(f"{checkpoint.path} holds no LoRA adapters. Leave out --merge-lora.")
        elif has_lora:
            raise UsageError(
                f"{checkpoint.path} holds LoRA adapters. Pass --merge-lora to merge them into the "
                "weights, or load it into the PEFT model and save that."
            )

    def _merge(self, adapters: lora.Adapters) -> None:
        self._names, self._updates = adapters["names"], adapters["updates"]
        if obstacles := adapters["obstacles"] or list(self._obstacles()):
            raise UsageError(
                f"Cannot merge the adapters of {self._checkpoint.path}: {listing(obstacles, 3)}. "
                f"{_MERGE_WITH_PEFT}"
            )

    def _obstacles(self) -> Iterator[str]:
        for name in self._updates:
            if name not in self._names:
                yield f"{name} is adapted, but is no tensor of the base model"
            elif not (dtype := self.on_meta(name).dtype).is_floating_point or dtype.itemsize == 1:
                yield f"{name} is quantised"
        for first, *others in self.tied_names():
            for other in others:
                if self._factors(first) != self._factors(other):
                    yield f"{first} is tied to {other}, and merging into one would change the other"

    def _factors(self, name: str) -> list[str]:
        """The same for two names of a module that runs in several places."""
        return [self._key(update["b"]) for update in self._updates.get(name, [])]

    def _key(self, saved_name: str) -> str:
        return f"model/{self._aliases.get(saved_name, saved_name)}"

    def tied_names(self) -> list[list[str]]:
        """For each tensor, all its names."""
        groups = defaultdict(list)
        for name, saved_name in self._names.items():
            groups[self._key(saved_name)].append(name)
        return list(groups.values())

    def has_lost_its_ties(self) -> bool:
        """PEFT's `modules_to_save` trains a copy of a module, which is tied to nothing."""
        return bool(self._aliases) and all(len(group) == 1 for group in self.tied_names())

    def dtype_name(self) -> str:
        """That of the first floating tensor, which transformers takes for the model's."""
        dtypes = (self.on_meta(name).dtype for name in self._names)
        return values.dtype_name(next((d for d in dtypes if d.is_floating_point), torch.float32))

    def on_meta(self, name: str) -> Tensor:
        entry = self._checkpoint.tensors[self._key(self._names[name])]
        return torch.empty(entry["shape"], dtype=values.dtype_named(entry["dtype"]), device="meta")

    def _read_saved(self, saved_name: str) -> Tensor:
        return self._checkpoint.read_unsharded(self._key(saved_name))

    def read(self, name: str) -> Tensor:
        base = self._read_saved(self._names[name])
        return lora.merge(base, self._updates.get(name, []), self._read_saved)
