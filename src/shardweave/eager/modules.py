"""Makes reading a parameter yield the gathered tensor while the model computes, through a subclass.

The subclass keeps the name and `__module__` of the original, and the parameters stay registered
where they were, so `isinstance`, names and state dicts do not change.
"""

import contextvars
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from shardweave import _torch
from shardweave.eager import leaves, randomness, recomputing, stock_frameworks, traced
from shardweave.eager.engine import Engine
from shardweave.errors import CaptureError, UsageError
from shardweave.state import serialization
from shardweave.state.adoption import refresh
from shardweave.state.sharding import BINDING, Place, Sharding
from shardweave.wrap import names

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SUBCLASSED = "_shardweave_subclass"
_LOCAL_METHODS = ("__repr__", "get_parameter", "register_parameter", "state_dict")
# Set in those methods, which must see the parameter itself, even in a forward pass or a pipeline.
_as_stored = contextvars.ContextVar("as_stored", default=False)


@dataclass(eq=False)
class Binding:
    """What one module of a sharded model needs to know. It is kept in the module's `__dict__`.

    `places` and `routes` cover the module's own parameters, by attribute. Bindings are made anew
    whenever the model's units change, while the engine stays.
    """

    sharding: Sharding
    engine: Engine
    name: str
    original: type[nn.Module]
    is_scope: bool = False  # Whether a unit lives for the length of its call.
    recomputes: bool = False
    recomputed_calls: int = 0
    input_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    places: dict[str, Place] = field(default_factory=dict)
    routes: dict[str, traced.Route] = field(default_factory=dict)


class _Binder:
    """Works out the bindings of one model. A module that has several names gets one binding."""

    def __init__(self, sharding: Sharding, engine: Engine) -> None:
        self._sharding, self._engine = sharding, engine
        self._modules = dict(sharding.model.named_modules(remove_duplicate=False))
        # By module, the dtypes in which its own floating parameters compute.
        self._dtypes: dict[str, set[torch.dtype]] = defaultdict(set)
        self.bindings: dict[nn.Module, Binding] = {}

    def _binding(self, name: str) -> Binding:
        module = self._modules[name]
        fresh = Binding(self._sharding, self._engine, name, type(module))
        return self.bindings.setdefault(module, fresh)

    def bind_units(self) -> None:
        self._binding("").is_scope = True
        for unit in self._sharding.units:
            unit.modules = tuple(dict.fromkeys(self._binding(name).name for name in unit.modules))
            for name in unit.modules:
                self._binding(name).is_scope = True
            for index, parameter in enumerate(unit.parameters):
                parameter.engine = self._engine
                for owner, _, attribute in (name.rpartition(".") for name in parameter.names):
                    bound = self._binding(owner)
                    bound.places[attribute] = Place(unit, index)
                    bound.routes[attribute] = traced.route(parameter, self._sharding.mesh)
                    if parameter.dtype.is_floating_point:
                        self._dtypes[owner].add(parameter.compute_dtype)

    def bind_casts(self) -> None:
        """Inputs are cast to a module's weights, and outputs back where the precision changes."""
        wanted = {
            name: settings.precision.param if settings.precision else None
            for name, settings in self._sharding.settings.items()
        }
        for name, module in self._modules.items():
            own = self._dtypes[name]
            outer = [wanted[above] for above in names.ancestors(name)[1:]]
            if len(own) == 1 and (wanted[name] or any(outer)):
                self._binding(name).input_dtype = next(iter(own))
            if outer and outer[0] != wanted[name] and (own or list(module.children())):
                stored = (p.dtype for p in module.parameters() if p.is_floating_point())
                self._binding(name).output_dtype = outer[0] or next(stored, None)

    def bind_recomputation(self) -> None:
        sharding = self._sharding
        chosen = {name for name, each in sharding.settings.items() if each.recompute == "full"}
        for name in _outermost_callable(chosen | sharding.recomputed_eagerly, self._modules):
            bound = self._binding(name)
            bound.recomputes = bound.is_scope = True

    def bind_savers(self) -> None:
        """A module with `save_pretrained` needs the subclass even if it owns no parameter."""
        for name, module in self._modules.items():
            if hasattr(module, "save_pretrained") and BINDING not in vars(module):
                self._binding(name)


