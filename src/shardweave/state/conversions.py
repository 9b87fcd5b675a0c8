"""transformers' tables of weight conversions, applied to one group of tensors at a time.

`from_pretrained` renames and fuses tensors as it loads, and `save_pretrained` undoes that. This is
the only file that uses transformers' internals, and it imports them only for one of its models.
"""

import copy
import importlib
import importlib.util
import json
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from shardweave.errors import UsageError, listing
from shardweave.state import wrappers

Transform = Any  # One entry of a table: a `WeightRenaming` or a `WeightConverter`.
_ENGINE, _TABLES = "transformers.core_model_loading", "transformers.conversion_mapping"


class Provenance(NamedTuple):
    """What `from_pretrained` would have noted on a model that `weights=` has filled."""

    origin: str
    used: list[Transform] | None  # None if the files had the model's own names.
    generation: Mapping[str, Any]


# Not attributes of the models, since a captured step has been guarded against changes to those.
provenances: weakref.WeakKeyDictionary[nn.Module, Provenance] = weakref.WeakKeyDictionary()


class TransformEntry(TypedDict):
    """Names one entry of a table, and the submodel to which it applies."""

    signature: str
    scope_prefix: str | None
    base_model_prefix: str | None


class SavedFormat(TypedDict):
    """What `save_pretrained` would do with a model, as JSON. Checkpoints store it."""

    architecture: str
    origin: str | None  # The folder or hub name that the model came from.
    generation: Mapping[str, Any] | None
    tied: list[str]  # Patterns of the names that are left out if their tensor has another.
    ignored: list[str]
    tables: list[str]
    transforms: list[TransformEntry]


def is_pretrained_model(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def outermost_models(model: nn.Module) -> list[wrappers.Located]:
    """The transformers models in `model` that are no part of another. It may be one itself."""
    found: list[wrappers.Located] = []
    for each in wrappers.walk(model):
        if each.is_base and is_pretrained_model(each.module):
            path = f"{each.base_path}."
            if not any(not f.base_path or path.startswith(f"{f.base_path}.") for f in found):
                found.append(each)
    return found


def may_be_missing(model: Any, name: str) -> bool:
    """Whether the model says that its files need not hold this tensor."""
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)


def may_be_unused(model: Any, key: str) -> bool:
    """Whether the model says that its files may hold this tensor to no purpose."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, key) for pattern in patterns)


def _has_tables() -> bool:
    """They came with transformers 5. Before it, files had the model's own names."""
    return all(map(importlib.util.find_spec, ("transformers", _ENGINE)))


class _Unwrapped:
    """A model as transformers expects to find it: not sharded, and without PEFT's wrappers."""

    def __init__(self, model: Any, config: Any, tensors: Mapping[str, Tensor]) -> None:
        self._model, self.config, self._tensors = model, config, tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def get_parameter(self, name: str) -> Tensor:
        return self._tensors[name]

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        seen: set[object] = set()
        for each in wrappers.walk(self._model):
            if each.is_base and seen.isdisjoint([each.module, each.base_path]):
                seen.update([each.module, each.base_path])
                yield each.base_path or "", each.module


@dataclass
class Conversion:
    """Makes one or more tensors from `sources`. Without a converter it only renames one."""

    name: str  # That of the first result.
    model: _Unwrapped
    converter: Transform | None = None
    sources: dict[str, str | None] = field(default_factory=dict)  # With the pattern each matched.
    renamings: Sequence[Transform] = ()  # For the names of the converter's results.

    def apply(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: read(next(iter(self.sources)))}
        converter = copy.deepcopy(self.converter)  # It collects its inputs.
        for key, pattern in self.sources.items():
            converter.add_tensor(self.name, key, pattern, read(key))
        try:
            results = converter.convert(self.name, model=self.model, config=self.model.config)
        except Exception as error:
            raise UsageError(
                f"transformers cannot convert {listing(self.sources, 3)} to {self.name}: {error}. "
                "Check that the tensors are complete, and belong to this configuration."
            ) from error
        if isinstance(results, tuple):  # The first releases of transformers 5 add a report.
            results = results[0]
        return {
            _renamed(name, self.renamings): value[0] if isinstance(value, list) else value
            for name, value in results.items()
        }


def _renamed(name: str, renamings: Iterable[Transform]) -> str:
    for renaming in renamings:
        name = renaming.rename_source_key(name)[0]
    return name


class _Table:
    """A model's transforms, in one direction. They keep state, so a table serves one set of names."""

    def __init__(self, transforms: Sequence[Transform]) -> None:
        self.engine = importlib.import_module(_ENGINE)
        self.renamings = [t for t in transforms if isinstance(t, self.engine.WeightRenaming)]
        self.converters = [t for t in transforms if isinstance(t, self.engine.WeightConverter)]
        self.by_pattern = {p: each for each in self.converters for p in each.source_patterns}

    def in_order(self, names: Iterable[str]) -> list[str]:
        """Experts are stacked in this order, in which 2 precedes 10."""
        return sorted(names, key=self.engine.dot_natural_key)


def _transforms(model: Any, add_legacy: bool) -> list[Transform]:
    tables = importlib.import_module(_TABLES)
    unwrapped = _Unwrapped(model, model.config, {})
    return list(tables.get_model_conversion_mapping(unwrapped, add_legacy=add_legacy))


class Loading(NamedTuple):
    conversions: list[Conversion]
    used: list[Transform] | None


