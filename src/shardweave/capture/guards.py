"""Everything in Python that a trace may have baked in, as a value that can be compared."""

import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardweave import _torch
from shardweave.capture import authorship, objects
from shardweave.capture.authorship import Authorship
from shardweave.capture.journal import Journal
from shardweave.capture.objects import Kind
from shardweave.state.sharding import BINDING, Sharding
from shardweave.state.tensors import kinds
from shardweave.state.tensors.operands import Call

_ATOMS = frozenset({bool, int, float, str, bytes, type(None), torch.dtype, torch.device})
_CONTAINERS = frozenset({dict, list, tuple, set, frozenset, OrderedDict, defaultdict, deque})
_DEEPEST = 100  # From here the walk goes on in a later round, to spare Python's stack.

Children = Iterable[tuple[Any, Any]]


class Snapshot:
    """Walks modules, closures, globals and containers from the given roots.

    Tensors count only by shape and dtype. They are listed in `tensors` and read afresh each step.
    With a `journal`, it also notes there how to put back all that it passes.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        authors: Authorship,
        sharding: Sharding | None = None,
        journal: Journal | None = None,
    ) -> None:
        self.facts: list[Any] = []  # Pairs, flat: a name, then what was found under it.
        self.tensors: list[Tensor] = []
        self._authors, self._sharding, self._journal = authors, sharding, journal
        self._seen: dict[int, tuple[int, Any]] = {}
        self._managed = {id(buffer.tensor) for buffer in sharding.buffers} if sharding else set()
        self._later = list(roots.items())
        for name, root in self._later:
            self._walk(name, root, 0)

    def _walk(self, name: Any, item: Any, depth: int) -> None:
        exact = type(item)
        if exact in _ATOMS or (kind := objects.kind_of(exact)) is Kind.VALUE:
            # True equals 1 and NaN does not equal itself, so neither can be kept as it is.
            self.facts += name, item if exact is str or exact is int or item is None else repr(item)
        elif id(item) in self._seen:
            self.facts += name, ("same as", self._seen[id(item)][0])
        elif depth > _DEEPEST:
            self._later.append((name, item))
        else:
            self._seen[id(item)] = len(self._seen), item
            self.facts += name, self._identity(item, kind)
            children = self._children(item, kind)
            if self._journal:
                children = list(children)
                self._journal.note(name, item, kind, children)
            for key, child in children:
                self._walk(key, child, depth + 1)

    def _identity(self, item: Any, kind: Kind) -> Any:
        if kind is Kind.TENSOR:
            if Call.is_stored(item):  # Capture reads it through its model, or not at all.
                return id(item)
            if id(item) in self._managed:
                return item.shape, item.dtype
            self.tensors.append(item)
            stride = item.stride() if item.layout is torch.strided else None
            return str((item.shape, stride, item.dtype, item.device, item.requires_grad))
        if kind is Kind.ARRAY:
            values = np.asarray(item)
            return values.shape, values.dtype.str, hash(values.tobytes())
        if kind is Kind.FUNCTION:
            return item.__code__
        if kind is Kind.CLASS:  # Users patch the `forward` of libraries' classes too.
            return item, [vars(base).get("forward") for base in item.__mro__]
        return item if type(item) is types.ModuleType else type(item)

    def _children(self, item: Any, kind: Kind) -> Children:
        if kind is Kind.MODULE:
            return self._attributes_of_module(item)
        if kind is Kind.MAPPING:
            entries = [(k if type(k) in _ATOMS else id(k), v) for k, v in list(item.items())]
            return entries + self._attributes(item)
        if kind is Kind.COLLECTION:
            return [*enumerate(item), *self._attributes(item)]
        if kind is Kind.FUNCTION:
            return self._reachable_from(item)
        if kind is Kind.CLASS:
            return [
                (key, value)
                for base in item.__mro__
                if self._authors.is_users(base.__module__)
                for key, value in vars(base).items()
                if key[:2] != "__" or (key[-2:] == "__" and _is_operator(key, value))
            ]
        if kind is Kind.REFERENCE:
            return objects.referents(item)
        if kind is Kind.TENSOR and type(item) in (Tensor, nn.Parameter):
            return kinds.own_attributes(item).items()
        return self._attributes(item) if kind is Kind.RECORD else ()

    def _attributes(self, item: Any) -> list[tuple[Any, Any]]:
        exact = type(item)
        if exact in _CONTAINERS and not getattr(item, "__dict__", None):
            return []
        found = [*getattr(item, "__dict__", {}).items(), ("class", exact)]
        for slot in objects.slots_of(exact):
            found.append((slot.__name__, objects.slot_value(slot, item)))
        return found

    def _attributes_of_module(self, module: nn.Module) -> list[tuple[str, Any]]:
        state = vars(module)
        bound = state.get(BINDING)
        found: list[tuple[str, Any]] = [("class", type(module))]
        for key, value in state.items():
            if key[0] == "_" and isinstance(value, dict | set) and not value:
                if self._journal:  # An unused table of hooks.
                    self._journal.note(key, value, objects.kind_of(type(value)), [])
            elif key == "_parameters" and bound and bound.sharding is self._sharding:
                found += _attributes_of_parameters(bound)
                if self._journal:
                    self._journal.note(key, value, Kind.MAPPING, [])
                found.append((key, len(value)))
            elif key != BINDING:
                found.append((key, value))
        return found + [
            (s.__name__, objects.slot_value(s, module)) for s in objects.slots_of(type(module))
        ]

    def _reachable_from(self, function: types.FunctionType) -> list[tuple[str, Any]]:
        code, scope = function.__code__, function.__globals__
        found: list[tuple[str, Any]] = [
            ("defaults", function.__defaults__),
            ("keyword defaults", function.__kwdefaults__),
        ]
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            try:
                found.append((name, cell.cell_contents))
            except ValueError:  # Not yet assigned.
                continue
        if not self._authors.is_users(scope.get("__name__")):
            return found
        used, names = authorship.names_in(code)
        found += [(name, scope[name]) for name in used if name in scope]
        if "globals" in used:
            found += _plain_globals(scope)
        found += vars(function).items()
        imported = [sys.modules[name] for name in names if name in sys.modules]
        modules = [value for _, value in found if type(value) is types.ModuleType] + imported
        scopes = [scope]
        for module in modules:  # It grows, by the modules that are reached through these.
            is_new = not any(each is vars(module) for each in scopes)
            if is_new and self._authors.is_users(module.__name__):
                scopes.append(vars(module))
                reached = [(name, scopes[-1][name]) for name in names if name in scopes[-1]]
                found += reached
                if "getattr" in used or "vars" in used or "__dict__" in names:
                    found += _plain_globals(scopes[-1])
                modules += [value for _, value in reached if type(value) is types.ModuleType]
        if self._journal:
            self._journal.note_globals(function, scopes, names)
        return found

    def same_tensors(self, other: "Snapshot") -> bool:
        return list(map(id, self.tensors)) == list(map(id, other.tensors))


def _plain_globals(scope: dict[str, Any]) -> list[tuple[str, Any]]:
    """Code that computes a global's name may read any of them."""
    return [(name, value) for name, value in scope.items() if type(value) in _ATOMS]


