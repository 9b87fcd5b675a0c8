"""The drop-in when run eagerly: gather on first read, free after use, prefetch what came next.

Freeing never invalidates a tensor. Autograd is handed a claim in place of each weight it saves,
and the engine merely drops its references; a claim gathers again when backward presents it.
"""

import contextlib
import copy
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardweave import _torch
from shardweave.comm.endpoint import Matching, Pending
from shardweave.errors import CaptureError, UsageError
from shardweave.sharding import randomness, transfer
from shardweave.sharding.parameter import Parameter
from shardweave.sharding.state import Sharding, Unit

_PREFETCH = 2
_REDUCTIONS_IN_FLIGHT = 2

# The gathered weights that may be freed, by storage.
_claimable: dict[int, tuple["Lease", int]] = {}


class Lease:
    """One unit, gathered for one use. It lives for as long as autograd holds a claim on it."""

    def __init__(self, engine: "Engine", unit: Unit) -> None:
        self.engine, self.unit = engine, unit
        self.awaited = set(unit.modules)
        self._tracked: list[Tensor] | None = None
        self._wholes: list[Tensor] | None = None

    def wholes(self) -> list[Tensor]:
        if self._wholes is None:
            self._wholes = self.engine.fetch(self.unit)
        return self._wholes

    def open(self) -> None:
        self._versions = list(map(_torch.version, self.wholes()))
        for index, (parameter, whole) in enumerate(zip(self.unit.parameters, self.wholes())):
            if parameter.split and self.unit.reshard is not False and whole.numel():
                _claimable[_torch.storage_key(whole)] = self, index

    def read(self, index: int) -> Tensor:
        parameters = self.unit.parameters
        if not (torch.is_grad_enabled() and parameters[index].tensor.requires_grad):
            return self.wholes()[index]
        if self._tracked is None:
            self._tracked = list(self.wholes())
            trained = [i for i, p in enumerate(parameters) if p.tensor.requires_grad]
            use = _Use(self, [parameters[i] for i in trained])
            if use.synchronize and self.engine.collected is None:
                token = _Deliver.apply(use, *(parameter.tensor for parameter in use.parameters))  # type: ignore[no-untyped-call]
                _torch.run_last_in_backward(token.grad_fn)
            else:  # No gradient arrives through autograd, so the parameters' hooks must not fire.
                token = torch.empty(0, requires_grad=True, device=self.engine.fabric.device)
            for i, tensor in zip(trained, _Reduce.apply(use, trained, token)):  # type: ignore[no-untyped-call]
                self._tracked[i] = tensor
        return self._tracked[index]

    def refuse_writes(self) -> None:
        for parameter, whole, version in zip(
            self.unit.parameters, self._wholes or (), self._versions
        ):
            if parameter.split and _torch.version(whole) != version:
                raise UsageError(
                    f"{parameter.name} was edited in place, but reading it as an attribute gives a "
                    "gathered copy. Edit the shard, which model.get_parameter(name) returns."
                )

    def close(self) -> None:
        for whole in self.wholes():
            _claimable.pop(_torch.storage_key(whole), None)
        self._tracked = None

    def free(self) -> None:
        self._wholes = None


class _Use:
    """What the two autograd nodes of a lease share."""

    def __init__(self, lease: Lease, parameters: Sequence[Parameter]) -> None:
        self.lease, self.parameters = lease, parameters
        self.synchronize = lease.engine.synchronize
        self.reduction: transfer.Reduction | None = None


class _Reduce(torch.autograd.Function):
    """Yields the whole weights. Its backward starts their reduction, and does not wait."""

    @staticmethod
    def forward(ctx: Any, use: _Use, indices: list[int], token: Tensor) -> tuple[Tensor, ...]:
        ctx.use = use
        ctx.set_materialize_grads(False)
        return tuple(use.lease.wholes()[index].detach() for index in indices)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        use: _Use = ctx.use
        use.lease.free()
        engine = use.lease.engine
        synchronize = use.synchronize and engine.synchronize
        use.reduction = engine.reduce(use.lease.unit, use.parameters, gradients, synchronize)
        return None, None, None


