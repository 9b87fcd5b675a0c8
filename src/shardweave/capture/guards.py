"""Everything in Python that a trace may have baked in, as a list that can be compared.

A captured graph is reused only while that list stays equal. It is built before every step, so the
walk here favours speed: plain tuples, flat lists and few calls.
"""

import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardweave import _torch
from shardweave.capture import authorship, objects, on_use
from shardweave.capture.authorship import Authorship
from shardweave.capture.journal import Journal
from shardweave.capture.objects import Child, Kind
from shardweave.state.sharding import BINDING, Sharding, Unit
from shardweave.state.tensors import kinds
from shardweave.state.tensors.operands import Call

_ATOMS = frozenset({bool, int, float, str, bytes, type(None), torch.dtype, torch.device})
_CONTAINERS = frozenset({dict, list, tuple, set, frozenset, OrderedDict, defaultdict, deque})
_MAX_DEPTH = 100  # Deeper objects are queued and walked later, to spare Python's stack.


class Snapshot:
    """The state of the modules, closures, globals and containers that the roots lead to.

    Two snapshots of unchanged state have equal `facts`. Those hold a tensor's metadata but not its
    values: such tensors are listed in `tensors`, and are inputs of the graph. With a `journal`,
    every object that is walked is also saved there.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        authors: Authorship,
        sharding: Sharding | None = None,
        journal: Journal | None = None,
        leaving_out: Iterable[object] = (),
    ) -> None:
        self.facts: list[object] = []  # Pairs, flat: a name, then what was found under it.
        self.tensors: list[Tensor] = []
        self._authors, self._sharding, self._journal = authors, sharding, journal
        # By `id`, the order in which objects were first met.
        self._seen: dict[int, int] = dict.fromkeys(map(id, leaving_out), -1)
        self._alive: list[object] = []  # Those objects, so that no `id` is used twice.
        self._buffers = {id(buffer.tensor) for buffer in sharding.buffers} if sharding else set()
        self._queue: list[Child] = list(roots.items())
        for name, root in self._queue:  # `_walk` may add to it.
            self._walk(name, root, 0)

    def _walk(self, name: object, item: object, depth: int) -> None:
        exact = type(item)
        if exact in _ATOMS or (kind := objects.kind_of(exact)) is Kind.VALUE:
            # True equals 1 and NaN does not equal itself, so neither can be kept as it is.
            self.facts += name, item if exact is str or exact is int or item is None else repr(item)
        elif id(item) in self._seen:
            self.facts += name, ("same as", self._seen[id(item)])
        elif depth > _MAX_DEPTH:
            self._queue.append((name, item))
        else:
            self._seen[id(item)] = len(self._seen)
            self._alive.append(item)
            self.facts += name, self._identity(item, kind)
            children = self._children(item, kind)
            if self._journal:
                children = list(children)
                self._journal.note(name, item, kind, children)
            for key, child in children:
                self._walk(key, child, depth + 1)

    def _identity(self, item: Any, kind: Kind) -> object:
        """The fact that stands for the object itself, apart from its children."""
        if kind is Kind.TENSOR:
            if Call.is_stored(item):  # Capture reads it through its model, or not at all.
                return id(item)
            if id(item) in self._buffers:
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

    def _children(self, item: Any, kind: Kind) -> Iterable[Child]:
        """What the object holds. It is any of the user's objects, and `kind` tells its type."""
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

    def _attributes(self, item: object) -> list[Child]:
        exact = type(item)
        if exact in _CONTAINERS and not getattr(item, "__dict__", None):
            return []
        if isinstance(item, on_use.WatchedOnUse):
            return [*on_use.watched_attributes(item), ("class", exact)]
        found: list[Child] = [*getattr(item, "__dict__", {}).items(), ("class", exact)]
        for slot in objects.slots_of(exact):
            found.append((slot.__name__, objects.slot_value(slot, item)))
        return found

    def _attributes_of_module(self, module: nn.Module) -> list[Child]:
        state = vars(module)
        bound = state.get(BINDING)
        found: list[Child] = [("class", type(module))]
        for key, value in state.items():
            if key[0] == "_" and isinstance(value, dict | set) and not value:
                # An unused table of hooks. Each module has many, so they add no facts.
                if self._journal:
                    self._journal.note(key, value, objects.kind_of(type(value)), [])
            elif key == "_parameters" and bound and bound.sharding is self._sharding:
                found += _attributes_of_parameters(bound.places.values())
                if self._journal:
                    self._journal.note(key, value, Kind.MAPPING, [])
                found.append((key, len(value)))
            elif key != BINDING:
                found.append((key, value))
        for slot in objects.slots_of(type(module)):
            found.append((slot.__name__, objects.slot_value(slot, module)))
        return found

    def _reachable_from(self, function: types.FunctionType) -> list[Child]:
        """A function's defaults and closure, and if it is the user's, the globals that it names."""
        code, scope = function.__code__, function.__globals__
        found: list[Child] = [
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
        names = authorship.names_in(code)
        found += [(name, scope[name]) for name in names.globals if name in scope]
        if "globals" in names.globals:
            found += _plain_globals(scope)
        found += vars(function).items()
        modules = [value for _, value in found if type(value) is types.ModuleType]
        modules += [sys.modules[name] for name in names.all if name in sys.modules]
        scopes = [scope]
        for module in modules:  # It grows, by the modules that are reached through these.
            members = vars(module)
            is_new = not any(each is members for each in scopes)
            if is_new and self._authors.is_users(module.__name__):
                scopes.append(members)
                reached = [(name, members[name]) for name in names.all if name in members]
                found += reached
                if names.may_compute_attributes:
                    found += _plain_globals(members)
                modules += [value for _, value in reached if type(value) is types.ModuleType]
        if self._journal:
            self._journal.note_globals(function, scopes, names.all)
        return found

    def objects(self) -> Sequence[object]:
        """All that the roots lead to, but for plain values."""
        return self._alive

    def settings(self) -> list[tuple[object, object]]:
        """The facts about numbers and text, which storing a tensor somewhere does not change."""
        pairs = zip(self.facts[::2], self.facts[1::2])
        plain = ((name, fact) for name, fact in pairs if isinstance(fact, int | str))
        return [(name, fact) for name, fact in plain if not str(fact).startswith("(torch.Size")]

    def same_tensors(self, other: "Snapshot") -> bool:
        return list(map(id, self.tensors)) == list(map(id, other.tensors))


def _plain_globals(scope: Mapping[str, object]) -> list[Child]:
    """All globals of simple types, for code that computes a name and so may read any of them."""
    return [(name, value) for name, value in scope.items() if type(value) in _ATOMS]


def _is_operator(name: str, value: object) -> bool:
    """Whether it is a special method that a step may call, such as `__call__` or `__getitem__`."""
    return isinstance(value, types.FunctionType) and name not in ("__init__", "__repr__")


def _attributes_of_parameters(places: Iterable[tuple[Unit, int]]) -> list[Child]:
    """What the user has set on sharded parameters, each given as its unit and its index there."""
    found: list[Child] = []
    for unit, index in places:
        parameter = unit.parameters[index]
        if not parameter.encoding:
            attributes = kinds.own_attributes(parameter.tensor).items()
            found += [(key, value) for key, value in attributes if not callable(value)]
    return found


def first_change(before: Sequence[object], after: Sequence[object]) -> str:
    """The name of the first fact that differs. For an index, it is the nearest name before it."""
    differences = (at for at, (old, new) in enumerate(zip(before, after)) if old != new)
    first = next(differences, min(len(before), len(after)) - 1)
    longer = after if len(after) > len(before) else before
    names = longer[: first + 1 : 2]
    return next((name for name in reversed(names) if isinstance(name, str)), "a value")


def torch_state(sharding: Sharding) -> list[object]:
    """The settings of torch and of the parameters that decide which operators a trace records."""
    device_type, cuda = sharding.mesh.device.type, torch.backends.cuda
    is_autocast = torch.is_autocast_enabled(device_type)
    with _torch.without_torch_function():
        tensors = [parameter.tensor for parameter in sharding.parameters]
        parameters = [(tensor.requires_grad, tensor.dtype) for tensor in tensors]
    return [
        torch.get_autocast_dtype(device_type) if is_autocast else False,
        torch.get_default_dtype(),
        # These choose among kernels, and so among operators.
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled),
        torch.are_deterministic_algorithms_enabled(),
        parameters,
    ]
