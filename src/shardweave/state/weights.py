"""Matches the tensors of a model with those of a checkpoint's files, as `from_pretrained` would."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardweave import _torch
from shardweave.errors import ShardweaveWarning, UsageError, listing
from shardweave.state import conversions, hub, wrappers
from shardweave.state.conversions import Provenance
from shardweave.state.placement import Placement
from shardweave.state.sources import Source, converted
from shardweave.state.weight_files import NotStreamable, WeightFiles
from shardweave.state.wrappers import Located, joined


class _Match(NamedTuple):
    """One way to read the files for a transformers model."""

    sources: dict[str, Source]  # By the names within that model.
    used: list[conversions.Transform] | None
    prefix: str  # What precedes the model's keys in the files.


class Weights:
    """What `weights=` names, as it applies to one model. Making one changes nothing in the model.

    Each transformers model within it gets the conversions of `from_pretrained`. Any other tensor is
    found by its name, with or without the wrappers of PEFT and the base model's prefix.
    """

    def __init__(self, model: nn.Module, weights: str | PathLike[str]) -> None:
        self.name = str(weights)
        self._model, self._files = model, WeightFiles(hub.locate(weights))
        self._config = self._files.settings("config.json")
        self._base_names = wrappers.base_names(model)
        self._converted: dict[str, Source] = {}  # By base name, as are the next three.
        self._unsaved: set[str] = set()  # Buffers that transformers computes, and never loads.
        self._expected_missing: set[str] = set()
        self._new_heads: set[str] = set()
        self._provenances: dict[nn.Module, Provenance] = {}
        submodels = conversions.outermost_models(model)
        self._model_types = {_model_type(each.module) for each in submodels}
        for submodel in submodels:
            self._match(submodel)
        self._taken = {key for source in self._converted.values() for key in source.keys}

    def _saved_tensors(self, submodel: Located) -> dict[str, Tensor]:
        """By their names within it, on the meta device. Its other buffers are noted as unsaved."""
        tensors = {}
        for each in wrappers.walk(submodel.module):
            for attribute, tensor in _own_tensors(each.module) if each.is_base else ():
                name = joined(each.base_path, attribute)
                if _torch.is_saved_buffer(each.module, attribute):
                    tensors[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                else:
                    self._unsaved.add(joined(submodel.base_path, name))
        return tensors

    def _as_own_files(self, submodel: Located, tensors: Mapping[str, Tensor]) -> _Match:
        """The match if this model alone was saved. It is empty if the files are another's."""
        model, saved_type = submodel.module, self._config.get("model_type")
        if saved_type in self._model_types and saved_type != _model_type(model):
            return _Match({}, None, "")
        keys = list(self._files.entries)
        if submodel.base_path and not self._config:  # Those of the holder's tensors are not its.
            own = set(self._base_names.values())
            keys = [key for key in keys if key not in own]
        match = self._convert(model, tensors, "", keys)
        # Architectures share some names, so among several only a full match tells whose they are.
        is_open = len(self._model_types) > 1 and saved_type not in self._model_types
        if is_open and not match.sources.keys() >= tensors.keys():
            return _Match({}, None, "")
        return match

    def _match(self, submodel: Located) -> None:
        model, tensors = submodel.module, self._saved_tensors(submodel)
        matches = []
        for prefix in dict.fromkeys(f"{p}." for p in (submodel.path, submodel.base_path) if p):
            keys = [k.removeprefix(prefix) for k in self._files.entries if k.startswith(prefix)]
            matches.append(self._convert(model, tensors, prefix, keys))
        matches.append(self._as_own_files(submodel, tensors))
        # On a draw the last wins, which is what `from_pretrained` would read.
        best = max(reversed(matches), key=lambda match: len(match.sources))
        is_state_dict = bool(best.prefix) or not self._config
        if is_state_dict and self._has_own_names(submodel):
            return  # Some conversions keep the name, and these tensors need none.
        for name, source in best.sources.items():
            self._converted[joined(submodel.base_path, name)] = source
        if best.sources:
            self._note_expected_gaps(submodel, list(tensors))
            generation = self._files.settings("generation_config.json")
            origin = str(self._files.path.parent) if self._files.path.is_file() else self.name
            self._provenances[model] = Provenance(origin, best.used, generation)

    def _convert(
        self, model: nn.Module, tensors: Mapping[str, Tensor], prefix: str, keys: Sequence[str]
    ) -> _Match:
        """`keys` are those of the files, without `prefix`."""
        loading = conversions.for_loading(model, tensors, keys)
        sources = {}
        for conversion in loading.conversions:
            try:
                sources.update(converted(self._files, prefix, conversion))
            except UsageError:
                self._refuse_if_declared_quantised()
                raise
        return _Match(sources, loading.used, prefix)

    def _has_own_names(self, submodel: Located) -> bool:
        """Whether the files hold each parameter under one of its names, and in its shape."""
        entries = self._files.entries
        found: dict[int, bool] = {}  # A tied parameter needs only one of its names.
        for name, tensor in submodel.module.named_parameters(submodel.path, remove_duplicate=False):
            if name in self._base_names:
                keys = (key for key in (name, self._base_names[name]) if key in entries)
                is_there = any(entries[key].shape == tensor.shape for key in keys)
                found[id(tensor)] = found.get(id(tensor), False) or is_there
        return all(found.values())

    def _note_expected_gaps(self, submodel: Located, names: Sequence[str]) -> None:
        model: Any = submodel.module
        saved_by = self._config.get("architectures")
        is_other_class = bool(saved_by) and type(model).__name__ not in (saved_by or ())
        has_head = hasattr(model, model.base_model_prefix)
        for name in names:
            if conversions.may_be_missing(model, name):
                self._expected_missing.add(joined(submodel.base_path, name))
            elif is_other_class and has_head and not name.startswith(f"{model.base_model_prefix}."):
                self._new_heads.add(joined(submodel.base_path, name))

    def _spellings(self, name: str) -> Iterator[str]:
        prefix = getattr(self._model, "base_model_prefix", "")
        for spelling in (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}"):
            yield spelling
            yield spelling.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    def _source(self, name: str) -> Source | None:
        base_name = self._base_names.get(name)
        if base_name in self._unsaved:
            return None
        keys = [name, *self._spellings(base_name)] if base_name else [name]
        free = [key for key in keys if key in self._files.entries and key not in self._taken]
        # The files of a wrapped model have a tensor for each copy of a module.
        if base_name in self._converted and (name == base_name or name not in free):
            return self._converted[base_name]
        return Source.stored(self._files, free[0]) if free else None

    def sources(self, names: Sequence[str]) -> list[Source]:
        """What the files have for a tensor with these names. They may hold a tied one twice."""
        found = filter(None, map(self._source, names))
        by_content = {source.keys if _is_whole(source) else id(source): source for source in found}
        return list(by_content.values())

    def _is_adapter(self, name: str) -> bool:
        return name not in self._base_names

    def is_expected_missing(self, name: str) -> bool:
        """Whether it is an adapter, or a tensor that the model says its files need not hold."""
        return self._is_adapter(name) or self._base_names[name] in self._expected_missing

    def may_initialise(self, name: str) -> bool:
        """Whether complete files may lack this tensor, as those of another class lack a head."""
        base_name = self._base_names.get(name)
        return base_name in self._expected_missing or base_name in self._new_heads

    def _refuse_if_declared_quantised(self) -> None:
        if declared := self._config.get("quantization_config"):
            raise self._quantised(f"with {declared.get('quant_method', 'an unnamed method')}")

    def _quantised(self, how: str) -> NotStreamable:
        return NotStreamable(
            f"{self.name} is quantised ({how}), so its tensors are not the model's weights. Use an "
            "unquantised checkpoint, or load it with from_pretrained and leave out weights=."
        )

    def refuse_quantised(self, found: Mapping[Tensor, Sequence[Source]]) -> None:
        """Raise if a cast would take quantised codes for weights. `found` is by the model's tensor."""
        used = {key for sources in found.values() for source in sources for key in source.keys}
        unused = {key: entry for key, entry in self._files.entries.items() if key not in used}
        if any(_is_code(entry.dtype) for entry in unused.values()):
            self._refuse_if_declared_quantised()
        has_scales = any("scale" in key for key in unused)
        for tensor, sources in found.items():
            if not isinstance(tensor, nn.Parameter) or not tensor.is_floating_point():
                continue
            for source in sources:
                dtype = source.like.dtype
                if _is_code(dtype) and dtype != tensor.dtype:
                    self._refuse_if_declared_quantised()
                    if has_scales or not dtype.is_floating_point:
                        raise self._quantised(f"{source.keys[0]} is {dtype}")

    def refuse_other_shape(self, name: str, tensor: Tensor, sources: Sequence[Source]) -> None:
        for source in sources:
            if source.like.shape != tensor.shape:
                made = "" if source.keys == (name,) else f" (from {listing(source.keys, 2)})"
                raise UsageError(
                    f"{name} has shape {tuple(source.like.shape)} in {self.name}{made}, but "
                    f"{tuple(tensor.shape)} in the model. Build the model from the configuration "
                    "that belongs to these weights."
                )

    def read(
        self,
        sources: Sequence[Source],
        placement: Placement,
        coordinate: Mapping[str, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Tensor:
        """The part of a tensor that the rank at `coordinate` stores, on which `sources` must agree."""
        first, *others = sources
        part = first.read(placement, coordinate, dtype, device)
        for other in others:
            twin = other.read(placement, coordinate, dtype, device)
            if not torch.equal(part.view(-1).view(torch.uint8), twin.view(-1).view(torch.uint8)):
                raise NotStreamable(
                    f"The model ties {first.keys[0]} to {other.keys[0]}, but they differ in "
                    f"{self.name}. Untie them before sharding, as from_pretrained would: assign one "
                    "of them a new nn.Parameter, or build the model with tie_word_embeddings=False."
                )
        return part

    def warn_of_unused(self, found: Iterable[Sequence[Source]], skipped: Iterable[str]) -> None:
        """A further layer or a bias means another model. A head that it lacks does not.

        `skipped` names the model's tensors that are never read from files.
        """
        used = {key for sources in found for source in sources for key in source.keys}
        parts = {key.partition(".")[0] for key in used}
        used.update(key for name in skipped for each in self.sources([name]) for key in each.keys)
        models = [each.module for each in conversions.outermost_models(self._model)]
        computed = tuple(f".{name.rpartition('.')[2]}" for name in self._unsaved)
        unused = [
            key
            for key, entry in self._files.entries.items()
            if key not in used and key.partition(".")[0] in parts and not key.endswith(computed)
            if entry.dtype.is_floating_point
            if not any(conversions.may_be_unused(model, key) for model in models)
        ]
        if unused:
            warnings.warn(
                f"The model has no place for {listing(unused)} of {self.name}. Unless you have "
                "removed those on purpose, build it from the configuration of these weights.",
                ShardweaveWarning,
                stacklevel=1,
            )

    def warn_of_stale_adapters(self, missing: Sequence[str]) -> None:
        """Some adapters start from values of the base weights, which are now being replaced."""
        if not any(map(self._is_adapter, missing)):
            return
        for module in self._model.modules():
            configs = vars(module).get("peft_config", {})
            if causes := [cause for each in configs.values() for cause in _uses_of_base(each)]:
                warnings.warn(
                    f"Because of {causes[0]}, PEFT has initialised its adapters from the weights that "
                    f"{self.name} now replaces. Load the base model with from_pretrained first.",
                    ShardweaveWarning,
                    stacklevel=1,
                )
                return

    def can_fill_model(self) -> bool:
        """Whether they give every parameter that they should. It raises as `read` would for ties."""
        names: dict[Tensor, list[str]] = {}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        found = {parameter: self.sources(names[parameter]) for parameter in names}
        self.refuse_quantised(found)
        for tensor, sources in found.items():
            self.refuse_other_shape(names[tensor][0], tensor, sources)
            if len(sources) > 1:
                whole = Placement(tuple(tensor.shape))
                self.read(sources, whole, {}, sources[0].like.dtype, torch.device("cpu"))
        return all(found[each] or self.may_initialise(names[each][0]) for each in names)

    def note_loaded(self) -> None:
        """Remember the files' layout and origin, for `export`."""
        conversions.provenances.update(self._provenances)


def _model_type(model: Any) -> str:
    return str(model.config.model_type)


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    slots = _torch.parameter_slots(module) | _torch.buffer_slots(module)
    return ((attribute, tensor) for attribute, tensor in slots.items() if tensor is not None)


def _is_whole(source: Source) -> bool:
    """Whether it is one stored tensor as it is."""
    return len(source.keys) == 1 and source.files.entries[source.keys[0]].shape == source.like.shape


def _is_code(dtype: torch.dtype) -> bool:
    """Whether quantisers store weights in it. Indices and masks have other dtypes."""
    if dtype.is_floating_point:
        return dtype.itemsize == 1
    return not dtype.is_complex and dtype not in (torch.bool, torch.int64)


def _uses_of_base(peft_config: object) -> Iterator[str]:
    for option in ("use_dora", "trainable_token_indices"):
        if getattr(peft_config, option, None):
            yield option
    method = getattr(peft_config, "init_lora_weights", True)
    if isinstance(method, str) and method not in ("gaussian", "orthogonal", "eva"):
        yield f"init_lora_weights={method!r}"
