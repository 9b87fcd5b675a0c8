"""Which modules become units, and the settings that differ between modules."""

import inspect
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

from torch import nn

from shardweave.errors import UsageError, suggest
from shardweave.plan.workload import LEVELS
from shardweave.wrap import names
from shardweave.wrap.precision import Precision

Groups = list[list[str]]  # The names of each unit's modules.
Selector = str | type[nn.Module] | nn.Module


@dataclass(frozen=True)
class Settings:
    """What may differ between modules. None inherits the enclosing module's setting."""

    precision: Precision | None = None
    reshard_after_forward: bool | None = None
    recompute: str | None = None
    ignored: bool | None = None


class Rule(NamedTuple):
    selector: Selector
    settings: Settings


@runtime_checkable
class _FsdpPolicy(Protocol):
    """PyTorch's `ModuleWrapPolicy` and `CustomPolicy`."""

    def _run_policy(
        self, root: nn.Module, /, ignored_modules: set[nn.Module], root_kwargs: dict[str, object]
    ) -> Container[nn.Module]: ...


@dataclass(frozen=True)
class Policy:
    """How to group any model's modules into units, and which of them get other settings.

    It is made by `policy`, `by_class`, `by_size` or `by_name`. Its methods return new policies, and
    of two rules for one module the later wins.
    """

    groups: Callable[[nn.Module], Groups]
    rules: tuple[Rule, ...] = ()
    largest_dim: bool = False

    def with_settings(
        self,
        *modules: Selector,
        precision: Precision | None = None,
        reshard_after_forward: bool | None = None,
        recompute: bool | str | None = None,
    ) -> "Policy":
        """Other settings for some modules, given as names, globs, classes or instances."""
        level = recompute
        if isinstance(level, bool):
            level = "full" if level else "none"
        if level is not None and level not in LEVELS:
            raise UsageError(f"There is no recompute={level!r}. {suggest(str(level), LEVELS)}")
        return self._with_rules(modules, Settings(precision, reshard_after_forward, level))

    def ignoring(self, *modules: Selector) -> "Policy":
        """Leave these modules' parameters replicated, not DTensors. Gradients are still averaged."""
        return self._with_rules(modules, Settings(ignored=True))

    def on_largest_dim(self) -> "Policy":
        """Shard each parameter on its largest dimension, not its first."""
        return replace(self, largest_dim=True)

    def _with_rules(self, modules: Iterable[Selector], settings: Settings) -> "Policy":
        added = [Rule(selector, settings) for selector in modules]
        return replace(self, rules=(*self.rules, *added))


def select(model: nn.Module, selector: Selector) -> list[str]:
    """The names of the modules that a name, glob, class or instance stands for."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if isinstance(selector, str):
        return names.find(selector, modules)
    if isinstance(selector, nn.Module):
        if found := [name for name, module in modules.items() if module is selector]:
            return found
        raise UsageError(f"That {type(selector).__name__} is not part of the model.")
    return _instances(model, selector)


def _instances(model: nn.Module, kind: type | str) -> list[str]:
    wanted = kind if isinstance(kind, str) else getattr(kind, "__name__", repr(kind))
    found = [
        name
        for name, module in model.named_modules()
        if any(base is kind or base.__name__ == kind for base in type(module).__mro__)
    ]
    if not found:
        present = (type(module).__name__ for module in model.modules())
        raise UsageError(f"The model has no module of class {wanted}. {suggest(wanted, present)}")
    return found


def by_class(*classes: type[nn.Module] | str) -> Policy:
    """One unit for each instance of these classes, which may be given by name."""
    return Policy(lambda model: [[name] for kind in classes for name in _instances(model, kind)])


def by_size(min_params: int) -> Policy:
    """From the leaves up, a unit for each module with at least this many unclaimed values."""

    def is_large(module: nn.Module, recurse: bool, unclaimed: int) -> bool:
        return unclaimed >= min_params and (recurse or not _is_container(module))

    return Policy(lambda model: _descend(model, is_large))


def by_name(plan: Sequence[str | Sequence[str]]) -> Policy:
    """One unit for each entry: a module name, a glob, or a list of them."""
    if isinstance(plan, str):
        raise UsageError(f"by_name takes a list of entries: write by_name([{plan!r}]).")
    entries = [[entry] if isinstance(entry, str) else list(entry) for entry in plan]
    return Policy(lambda model: [[n for p in entry for n in select(model, p)] for entry in entries])


def policy(wrap: object = "auto") -> Policy:
    """A `Policy` from "auto", a predicate on modules, or a policy of PyTorch's or XLA's FSDP."""
    if isinstance(wrap, Policy):
        return wrap
    if isinstance(wrap, str) and wrap == "auto":
        return Policy(_automatic)
    if isinstance(wrap, _FsdpPolicy) and not callable(wrap):
        return Policy(lambda model: _of_policy_object(model, wrap))
    if not callable(wrap) or isinstance(wrap, type):
        raise UsageError(
            f"wrap={wrap!r} is no policy. Pass 'auto', wrap.by_class(...), wrap.by_size(...), "
            "wrap.by_name([...]) or a function of a module."
        )
    return _of_function(wrap)


def _of_function(wrap: Callable[..., object]) -> Policy:
    """The signature tells a predicate on modules from an auto-wrap function of FSDP's."""
    known = inspect.signature(wrap).parameters
    required = [p for p in known.values() if p.default is p.empty]
    if "recurse" not in known and len(required) < 3:
        return Policy(lambda model: [[n] for n, module in model.named_modules() if wrap(module)])
    counts = ("nonwrapped_numel", "unwrapped_params")  # As PyTorch and torch_xla name it.
    takes_any = any(p.kind is p.VAR_KEYWORD for p in known.values())
    keys = [key for key in counts if key in known]
    if not keys and takes_any:
        keys = list(counts)

    def ask(module: nn.Module, recurse: bool, unclaimed: int) -> bool:
        if keys:
            return bool(wrap(module=module, recurse=recurse, **dict.fromkeys(keys, unclaimed)))
        return bool(wrap(module, recurse, unclaimed))

    return Policy(lambda model: _descend(model, ask))