def _is_operator(name: str, value: Any) -> bool:
    """A special method that a step may call, as `__call__` or `__getitem__`."""
    return isinstance(value, types.FunctionType) and name not in ("__init__", "__repr__")


def _attributes_of_parameters(bound: Any) -> list[tuple[str, Any]]:
    found = []
    for unit, index in bound.places.values():
        parameter = unit.parameters[index]
        if not parameter.encoding:
            attributes = kinds.own_attributes(parameter.tensor).items()
            found += [(key, value) for key, value in attributes if not callable(value)]
    return found


def first_change(before: list[Any], after: list[Any]) -> str:
    """The name of the first fact that differs, with the nearest word before it if it is an index."""
    pairs = zip(before, after)
    at = next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(before), len(after)) - 1)
    names = (after if len(after) > len(before) else before)[: at + 1 : 2]
    return next((name for name in reversed(names) if isinstance(name, str)), "a value")


def torch_state(sharding: Sharding) -> list[Any]:
    kind, cuda = sharding.mesh.device.type, torch.backends.cuda
    with _torch.plainly():
        tensors = [parameter.tensor for parameter in sharding.parameters]
        parameters = [(tensor.requires_grad, tensor.dtype) for tensor in tensors]
    return [
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        torch.get_default_dtype(),
        # These choose among kernels, and so among operators.
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled),
        torch.are_deterministic_algorithms_enabled(),
        parameters,
    ]