def install(sharding: Sharding, engine: Engine | None = None) -> None:
    """Give each module that needs them a `Binding` and the subclass that uses it."""
    binder = _Binder(sharding, engine or Engine(sharding))
    binder.bind_units()
    binder.bind_casts()
    binder.bind_recomputation()
    binder.bind_savers()
    for module, bound in binder.bindings.items():
        vars(module)[BINDING] = bound
        # It has the mark already if a parametrisation has subclassed our subclass in turn.
        if not hasattr(bound.original, _SUBCLASSED):
            original: type = bound.original
            module.__class__ = _subclass(original, tuple(bound.places))
    sharding.bound = list(binder.bindings)
    sharding.rebind = reinstall
    stock_frameworks.watch_for_ddp()


def _outermost_callable(chosen: set[str], modules: Mapping[str, nn.Module]) -> list[str]:
    runnable = {
        n for n in chosen & modules.keys() if type(modules[n]).forward is not nn.Module.forward
    }
    return [name for name in runnable if runnable.isdisjoint(names.ancestors(name)[1:])]


def uninstall(sharding: Sharding) -> None:
    for module in sharding.bound:
        if _SUBCLASSED in vars(type(module)):
            module.__class__ = type(module).__base__  # type: ignore[assignment]
        del vars(module)[BINDING]
    sharding.bound = []


def reinstall(sharding: Sharding) -> None:
    engine = engine_of(sharding)
    uninstall(sharding)
    install(sharding, engine)
    engine.start_over()


def engine_of(sharding: Sharding) -> Engine:
    bound: Binding = getattr(sharding.model, BINDING)
    return bound.engine


def _recomputed(bound: Binding, run: Callable[..., object]) -> Callable[..., object]:
    """The reruns of a module's 1st, 2nd, 4th, 8th... call are compared with the first runs."""
    if not torch.compiler.is_compiling():
        bound.recomputed_calls += 1
        if bound.recomputed_calls.bit_count() == 1:
            return functools.partial(recomputing.audited, bound.name or "the model", run)
    return functools.partial(recomputing.recomputed, run)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return _torch.pytree.tree_map_only(Tensor, cast, values)


def _read(module: nn.Module, attribute: str) -> object:
    """What `module.<attribute>` gives, where that was a parameter when the module was bound."""
    bound: Binding | None = getattr(module, BINDING, None)
    slots = _torch.parameter_slots(module)
    if attribute not in slots or bound is None or attribute not in bound.places:
        if attribute in vars(module):
            return vars(module)[attribute]
        return module.__getattr__(attribute)
    value = slots[attribute]
    if torch.compiler.is_dynamo_compiling():
        return traced.read(value, bound.routes[attribute])
    place = bound.places[attribute]
    unit, index = place.unit, place.position
    parameter, sharding = unit.parameters[index], bound.sharding
    if not sharding.stored or _as_stored.get():
        return value
    if value is None and not sharding.holds(parameter):
        raise UsageError(
            f"{parameter.name} lives on pipeline rank {parameter.owners[0]}. Run a pipelined model "
            "through its Step, edit it before parallelize() or through named_parameters(), or load "
            "full_state_dict(model) into an unsharded copy."
        )
    if value is not parameter.tensor:  # It has been replaced, perhaps by `functional_call`.
        return value
    if _torch.is_fx_tracing():
        return leaves.traced_read(module, attribute)
    # A parametrisation that is added in a forward pass would keep the gathered copy for good.
    if not bound.engine.is_computing or _torch.is_registering_parametrization(sys._getframe(2)):
        return value
    return bound.engine.read(unit, index)