class _Deliver(torch.autograd.Function):
    """Runs at the very end of backward, to hand autograd the reduced gradients."""

    @staticmethod
    def forward(ctx: Any, use: _Use, *parameters: Tensor) -> Tensor:
        ctx.use = use
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=use.lease.engine.fabric.device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        use: _Use = ctx.use
        reduction, use.reduction = use.reduction, None
        parts = use.lease.engine.averaged(reduction) if reduction else [None] * len(use.parameters)
        pairs = zip(use.parameters, parts)
        return None, *(None if part is None else p.as_gradient(part) for p, part in pairs)


class _Claim(NamedTuple):
    lease: Lease
    position: int
    geometry: tuple[Any, ...]


def _pack(tensor: Tensor) -> Any:
    if type(tensor) is Tensor and tensor.layout is torch.strided:
        claimed = _claimable.get(_torch.storage_key(tensor))
        if claimed and claimed[0].wholes()[claimed[1]].dtype == tensor.dtype:
            return _Claim(*claimed, (tensor.shape, tensor.stride(), tensor.storage_offset()))
    return tensor.detach(), _torch.version(tensor)


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, _Claim):
        return packed.lease.wholes()[packed.position].as_strided(*packed.geometry)
    tensor: Tensor = packed[0]
    if _torch.version(tensor) != packed[1]:  # Autograd leaves this check to whoever packs.
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {tuple(tensor.shape)}"
        )
    return tensor