def for_loading(model: Any, tensors: Mapping[str, Tensor], keys: Iterable[str]) -> Loading:
    """How `from_pretrained` would make the model's `tensors` from files that hold `keys`."""
    if not _has_tables():
        return Loading([], None)
    transforms = _transforms(model, add_legacy=True)
    table, unwrapped = _Table(transforms), _Unwrapped(model, model.config, tensors)
    rename, prefix = table.engine.rename_source_key, model.base_model_prefix
    conversions: dict[str, Conversion] = {}
    for key in table.in_order(keys):
        name, pattern = rename(key, table.renamings, table.converters, prefix, tensors)
        if name not in tensors and key in tensors:  # It has been converted already.
            name, pattern = rename(key, [], [], prefix, tensors)
        if name in tensors:
            fresh = Conversion(name, unwrapped, table.by_pattern.get(pattern))
            conversions.setdefault(name, fresh).sources[key] = pattern
    # Early releases of transformers 5 do not note which transforms matched.
    used = [each for each in transforms if not hasattr(each, "was_used") or each.was_used()]
    return Loading(list(conversions.values()), used)


def _signature(transform: Transform) -> str:
    operations = list(map(repr, getattr(transform, "operations", ())))
    return json.dumps([transform.source_patterns, transform.target_patterns, operations])


def _transforms_to_undo(model: Any) -> list[Transform]:
    """Those that loaded the model, or for one that was never loaded those of its tables."""
    if not _has_tables():
        return []
    provenance = provenances.get(model)
    used = provenance.used if provenance else getattr(model, "_weight_conversions", None)
    if used is not None:
        return list(used)
    # Only the files could tell whether a prefix was there.
    prefix_change = getattr(importlib.import_module(_ENGINE), "PrefixChange", ())
    return [t for t in _transforms(model, add_legacy=False) if not isinstance(t, prefix_change)]


def _generation_settings(model: Any) -> Mapping[str, Any] | None:
    """The model's own, or those of its files if it has only what its configuration implies."""
    own, provenance = getattr(model, "generation_config", None), provenances.get(model)
    if own is None or not model.can_generate():
        return None
    if provenance and provenance.generation and own == own.from_model_config(model.config):
        return provenance.generation
    return dict(json.loads(own.to_json_string(use_diff=True)))


def saved_format(model: Any) -> SavedFormat:
    submodels = list(_Unwrapped(model, model.config, {}).named_modules())
    tables = [
        name
        for _, submodel in submodels
        if is_pretrained_model(submodel)
        for name in (type(submodel).__name__, getattr(submodel.config, "model_type", ""))
    ]
    origin = provenances[model].origin if model in provenances else model.config.name_or_path
    return SavedFormat(
        architecture=type(model).__name__,
        origin=str(Path(origin).resolve()) if origin and Path(origin).exists() else origin or None,
        generation=_generation_settings(model),
        tied=[
            wrappers.joined(path, pattern)
            for path, submodel in submodels
            for pattern in getattr(submodel, "_tied_weights_keys", None) or ()
        ],
        ignored=sorted(getattr(model, "_keys_to_ignore_on_save", None) or ()),
        tables=list(dict.fromkeys([*tables, "legacy"])),
        transforms=[
            TransformEntry(
                signature=_signature(each),
                scope_prefix=getattr(each, "scope_prefix", None),
                base_model_prefix=getattr(each, "base_model_prefix", None),
            )
            for each in _transforms_to_undo(model)
        ],
    )


def _configuration(folder: Path) -> Any:
    transformers = importlib.import_module("transformers")
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError:  # A class of the user's own.
        return transformers.PreTrainedConfig.from_pretrained(folder)


def empty_model(folder: Path) -> nn.Module | None:
    """The model of a folder's config.json on the meta device, if its class is transformers' own."""
    transformers = importlib.import_module("transformers")
    (architecture,) = json.loads((folder / "config.json").read_bytes())["architectures"]
    kind: Any = getattr(transformers, architecture, None)
    if not isinstance(kind, type) or transformers.PreTrainedModel not in kind.__mro__:
        return None
    # A configuration can name kernels to download, so these are set whatever it says.
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        model: nn.Module = kind._from_config(_configuration(folder), **plain)  # type: ignore[attr-defined]
    return model


def find_transforms(saved: SavedFormat) -> list[Transform] | None:
    """The entries that `saved` names, or None if the installed tables lack any of them."""
    if not saved["transforms"]:
        return []
    if not _has_tables():
        return None
    lookup = importlib.import_module(_TABLES).get_checkpoint_conversion_mapping
    known = {_signature(each): each for name in saved["tables"] for each in lookup(name) or ()}
    found = []
    for entry in saved["transforms"]:
        if entry["signature"] not in known:
            return None
        transform = copy.deepcopy(known[entry["signature"]])
        if entry["scope_prefix"] is not None:
            transform.scope_prefix = entry["scope_prefix"]
            transform.base_model_prefix = entry["base_model_prefix"]
        found.append(transform)
    return found


def for_saving(
    transforms: Sequence[Transform], folder: Path, tensors: Mapping[str, Tensor]
) -> list[Conversion]:
    """How `save_pretrained` would undo `transforms` on `tensors`. `folder` has the config.json."""
    if not transforms:
        unwrapped = _Unwrapped(None, None, tensors)
        return [Conversion(name, unwrapped, sources={name: None}) for name in tensors]
    table = _Table([each.reverse_transform() for each in reversed(transforms)])
    unwrapped = _Unwrapped(None, _configuration(folder) if table.converters else None, tensors)
    conversions: dict[str, Conversion] = {}
    for key in table.in_order(tensors):
        # Backwards, converters come before renamings.
        name, pattern = table.engine.rename_source_key(key, [], table.converters)
        if pattern is None:
            fresh = Conversion(_renamed(key, table.renamings), unwrapped)
        else:
            converter = table.by_pattern[pattern]
            fresh = Conversion(name, unwrapped, converter, renamings=table.renamings)
        conversions.setdefault(fresh.name, fresh).sources[key] = pattern
    return list(conversions.values())