def _attribute(name: str) -> property:
    """Once its parameter is removed, as pruning does, the name is an ordinary attribute again."""
    return property(
        lambda self: _read(self, name),
        lambda self, value: vars(self).__setitem__(name, value),
        lambda self: vars(self).__delitem__(name),
    )


def _without_gathering(method: Callable[_P, _T]) -> Callable[_P, _T]:
    @functools.wraps(method)
    def local(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        token = _as_stored.set(True)
        try:
            return method(*args, **kwargs)
        finally:
            _as_stored.reset(token)

    return local


def _converting(original: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    """Some models call `to` in every forward pass. On a graph's stand-ins it must change nothing."""

    def convert(
        self: nn.Module, function: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
    ) -> nn.Module:
        bound: Binding | None = getattr(self, BINDING, None)
        if bound is None or not bound.sharding.is_standing_in:
            if bound and not torch.compiler.is_compiling() and not bound.engine.is_computing:
                stock_frameworks.refuse_move_by_lightning(self)
            return original(self, function, *args, **kwargs)
        inside, sharding = set(self.modules()), bound.sharding
        dtypes = {p.dtype for p in sharding.parameters if any(m in inside for m, _ in p.slots)}
        for dtype in dtypes | {buffer.dtype for buffer in self.buffers()}:
            sample = torch.empty(0, dtype=dtype, device=sharding.mesh.device)
            if function(sample) is not sample:
                raise CaptureError(f"it converts {bound.name or 'the model'} in place")
        return self

    return convert


@functools.cache
def _subclass(original: type[nn.Module], attributes: tuple[str, ...]) -> type[nn.Module]:
    """The sharded form of a class whose instances own the parameters named in `attributes`."""

    def inner(self: nn.Module, *args: object, **kwargs: object) -> object:
        return original.forward(self, *args, **kwargs)  # Looked up late, as it may be patched.

    def scoped(self: nn.Module, *args: object, **kwargs: object) -> object:
        bound: Binding = getattr(self, BINDING)
        rows = None if bound.engine.is_computing else randomness.rows_of((args, kwargs))
        with bound.engine.running(bound.name, rows):
            return inner(self, *args, **kwargs)

    @functools.wraps(original.forward)
    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        bound: Binding | None = getattr(self, BINDING, None)
        if bound is None:  # It has left the model.
            return inner(self, *args, **kwargs)
        eager = not torch.compiler.is_dynamo_compiling() and bound.sharding.stored
        if eager and _torch.is_fx_tracing():
            node = leaves.traced_call(self, args, kwargs) if leaves.is_leaf(self) else None
            return inner(self, *args, **kwargs) if node is None else node
        if eager and not bound.engine.is_computing:
            bound.engine.refuse_capture()
            refresh(bound.sharding)
            bound = getattr(self, BINDING, None)
            if bound is None:  # The refresh has found that it has left the model.
                return inner(self, *args, **kwargs)
        if bound.input_dtype is not None:
            args, kwargs = _cast((args, kwargs), bound.input_dtype)
        run = scoped if eager and (bound.is_scope or not bound.engine.is_computing) else inner
        # While a step is captured nothing is stored, and the planner sees to recomputation.
        if bound.recomputes and bound.sharding.stored and torch.is_grad_enabled():
            result = _recomputed(bound, run)(self, *args, **kwargs)
        else:
            result = run(self, *args, **kwargs)
        return result if bound.output_dtype is None else _cast(result, bound.output_dtype)

    namespace = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        _SUBCLASSED: True,
        "forward": forward,
        **serialization.overrides(original),
        **stock_frameworks.overrides(original),
        **{name: _without_gathering(getattr(original, name)) for name in _LOCAL_METHODS},
        "_apply": _converting(_without_gathering(original._apply)),
        **{attribute: _attribute(attribute) for attribute in attributes},
    }
    metaclass: type[type] = type(original)
    subclass: type[nn.Module] = metaclass(original.__name__, (original,), namespace)
    return subclass