class Engine:
    def __init__(self, sharding: Sharding) -> None:
        self.sharding, self.fabric = sharding, sharding.fabric
        self.synchronize = True
        self.collected: list[transfer.Reduction] | None = None  # If set, gradients go here.
        self.pinned: dict[Unit, list[Tensor]] = {}
        self._depth = 0
        self._leases: dict[Unit, Lease] = {}
        self._lent: Lease | None = None
        self._prefetched: dict[Unit, Pending[list[Tensor]]] = {}
        # Each pass's gathers, in order, with whether backward asked; and those of earlier passes.
        self._demands: list[tuple[Unit, bool]] = []
        self._expected: list[tuple[Unit, bool]] = []
        self._observed: dict[tuple[str | None, bool], list[tuple[Unit, bool]]] = {}
        self._flying: deque[transfer.Reduction] = deque()
        self._unreduced: dict[Parameter, Tensor] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Engine":
        """A copy of the model starts with nothing gathered and nothing in flight."""
        fresh = memo[id(self)] = Engine(self.sharding)
        fresh.sharding = copy.deepcopy(self.sharding, memo)
        return fresh

    @property
    def is_idle(self) -> bool:
        return not self._depth

    @contextlib.contextmanager
    def running(self, module: str | None) -> Iterator[None]:
        """The scope of a module's call. The outermost one is a pass."""
        with contextlib.ExitStack() as stack:
            if not self._depth:
                self._begin_pass(module, stack)
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                for lease in list(self._leases.values()):
                    lease.awaited -= {module}
                    if not lease.awaited or not self._depth:
                        self._release(lease, module)
        if not self._depth and not _torch.in_backward():
            self._match()
        if module == "" and torch.is_grad_enabled():
            self._prefetch(backward=True)

    def _match(self) -> None:
        """Compare labels with the other ranks, which may need what this one fetched in vain."""
        if not self.fabric.everyone.native:  # Tags have compared them already.
            return
        with _aside():
            for started in self._prefetched.values():
                started.wait()
            self.fabric.match()

    def _begin_pass(self, module: str | None, stack: contextlib.ExitStack) -> None:
        if torch.is_grad_enabled() and _torch.saved_tensor_hooks_are_free():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_pack, _unpack))
        if _torch.in_backward():  # Activation checkpointing is running a block again.
            return
        if module == "" and self.fabric.data.size > 1:
            stack.enter_context(randomness.own_stream(self.fabric.hardware, self.fabric.data.index))
        self.settle()
        while self._flying:  # Left by a backward that raised.
            self._flying.popleft().wait()
        key = module, torch.is_grad_enabled()
        self._expected = self._observed.get(key, [])
        self._demands = self._observed[key] = []

    def settle(self) -> None:
        """Drop what was fetched ahead, since the weights may change from here on."""
        while self._prefetched:
            self._prefetched.popitem()[1].wait()
        lent, self._lent = self._lent, None
        if lent:
            lent.refuse_writes()

    def _release(self, lease: Lease, module: str | None) -> None:
        del self._leases[lease.unit]
        lease.close()
        if module is None and not _torch.in_backward():
            self._lent = lease
            return
        lease.refuse_writes()
        # Backward begins with what forward ended with.
        upcoming = self._expected[len(self._demands) : len(self._demands) + 1]
        is_last = module == "" or (self._depth > 0 and bool(upcoming) and upcoming[0][1])
        if not is_last:
            lease.free()

    def read(self, unit: Unit, index: int) -> Tensor:
        if _torch.is_capturing():
            raise CaptureError("it runs another sharded model")
        if not self._depth:
            with self.running(None):
                return self.read(unit, index)
        if unit not in self._leases:
            lease = Lease(self, unit)
            lease.open()
            self._leases[unit] = lease
        return self._leases[unit].read(index)

    def start_gather(self, unit: Unit) -> Pending[list[Tensor]]:
        if _torch.in_backward():
            _torch.after_backward(self._match)
        with _aside(), self.fabric.matching(Matching.LATER):
            return transfer.gather(self.fabric, unit.parameters, f"gather {unit.name}")

    def fetch(self, unit: Unit) -> list[Tensor]:
        if unit in self.pinned:
            return self.pinned[unit]
        started = self._prefetched.pop(unit, None) or self.start_gather(unit)
        self._demands.append((unit, _torch.in_backward()))
        self._prefetch(_torch.in_backward())
        with _aside():
            return started.wait()

    def _prefetch(self, backward: bool) -> None:
        count = len(self._demands)
        if self._demands[-1:] == self._expected[count - 1 : count]:
            for unit, in_backward in self._expected[count : count + _PREFETCH]:
                if in_backward == backward and unit not in self._prefetched and not self.pinned:
                    self._prefetched[unit] = self.start_gather(unit)

    def reduce(
        self,
        unit: Unit,
        parameters: Sequence[Parameter],
        gradients: Sequence[Tensor | None],
        synchronize: bool,
    ) -> transfer.Reduction | None:
        totals: list[Tensor | None] = []
        for parameter, gradient in zip(parameters, gradients):
            total = self._unreduced.pop(parameter, None)
            if gradient is not None:
                gradient = gradient.to_dense()
                if total is not None:
                    gradient = total.add_(gradient)
                elif not synchronize or self.fabric.data.size == 1:  # To be edited in place.
                    gradient = gradient.to(parameter.reduce_dtype, copy=True)
            totals.append(total if gradient is None else gradient)
        if not synchronize:
            self._unreduced.update((p, t) for p, t in zip(parameters, totals) if t is not None)
            return None
        if not self._flying:
            _torch.after_backward(self._end_backward)
        with self.fabric.matching(Matching.LATER):
            label = f"reduce {unit.name}"
            reduction = transfer.Reduction(self.fabric, parameters, totals, label, may_differ=True)
            if self._flying and self.fabric.replicas.size > 1:
                self._flying[-1].replicate()
            self._flying.append(reduction)
            if self.collected is not None:
                self.collected.append(reduction)
            if len(self._flying) > _REDUCTIONS_IN_FLIGHT:
                self._flying.popleft().wait()
        return reduction

    def averaged(self, reduction: transfer.Reduction) -> list[Tensor | None]:
        parts = reduction.wait()
        self.fabric.match()
        if present := [part for part in parts if part is not None]:
            _torch.scale_each(present, 1 / self.fabric.data.size)
        return parts

    def _end_backward(self) -> None:
        """Reduce what `no_sync` left in units that this backward did not reach."""
        for unit in self.sharding.units if self._unreduced else ():
            if self._unreduced.keys() & set(unit.parameters):
                trained = [
                    p for p in unit.parameters if p.tensor.requires_grad or p in self._unreduced
                ]
                reduction = self.reduce(unit, trained, [None] * len(trained), True)
                if reduction and self.collected is None:
                    for parameter, part in zip(trained, self.averaged(reduction)):
                        if part is not None:
                            parameter.accumulate(part)
        self._flying.clear()
        self._match()


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    """Keep communication out of sight of autograd and of the user's dispatch modes."""
    with torch.inference_mode(False), torch.no_grad(), _torch.without_dispatch_modes():
        yield