def _of_policy_object(model: nn.Module, wrap: _FsdpPolicy) -> Groups:
    chosen = wrap._run_policy(model, ignored_modules=set(), root_kwargs={})
    return [[name] for name, module in model.named_modules() if module in chosen]


def _descend(model: nn.Module, ask: Callable[[nn.Module, bool, int], bool]) -> Groups:
    """FSDP's protocol: ask whether to descend, then whether to wrap what is still unclaimed."""
    groups: Groups = []

    def visit(name: str, module: nn.Module) -> int:
        total = _size(module)
        if not ask(module, True, total):
            return 0
        children = module.named_children()
        claimed = sum(visit(f"{name}.{key}".lstrip("."), child) for key, child in children)
        if name and ask(module, False, total - claimed):
            groups.append([name])
            return total
        return claimed

    visit("", model)
    return groups


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)


def repeated_blocks(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The names of the outermost modules that repeat, such as a transformer's blocks.

    A module repeats if it is in a `ModuleList` or has a sibling of its class. Outside a list or a
    `Sequential`, a single layer does not count.
    """
    children = {name: child for name, child in module.named_children() if _size(child)}
    kinds = Counter(type(child) for child in children.values())
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    for name, child in children.items():
        has_parts = any(map(_size, child.children()))
        repeats = isinstance(module, nn.ModuleList) or kinds[type(child)] > 1
        inner = list(repeated_blocks(child, f"{prefix}{name}."))
        # An encoder beside a decoder, or a stage of a ResNet, is a stack of blocks, not a block.
        is_stage = isinstance(child, nn.Sequential) and len(inner) > 2
        is_stack = _is_container(child) or is_stage or (bool(inner) and not listed)
        if repeats and (listed or has_parts) and not is_stack:
            yield prefix + name
        else:
            yield from inner


def halves(model: nn.Module, blocks: Iterable[str]) -> Iterator[str]:
    """For each block with several composite children, such as attention and an MLP, the largest."""
    for block in blocks:
        parts = {
            name: _size(part)
            for name, part in model.get_submodule(block).named_children()
            if any(map(_size, part.children())) and not _is_container(part)
        }
        if len(parts) > 1:
            yield f"{block}.{max(parts, key=parts.__getitem__)}"


def outside(model: nn.Module, blocks: Iterable[str]) -> list[str]:
    """The outermost modules that own parameters and neither lie in nor contain one of `blocks`."""
    taken = set(blocks)
    above = {ancestor for block in taken for ancestor in names.ancestors(block)} | {""}
    found = []
    for name, module in model.named_modules():
        if name in above or taken.intersection(names.ancestors(name)):
            continue
        if next(module.parameters(recurse=False), None) is not None and not _is_container(module):
            found.append(name)
            taken.add(name)
    return found


def _automatic(model: nn.Module) -> Groups:
    """A unit for each repeated block, and for each other module that is large beside the median one."""
    blocks = list(repeated_blocks(model))
    sizes = sorted(_size(model.get_submodule(name)) for name in blocks)
    large = sizes[len(sizes) // 2] / 4 if sizes else _size(model) / 16
    rest = [name for name in outside(model, blocks) if _size(model.get_submodule(name)) >= large]
    return [[name] for name in blocks + rest]
