"""A policy applied to a model: each parameter, by identity, in exactly one unit."""

from collections import defaultdict
from dataclasses import dataclass, fields, replace

from torch import nn

from shardweave.errors import UsageError
from shardweave.report import units as text
from shardweave.wrap import names
from shardweave.wrap.policies import Settings, policy, select
from shardweave.wrap.precision import Precision

ROOT = "(root)"


@dataclass(frozen=True)
class UnitSpec:
    """A unit, described by names alone."""

    name: str
    modules: tuple[str, ...]  # The unit is needed until each of these has run.
    parameters: tuple[tuple[str, ...], ...]  # Every name of each parameter.


def assign(model: nn.Module, wrap: object, leave: frozenset[str] = frozenset()) -> list[UnitSpec]:
    """A parameter joins the innermost unit around it; a tie across units becomes its own unit.

    Parameters inside the modules named in `leave` join none.
    """
    group_of: dict[str, tuple[str, ...]] = {}
    for group in policy(wrap).groups(model):
        members = tuple(dict.fromkeys(group))
        for name in members:
            if group_of.setdefault(name, members) != members:
                raise UsageError(f"The policy puts {name!r} in two units. List it only once.")
    group_of.setdefault("", ("",))
    aliases = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not leave.intersection(names.ancestors(name)):
            aliases[parameter].append(name)
    units = defaultdict(list)
    for known_as in aliases.values():
        groups = (
            next(group_of[above] for above in names.ancestors(name)[1:] if above in group_of)
            for name in known_as
        )
        modules = tuple(dict.fromkeys(name for group in groups for name in group))
        units[modules].append(tuple(known_as))
    return [
        UnitSpec(" + ".join(name or ROOT for name in modules), modules, tuple(parameters))
        for modules, parameters in units.items()
    ]


def settings_by_module(model: nn.Module, wrap: object, base: Settings) -> dict[str, Settings]:
    """Every module's settings: those of its parent, changed by the rules that name it."""
    rules = defaultdict(list)
    for selector, settings in policy(wrap).rules:
        for name in select(model, selector):
            rules[name].append(settings)
    resolved: dict[str, Settings] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        current = resolved[names.ancestors(name)[1]] if name else Settings(Precision())
        changes = rules[name] if name else [base, *rules[name]]
        # BatchNorm's kernels need its weights in the dtype of its running statistics.
        if getattr(module, "running_mean", None) is not None:
            changes = [Settings(Precision()), *changes]
        for change in changes:
            current = _overridden(current, change)
            for selector, override in (change.precision or Precision()).overrides.items():
                for inner in select(model, selector):
                    if inner != name and names.is_within(inner, name):
                        rules[inner].insert(0, Settings(override))
        resolved[name] = current
    return resolved


def _overridden(settings: Settings, change: Settings) -> Settings:
    given = {field.name: getattr(change, field.name) for field in fields(change)}
    return replace(settings, **{key: value for key, value in given.items() if value is not None})


def table(model: nn.Module, wrap: object = "auto") -> str:
    """The units that `wrap` makes of `model`, sharded or not, as text."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    rows = []
    for unit in assign(model, wrap):
        tensors = [parameters[known_as[0]] for known_as in unit.parameters]
        values = sum(tensor.numel() for tensor in tensors)
        trained = sum(tensor.numel() for tensor in tensors if tensor.requires_grad)
        nbytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        dtypes = ", ".join(sorted({str(t.dtype).removeprefix("torch.") for t in tensors}))
        rows.append(
            (unit.name, len(tensors), f"{values:,}", f"{trained:,}", text.size(nbytes), dtypes)
        )
    return text.table(("unit", "tensors", "values", "trainable", "size", "dtypes"), rows)
